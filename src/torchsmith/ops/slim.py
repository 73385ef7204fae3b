"""`bundle --slim`: builds libtorch from a checkout, and links the part that the program uses into it."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from torchsmith.binary.library import LOADABLE_FORMATS, format_of
from torchsmith.build import engine
from torchsmith.build.cmake.source_tree import check_is_cmake_project
from torchsmith.build.loose.program import check_sources
from torchsmith.build.runner import BuildPlan
from torchsmith.build.setup import BuildOptions
from torchsmith.bundle.contents import Contents
from torchsmith.bundle.verify import verify
from torchsmith.diagnose.files.aoti import is_package
from torchsmith.diagnose.files.model import SUFFIXES, operators_absent_from, read_model
from torchsmith.diagnose.sdks import TORCH_LIBRARY
from torchsmith.model import fit
from torchsmith.model.example import has_example
from torchsmith.model.facts import Facts, read_facts
from torchsmith.model.running import RUNNER_SOURCES, Latency, Measurement, Repeats, run_example, runner_flags
from torchsmith.source.building.builder import configured, would_build
from torchsmith.source.building.plan import Plan
from torchsmith.source.building.tree import Choices, Request
from torchsmith.source.slim import program as slim
from torchsmith.source.slim.registrations import check_generators
from torchsmith.system.errors import TorchsmithError, UsageError
from torchsmith.system.files import absolute, file_contains
from torchsmith.system.report import Reporter
from torchsmith.system.target import host_target
from torchsmith.system.text import counted, listed


class SlimRequest(msgspec.Struct, frozen=True):
    checkout: Path
    operators: tuple[str, ...] = ()
    """To keep although nothing ran them."""


class SlimModel(msgspec.Struct, frozen=True):
    """`largest_difference` is null for a random model."""

    largest_difference: float | None
    latency: Latency


class Slimmed(msgspec.Struct, frozen=True):
    operators: tuple[str, ...]
    link_map: Path
    models: dict[str, SlimModel]


class SlimProgram(msgspec.Struct, frozen=True):
    path: Path
    built: engine.Built
    linked: tuple[Path, ...]
    """The libraries whose code it may hold."""
    report: Slimmed


def would_build_libtorch(
    request: SlimRequest, paths: Sequence[Path], options: BuildOptions, name: str | None, reporter: Reporter
) -> BuildPlan:
    source = _source_request(request, options)
    _check_program(paths, name)
    return would_build(source, (), reporter)


def slim_program(
    request: SlimRequest,
    paths: Sequence[Path],
    options: BuildOptions,
    name: str | None,
    included: Mapping[str, Path],
    arguments: Sequence[str],
    reporter: Reporter,
) -> SlimProgram:
    # All that can be refused comes before the long build.
    source = _source_request(request, options)
    _check_program(paths, name)
    models = {name: read_facts(path) for name, path in included.items() if _is_model(path)}
    with configured(source, reporter, lambda plan: _check_plan(plan, models)) as builder:
        sdk = msgspec.structs.replace(options.sdk, sdk=str(slim.whole_sdk(builder)))
        kept = builder.plan.choices
        options = msgspec.structs.replace(
            options,
            **{"sdk": sdk, "compiler": kept.compiler, "sysroot": kept.sysroot, "glibc": kept.glibc},
            # The link is repeated by hand, so it must be the compiler's own.
            **{"release": True, "accelerate": False},
        )
        built = engine.build(paths, options, reporter, program=name, to_run=True)
        emulator, compared = built.setup.runner(options), _comparable(models, built, reporter)
        _check_operators(request.operators, built)

        def try_program(copy: Path) -> None:
            for inner, path in included.items():
                if Path(inner).parts[0] == copy.name:
                    raise UsageError(f"{path} would take the place of the bundle's {copy.name}", "Rename it.")
                (copy.parent / inner).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, copy.parent / inner)
            verify(emulator, copy, arguments, reporter)

        def try_models(runner: Path, runs: int | None = 1) -> dict[str, Measurement]:
            argv, repeats = [*emulator, str(runner)], Repeats(runs=runs)
            return {name: run_example(argv, one.path, reporter, repeats=repeats) for name, one in compared.items()}

        reporter.note("running the program once, to see which operators it uses")
        plugins = [inner for inner, path in included.items() if format_of(path) in LOADABLE_FORMATS]
        operators = slim.operators_used(built, try_program, reporter, plugins).union(request.operators)
        # A model's code also names the operators of the branches that its example does not take.
        operators.update(name for model in models.values() for name in model.operators if "::" in name)
        runner = _build_runner(compared, options, reporter) if compared else None
        operators |= slim.operators_used(runner, try_models, reporter) if runner else set()

        libtorch = slim.slim_libtorch(builder, operators)
        needs = slim.needs_of([path for path in included.values() if is_package(path)])
        path = slim.link_slim(built, libtorch, needs, reporter)
        measured = try_models(slim.link_slim(runner, libtorch, needs, reporter), None) if runner else {}
    report = Slimmed(
        tuple(sorted(operators)), path.with_name(f"{path.name}.map"), _judged(measured, bool(emulator), reporter)
    )
    reporter.note(f"{path.name} has {counted(len(operators), 'operator')}. Its link map is {report.link_map}")
    used = (Path(one) for one in libtorch.last if file_contains(report.link_map, os.fsencode(f"{one}(")))
    archives = (path for path in used if not path.is_relative_to(builder.tree.folder))
    return SlimProgram(path, built, (built.setup.recipe.sdk.libraries["torch_cpu"], *archives), report)


def refuse_second_libtorch(contents: Contents) -> None:
    """Its tensors and operators would be unknown to the program's own."""
    for item in contents.items[1:]:
        needed = item.binary.needed if item.binary and not TORCH_LIBRARY.fullmatch(item.source.name) else ()
        if any(map(TORCH_LIBRARY.fullmatch, needed)):
            raise UsageError(
                f"{item.source} needs libtorch as a shared library, which a slim bundle does not have",
                "Link its code into the program, as a STATIC or OBJECT library, or leave out --slim.",
            )


def _source_request(request: SlimRequest, options: BuildOptions) -> Request:
    wanted, target = options.sdk, options.sdk.target or host_target()
    if target.system != "linux" or host_target().system != "linux":
        raise UsageError(f"--slim builds on Linux and for Linux, not for {target}", "Leave out --slim.")
    if wanted.sdk or wanted.locked or wanted.device not in (None, "cpu") or options.sanitizers:
        raise UsageError(
            "--slim builds its own libtorch for the CPU, so it takes no --sdk, --locked, --device or --sanitize",
            "Leave that option out.",
        )
    for name in request.operators:
        if not re.fullmatch(r"\w+::\w+", name):
            raise UsageError(f"--operator takes a name such as aten::softmax, not {name}", "Leave out any overload.")
    compiler = options.compiler
    compiler = str(absolute(compiler)) if compiler and Path(compiler).is_file() else compiler
    return Request(
        *(request.checkout, "slim", wanted.board_name or (str(wanted.target) if wanted.target else None)),
        board=wanted.board,
        choices=Choices(compiler=compiler, sysroot=options.sysroot and absolute(options.sysroot), glibc=options.glibc),
        jobs=options.jobs,
        offline=options.offline,
        dry_run=options.dry_run,
    )


def _check_program(paths: Sequence[Path], name: str | None) -> None:
    if project := engine.project_named_by(paths):
        check_is_cmake_project(project)
    elif check_sources(paths) and name:
        raise UsageError("--bin is for a CMake project", "Leave it out for loose files.")


def _is_model(path: Path) -> bool:
    return has_example(path) or (path.suffix in SUFFIXES and read_model(path).form in ("torchscript", "compiled"))


def _check_plan(plan: Plan, models: Mapping[str, Facts]) -> None:
    check_generators(plan.tree.checkout.root)
    for name, model in models.items():
        if model.needs.device != "cpu":
            raise UsageError(f"{name} runs on {model.needs.device}, and --slim is for the CPU", "Leave out --slim.")
        if model.needs.target not in (None, str(plan.target)):
            raise UsageError(f"{name} has code for {model.needs.target}, not for {plan.target}", "Export a .pt.")
        release = plan.tree.checkout.version
        if model.needs.target and model.example and fit.release_of(model.example.torch) > fit.release_of(release):
            raise UsageError(
                f"{name} is from torch {model.example.torch}, and PyTorch {release} cannot load a newer package",
                f"Name a checkout of that release, or export with torch {release}.",
            )


def _check_operators(names: Sequence[str], built: engine.Built) -> None:
    if absent := operators_absent_from(built.setup.recipe.sdk, names):
        raise UsageError(f"this PyTorch has no operator {listed(absent)}", "Check the name that --operator gives.")


def _comparable(models: Mapping[str, Facts], built: engine.Built, reporter: Reporter) -> dict[str, Facts]:
    comparable = {}
    for name, model in models.items():
        absent = operators_absent_from(built.setup.recipe.sdk, [one for one in model.operators if "::" in one])
        if not model.example:
            reporter.note(f"{name} is not compared with Python, since `torchsmith model export` did not write it")
        elif own := [one for one in absent if not one.startswith("aten::")]:
            reporter.note(f"{name} is not compared with Python, since only your program has {listed(own)}")
        else:
            comparable[name] = model
    return comparable


def _build_runner(models: Mapping[str, Facts], options: BuildOptions, reporter: Reporter) -> engine.Built:
    flags = runner_flags(models.values())
    plain = msgspec.structs.replace(options, flags=flags, defines=(), libraries=(), stock_package=False)
    return engine.build(RUNNER_SOURCES, plain, reporter, settings_in=Path.cwd())


def _judged(measured: Mapping[str, Measurement], is_emulated: bool, reporter: Reporter) -> dict[str, SlimModel]:
    for name, one in measured.items():
        if one.is_within_tolerance is False:
            worst = max(one.differences, key=lambda output: output.size - output.tolerance)
            how = worst.mismatch or f"by {worst.size:.3g}, and the tolerance is {worst.tolerance:.3g}"
            raise TorchsmithError(
                f"with the slim libtorch, the outputs of {name} differ from Python's ({how})",
                "Use a checkout of the release that exported it. If the difference is fine, export with --tolerance.",
            )
        within = "" if one.largest_difference is None else f" is within {one.largest_difference:.2g} of Python, and"
        where = " in qemu" if is_emulated else ""
        reporter.note(f"with the slim libtorch, {name}{within} takes {one.latency.p50 * 1e3:.3g} ms a call{where}")
    return {name: SlimModel(one.largest_difference, one.latency) for name, one in measured.items()}
