"""Plans a CMake project's build, and brings its build folder up to date."""

import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import msgspec

from torchsmith.app.cmake import inputs
from torchsmith.app.cmake.file_api import QUERY
from torchsmith.app.cmake.source_tree import has_cuda_sources
from torchsmith.app.folders import OWN_FILES, build_folder, check_is_ours
from torchsmith.app.runner import BuildPlan, guarding, ninja_command, run_tool, write_files
from torchsmith.app.setup import BuildOptions, Setup, with_cuda
from torchsmith.export.cmake_package import cmake_package
from torchsmith.export.quoting import cmake_spelling, cmake_value, refuse
from torchsmith.system.cache import hold
from torchsmith.system.errors import BuildFailedError, TorchsmithError
from torchsmith.system.files import absolute, digest, read_if_present, write_if_changed
from torchsmith.system.home import cache_folder
from torchsmith.system.process import Command
from torchsmith.system.report import Reporter
from torchsmith.toolchain.bundled import build_tool
from torchsmith.toolchain.cuda import CudaToolchain


class CMakeInputs(msgspec.Struct, frozen=True):
    """All that CMake is told, for torchsmith's own builds and for an IDE's presets alike."""

    files: dict[Path, str]
    variables: dict[str, str]
    defines: tuple[str, ...]
    """The user's own, each as NAME=VALUE."""


class ProjectPlan(msgspec.Struct, frozen=True):
    source: Path
    build: BuildPlan
    configuration: str
    """A digest of everything that CMake is told."""


def cmake_inputs(own: Path, setup: Setup, cuda: CudaToolchain | None, options: BuildOptions) -> CMakeInputs:
    """`own` is the folder for the generated files."""
    stock = options.stock_package or setup.settings.cmake.stock_package
    stored = (f"{name}={cmake_spelling(value)}" for name, value in setup.settings.cmake.defines.items())
    defines = tuple(define if "=" in define else f"{define}=ON" for define in [*stored, *options.defines])
    files = {"hooks.cmake": inputs.hooks(setup, stock=stock), **({} if stock else cmake_package(setup.recipe))}
    variables = inputs.cache_variables(setup, options, cuda, _stock_package_dir(setup) if stock else own)
    variables["CMAKE_PROJECT_TOP_LEVEL_INCLUDES"] = cmake_value([own / "hooks.cmake"])
    # For a project that sets the first one itself, as Conan's users do.
    variables["CMAKE_PROJECT_INCLUDE"] = variables["CMAKE_PROJECT_TOP_LEVEL_INCLUDES"]
    # A -D would replace these, and so silently drop the SDK or the user's other options.
    hooks, flags = variables["CMAKE_PROJECT_TOP_LEVEL_INCLUDES"], variables.get("CMAKE_CXX_FLAGS_INIT")
    additions = {"CMAKE_PROJECT_TOP_LEVEL_INCLUDES": f";{hooks}", "CMAKE_CXX_FLAGS": f" {flags}" if flags else ""}
    defines = tuple(define + additions.get(re.split("[:=]", define)[0], "") for define in defines)
    return CMakeInputs({own / name: text for name, text in files.items()}, variables, defines)


def plan_project(
    source: Path, output: Path | None, setup: Setup, options: BuildOptions, reporter: Reporter
) -> ProjectPlan:
    refuse(source.as_posix(), '[;"]', "CMake")
    setup, cuda = with_cuda_if_used(source, setup, reporter)
    placeless = cmake_inputs(Path(), setup, cuda, options)
    # CMake reads these only when it first configures a folder.
    inherited = [os.environ.get(name) for name in ("CC", "CFLAGS", "CXXFLAGS", "CUDAFLAGS", "LDFLAGS")]
    choices = (setup.identity, placeless.variables, placeless.defines, inherited)
    folder = absolute(output) if output else build_folder(source, inputs.build_type(options) or "default", *choices)
    check_is_ours(folder)
    told = cmake_inputs(folder / OWN_FILES, setup, cuda, options)
    cache_file = folder / OWN_FILES / "cache.cmake"
    files = {**told.files, cache_file: inputs.initial_cache(told.variables), folder / QUERY: ""}
    argv = (str(build_tool("cmake")), "--fresh", "-GNinja", "-Wno-deprecated", f"-S{source}", f"-B{folder}")
    commands = (
        Command((*argv, f"-C{cache_file}", *(f"-D{define}" for define in told.defines)), setup.environment),
        ninja_command(folder, options.jobs, setup.environment, with_reasons=options.with_reasons),
    )
    return ProjectPlan(source, BuildPlan(folder, files, commands), digest(str(source), choices))


def _ninja_for(plan: ProjectPlan, targets: Sequence[str]) -> Command:
    ninja = plan.build.commands[-1]
    return Command((*ninja.argv, *targets), ninja.environment)


def configure(plan: ProjectPlan, reporter: Reporter) -> None:
    """Starts from an empty cache if the choices have changed. Ninja notices edits to the project's own files."""
    folder = plan.build.folder
    done = folder / OWN_FILES / "configured"
    if folder.is_relative_to(cache_folder("builds")):
        hold(folder)
    write_files(plan.build)
    failure = BuildFailedError(f"CMake could not configure {plan.source}", "-v shows all of CMake's output.")
    if read_if_present(done) == plan.configuration and (folder / "build.ninja").is_file():
        run_tool(_ninja_for(plan, ["build.ninja"]), "Configuring", failure, reporter)
        return
    done.unlink(missing_ok=True)
    run_tool(plan.build.commands[0], "Configuring", failure, reporter)
    write_if_changed(done, plan.configuration)


def build_project(plan: ProjectPlan, targets: Sequence[str], reporter: Reporter) -> None:
    failure = BuildFailedError(f"could not build {plan.source.name}")
    run_tool(_ninja_for(plan, targets), f"Building {plan.source.name}", failure, reporter)


def _stock_package_dir(setup: Setup) -> Path:
    sdk = setup.recipe.sdk
    if sdk.stock_package_dir is None:
        raise TorchsmithError(f"the SDK in {sdk.root} has no TorchConfig.cmake", "Leave out --stock-package.")
    return sdk.stock_package_dir


def with_cuda_if_used(source: Path, setup: Setup, reporter: Reporter) -> tuple[Setup, CudaToolchain | None]:
    if not any(extra.name == "cuda" for extra in setup.recipe.extras) or not has_cuda_sources(source):
        return setup, None
    try:
        return with_cuda(setup, reporter)
    except TorchsmithError as error:
        # The project may not build its .cu files at all, so only CMake can say whether this matters.
        reporter.note(f"{error.cause}. {error.next_step}")
        return setup, None


def own_outputs(plan: ProjectPlan, outputs: Sequence[Path]) -> AbstractContextManager[None]:
    """Configurations share the outputs that a project puts in its source tree, and Ninja trusts any newer one."""
    shared = [path for path in outputs if not path.is_relative_to(plan.build.folder)]
    return guarding(shared, plan.build.folder / OWN_FILES / "outputs.json")
