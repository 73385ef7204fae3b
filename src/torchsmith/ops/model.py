"""`model export`, `model run` and `model show`."""

import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec

from torchsmith.build import engine
from torchsmith.build.python import users_interpreter
from torchsmith.build.setup import BuildOptions
from torchsmith.bundle.placing import writable_folder_of
from torchsmith.diagnose.rules.load.coexisting import DLOPEN_REFUSED
from torchsmith.diagnose.rules.run.models import CUSTOM_OPS_UNREGISTERED
from torchsmith.diagnose.text import findings_text
from torchsmith.launch.failure_report import explaining
from torchsmith.model import exporting, fit, running
from torchsmith.model.example import Dimension, Example, Tensor, has_example
from torchsmith.model.facts import Facts, Needs, read_facts
from torchsmith.model.inputs import write_inputs
from torchsmith.ops.diagnose import surroundings_of
from torchsmith.ops.documents import Document, SdkName
from torchsmith.project.choice import choose_sdk
from torchsmith.project.settings import find_project
from torchsmith.sdk.model import Sdk
from torchsmith.system.cache import keep_within_limit
from torchsmith.system.errors import TorchsmithError, UsageError
from torchsmith.system.files import absolute, file_contains
from torchsmith.system.home import sole_writer
from torchsmith.system.outputs import OutputKind, check_output, drafted_output
from torchsmith.system.report import Reporter
from torchsmith.system.target import host_target

_MODEL = OutputKind("a model", has_example)


class ModelShow(Document):
    """`torch`, `inputs`, `outputs` and `compared` are null unless `model export` wrote the file."""

    path: Path
    format: Literal["torchscript", "aotinductor"]
    bytes: int
    torch: str | None
    inputs: tuple[Tensor, ...] | None
    outputs: tuple[Tensor, ...] | None
    dimensions: tuple[Dimension, ...]
    compared: Literal["every", "first", "none"] | None
    forward: str | None
    operators: tuple[str, ...]
    needs: Needs

    @classmethod
    def of(cls, facts: Facts, path: Path) -> "ModelShow":
        example = facts.example
        return cls(
            path=absolute(path),
            format=facts.format,
            bytes=facts.path.stat().st_size,
            torch=example.torch if example else None,
            inputs=example.inputs if example else None,
            outputs=example.outputs if example else None,
            dimensions=example.dimensions if example else (),
            compared=example.compared if example else None,
            forward=facts.forward,
            operators=facts.operators,
            needs=facts.needs,
        )


class RunOutput(msgspec.Struct):
    name: str
    dtype: str
    shape: tuple[int, ...]
    first_values: tuple[float | None, ...]
    difference: running.Difference | None


class ModelRun(Document):
    """`within_tolerance` is null if nothing was compared. `largest_difference` is null then, and for a mismatch."""

    path: Path
    sdk: SdkName
    target: str
    emulated: bool
    inputs: tuple[Tensor, ...]
    outputs: list[RunOutput]
    largest_difference: float | None
    within_tolerance: bool | None
    load_seconds: float
    first_call_seconds: float
    latency: running.Latency
    threads: int
    peak_memory_bytes: int


class ExportRequest(msgspec.Struct, frozen=True):
    function: str
    output: Path
    python: Path | None = None
    dynamic: tuple[str, ...] = ()
    tolerance: float | None = None


class RunRequest(msgspec.Struct, frozen=True):
    model: Path
    inputs: tuple[str, ...] = ()
    repeats: running.Repeats = running.Repeats()
    threads: int | None = None
    tolerance: float | None = None


def show(model: Path) -> ModelShow:
    return ModelShow.of(read_facts(model), model)


def export(request: ExportRequest, options: BuildOptions, reporter: Reporter) -> ModelShow:
    output = request.output
    function, dynamic = exporting.parse_function(request.function), exporting.parse_dynamic(request.dynamic)
    if output.suffix not in (".pt", ".pt2"):
        raise UsageError(f"{output} has no model's suffix", "End it with .pt2 for AOTInductor, or .pt for TorchScript.")
    check_output(output, _MODEL)
    writable_folder_of(output.resolve())
    is_package, target = output.suffix == ".pt2", options.sdk.target or host_target()
    if is_package and target != host_target():
        raise UsageError(
            f"AOTInductor compiles for this machine, which is {host_target()}, and the target is {target}",
            "Export a .pt, which runs on any processor, or export the .pt2 on a machine like the target.",
        )
    python = users_interpreter(request.python)
    torch, sdk = exporting.torch_version_of(python), _sdk_for(options, reporter)
    if is_package:
        fit.check_package_release(torch, sdk.version, str(python.executable))
    reporter.note(f"torch {torch} (from {python.executable}), for libtorch {sdk.label}")
    with _scratch() as folder:
        # The archive's members are named after the file.
        draft = folder / f"model{output.suffix}"
        with explaining(reporter):
            exporting.export_to(draft, function, python, dynamic, request.tolerance, reporter)
        facts = read_facts(draft := draft.rename(folder / output.name))
        fit.check_device(facts.needs.device, sdk, "the model")
        # The user's program may link the library of a custom operator.
        _check_loads(draft, sdk, options, reporter, f"{output} was not written", [CUSTOM_OPS_UNREGISTERED.id])
        if fit.release_of(torch) > fit.release_of(sdk.version):
            reporter.note(f"libtorch {sdk.version} is older than this torch. Confirm with `torchsmith model run`")
        output.resolve().parent.mkdir(parents=True, exist_ok=True)
        with (
            sole_writer(output.resolve(), reporter),
            drafted_output(output, _MODEL) as stream,
            draft.open("rb") as made,
        ):
            shutil.copyfileobj(made, stream)
        return ModelShow.of(facts, output)


def run(request: RunRequest, options: BuildOptions, reporter: Reporter) -> ModelRun:
    model, facts = absolute(request.model), read_facts(request.model)
    stored, device = facts.example, facts.needs.device
    if not stored and not request.inputs:
        raise UsageError(
            f"{request.model} has no example inputs" + (f" for its {facts.forward}" if facts.forward else ""),
            "Give each with --input, as in --input 1x3x224x224, or export the model with `torchsmith model export`.",
        )
    with _scratch() as folder:
        # Both files lie in one folder on a board.
        inputs = folder / f"{model.name}.inputs" if request.inputs else None
        example = write_inputs(inputs, request.inputs, request.model, stored, device) if inputs else stored
        assert example
        options = _for_runner(facts, options, reporter)
        files = (model, *filter(None, [inputs]))
        options = msgspec.structs.replace(options, includes=files) if options.remote else options
        with explaining(reporter):
            built = engine.build(running.RUNNER_SOURCES, options, reporter, settings_in=Path.cwd())
        runner, paths = built.setup.runner(options), [one.name if options.remote else one for one in files]
        with explaining(reporter), engine.failing_in(built.plan.folder, built.setup):
            measured = running.run_example(
                [*runner, *built.programs.values()],
                paths[0],
                reporter,
                repeats=request.repeats,
                tolerance=request.tolerance,
                threads=request.threads,
                inputs=paths[-1],
            )
    keep_within_limit(reporter)
    return _document(model, example, stored, measured, built.setup.recipe.sdk, bool(runner) and not options.remote)


def _for_runner(facts: Facts, options: BuildOptions, reporter: Reporter) -> BuildOptions:
    """Refuses what could not load, before the runner is compiled."""
    name, sdk = facts.path, _sdk_for(options, reporter)
    fit.check_device(facts.needs.device, sdk, name)
    if facts.format == "aotinductor" and facts.needs.target == str(sdk.target):
        fit.check_package_release(facts.example.torch if facts.example else sdk.version, sdk.version, str(name))
        if not facts.example and not file_contains(name, b"AOTI_RUNTIME_CHECK_INPUTS"):
            reporter.note(f"{name} cannot check its inputs. With other shapes than it was exported for, it may crash")
    # What another machine has is unknown, unless the options describe it.
    if not options.remote or options.sdk.target:
        _check_loads(name, sdk, options, reporter, f"{name} cannot run", [DLOPEN_REFUSED.id])
    # As a bundle is built, so the two share compiled headers, and no background task is queued.
    return msgspec.structs.replace(options, release=True, is_reproducible=True, flags=running.runner_flags([facts]))


def _sdk_for(options: BuildOptions, reporter: Reporter) -> Sdk:
    return choose_sdk(options.sdk, find_project(Path()), reporter, policy=options.policy).sdk


def _check_loads(
    model: Path, sdk: Sdk, options: BuildOptions, reporter: Reporter, result: str, tolerated: Collection[str]
) -> None:
    findings = fit.findings_for(model, sdk, partial(surroundings_of, options))
    findings = [one.as_warning() if one.id in tolerated else one for one in findings]
    reporter.relay(findings_text(findings, colour=reporter.colour).encode(errors="backslashreplace"))
    if any(one.severity == "error" for one in findings):
        raise TorchsmithError(f"{result}, because it would not load with libtorch {sdk.label} on {sdk.target}")


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="torchsmith-", ignore_cleanup_errors=True) as name:
        yield Path(name)


def _document(
    model: Path, given: Example, stored: Example | None, measured: running.Measurement, sdk: Sdk, is_emulated: bool
) -> ModelRun:
    names, differences = dict(enumerate(one.name for one in (stored.outputs if stored else ()))), measured.differences
    outputs = [
        RunOutput(names.get(index, f"output{index}"), one.dtype, one.shape, one.first_values, None)
        for index, one in enumerate(measured.outputs)
    ]
    for output, difference in zip(outputs, differences, strict=False):
        output.difference = difference
    return ModelRun(
        path=model,
        sdk=SdkName(sdk.version, sdk.device, sdk.root),
        target=str(sdk.target),
        emulated=is_emulated,
        inputs=tuple(msgspec.structs.replace(one, dynamic=()) for one in given.inputs),
        outputs=outputs,
        largest_difference=None if any(one.mismatch for one in differences) else measured.largest_difference,
        within_tolerance=measured.is_within_tolerance,
        load_seconds=measured.load_seconds,
        first_call_seconds=measured.first_seconds,
        latency=measured.latency,
        threads=measured.threads,
        peak_memory_bytes=measured.peak_memory_bytes,
    )
