"""Builds loose sources or a CMake project, with the compile server running for as long as that takes."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import msgspec

from torchsmith.accelerate.wrapper.server import serving
from torchsmith.build.cmake.file_api import Targets, choose_program, read_targets
from torchsmith.build.cmake.project import configure, plan_project
from torchsmith.build.cmake.source_tree import check_is_cmake_project
from torchsmith.build.folders import lock_of
from torchsmith.build.loose.module import name_module
from torchsmith.build.loose.output import MODULE, PROGRAM, deliver, destination_of
from torchsmith.build.loose.program import build_loose, check_sources, plan_loose
from torchsmith.build.runner import BuildPlan
from torchsmith.build.setup import BuildOptions, Setup, set_up
from torchsmith.build.setup_inputs import setup_inputs
from torchsmith.build.tracking.fingerprints import Tracker
from torchsmith.project.cmake_lists import sdk_named_by
from torchsmith.system.changes import Inputs
from torchsmith.system.errors import BuildFailedError, UsageError
from torchsmith.system.files import absolute
from torchsmith.system.home import locked
from torchsmith.system.outputs import is_stream
from torchsmith.system.process import Command
from torchsmith.system.report import Reporter
from torchsmith.system.windows import make_way


class Repeat(msgspec.Struct, frozen=True):
    """While none of this changes and Ninja has no work, the same command has the same result."""

    files: list[Path]
    """What the plan was made from."""
    inputs: list[Inputs]
    """What CMake, the compilers and the linker read."""
    ninja: tuple[str, ...]


class Built(msgspec.Struct, frozen=True):
    setup: Setup
    plan: BuildPlan
    programs: dict[str, Path]
    """Empty after a dry run of a project."""
    is_project: bool
    reasons: dict[str, str] = {}
    """Why each output was out of date."""
    repeat: Repeat | None = None


def build(
    paths: Sequence[Path],
    options: BuildOptions,
    reporter: Reporter,
    *,
    output: str | Path | None = None,
    program: str | None = None,
    to_run: bool = False,
    settings_in: Path | None = None,
) -> Built:
    """With `program` or `to_run`, a project builds one program and what that needs.

    `settings_in` is the user's folder, for loose sources that are torchsmith's own.
    """
    if folder := project_named_by(paths):
        if options.python_module:
            raise UsageError(
                f"--python is for loose source files, and {folder} is a folder",
                "Name the sources, as in `torchsmith build ext.cpp --python`. "
                "To install a project, run `pip install --no-build-isolation .` in it.",
            )
        only_one = to_run or program is not None
        return build_cmake(folder, options, reporter, Path(output) if output else None, program, only_one=only_one)
    if program or options.stock_package:
        raise UsageError("--bin and --stock-package are for a CMake project", "Leave them out for loose files.")
    return _build_loose(paths, options, reporter, output, settings_in)


def project_named_by(paths: Sequence[Path]) -> Path | None:
    """None for loose sources."""
    if len(paths) > 1:
        return None
    path = paths[0] if paths else Path()
    folder = path.parent if path.name == "CMakeLists.txt" else path
    return absolute(folder) if folder.is_dir() else None


@serving()
def _build_loose(
    paths: Sequence[Path], options: BuildOptions, reporter: Reporter, output: str | Path | None, folder: Path | None
) -> Built:
    sources = check_sources(paths)
    folder = folder or sources[0].parent
    setup = set_up(folder, options, reporter, sources=sources)
    module = name_module(setup.python, sources[0], output) if setup.python else None
    plan = plan_loose(sources, setup, _with_input_check(setup, options, reporter), reporter, module)
    output, kind = (module.destination, MODULE) if module else (output, PROGRAM)
    destination = destination_of(output, plan.program, kind) if output else plan.program
    result = plan.program if is_stream(destination) else destination
    if options.dry_run:
        return Built(setup, plan.build, {plan.name: result}, is_project=False)
    # A module gets its DLLs from `import torch`.
    programs = [] if module else [result]
    with (
        failing_in(plan.build.folder, setup),
        _for_target(setup, plan.libraries, programs, list(map(absolute, options.library_dirs)), reporter),
    ):
        tracker = build_loose(plan, setup, reporter)
        if module:
            module.check_entry_point(plan.program, [*plan.objects, *plan.libraries])
        deliver(plan.program, destination, kind)
    files = setup_inputs(folder, setup, options, is_project=False) if result == destination else None
    repeat = Repeat([*files, *map(absolute, paths)], [tracker.inputs], plan.build.commands[0].argv) if files else None
    return Built(setup, plan.build, {plan.name: result}, False, tracker.reasons, repeat)


@serving()
def build_cmake(
    folder: Path, options: BuildOptions, reporter: Reporter, output: Path | None, name: str | None, *, only_one: bool
) -> Built:
    check_is_cmake_project(folder)
    setup = set_up(folder, options, reporter, sdk_named_by(folder, options.defines))
    plan = plan_project(folder, output, setup, _with_input_check(setup, options, reporter), reporter)
    if options.dry_run:
        return Built(setup, plan.build, {}, is_project=True)
    with _alone_in(plan.build.folder, reporter), failing_in(plan.build.folder, setup):
        configured = configure(plan, reporter)
        targets = read_targets(plan.build.folder)
        names = [choose_program(targets, name)] if only_one else list(targets.programs)
        paths = [targets.programs[one] for one in names]
        for path in [*paths, *targets.shared_libraries]:
            make_way(path)
        dll_folders = [*(path.parent for path in targets.shared_libraries), *map(absolute, options.library_dirs)]
        ninja = plan.build.commands[-1]
        if only_one:
            ninja = Command((*ninja.argv, *names), ninja.environment)
        with _for_target(setup, targets.prebuilt_libraries, paths, dll_folders, reporter):
            tracker = Tracker(plan.build.folder, setup, ninja)
            tracker.build(folder.name, reporter)
    files = setup_inputs(folder, setup, options, is_project=True)
    repeat = Repeat(files, [configured, tracker.inputs], ninja.argv) if files else None
    made = {one: path for one, path in zip(names, paths, strict=True) if path.exists()}
    return Built(setup, plan.build, made, True, tracker.reasons, repeat)


def list_targets(folder: Path, setup: Setup, options: BuildOptions, reporter: Reporter) -> tuple[Path, Targets]:
    """Configures a project, and builds nothing. Also returns the build folder."""
    plan = plan_project(folder, None, setup, _with_input_check(setup, options, reporter), reporter)
    with _alone_in(plan.build.folder, reporter):
        configure(plan, reporter)
        return plan.build.folder, read_targets(plan.build.folder)


def _with_input_check(setup: Setup, options: BuildOptions, reporter: Reporter) -> BuildOptions:
    """AddressSanitizer sees no read of libtorch's own, so a hook asks it about each operator's inputs."""
    if "address" not in options.sanitizers or setup.recipe.target.system != "linux" or options.dry_run:
        return options
    from torchsmith.launch.hooks.building import hook_for

    hook = hook_for("check_inputs", setup.recipe, setup.toolchain.compiler, reporter, is_library=False)
    # Only this form reaches the link alone, and it takes a comma for the end of the path.
    flags = (*options.flags, f"-Wl,{hook}") if hook and "," not in str(hook) else options.flags
    return msgspec.structs.replace(options, flags=flags)


def _alone_in(build_folder: Path, reporter: Reporter) -> AbstractContextManager[None]:
    # The lock lies in the cache, because a folder that -o names is the user's.
    return locked(lock_of(build_folder), "another build in this folder", reporter)


@contextmanager
def failing_in(build_folder: Path, setup: Setup) -> Iterator[None]:
    """Adds to a failure what its explanation needs."""
    try:
        yield
    except BuildFailedError as error:
        error.build_folder, error.sdk_folder = build_folder, setup.recipe.sdk.library_dir
        raise


@contextmanager
def _for_target(
    setup: Setup, libraries: Sequence[Path], programs: Sequence[Path], dll_folders: Sequence[Path], reporter: Reporter
) -> Iterator[None]:
    """What must come before and after a build. A native Linux or macOS build needs nothing."""
    if setup.recipe.target.system != "windows":
        yield
        if (system := setup.toolchain.system) and system.glibc:
            from torchsmith.build.floor import check_floor

            check_floor(programs, system.glibc)
        return
    from torchsmith.build import windows

    windows.check_header_paths(setup.recipe, setup.toolchain.compiler)
    windows.check_libraries_runtime(libraries, setup.recipe, reporter)
    yield
    # An import library's DLL lies beside it, or in a bin folder beside its own.
    near = [folder for path in libraries for folder in (path.parent, path.parent.parent / "bin")]
    windows.stage_dlls(list(filter(Path.exists, programs)), setup.recipe, [*dll_folders, *near], reporter)
