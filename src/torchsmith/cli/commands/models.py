"""model export, run and show."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from torchsmith.cli import options
from torchsmith.cli.options import PATH
from torchsmith.system.console import Console
from torchsmith.system.text import counted

if TYPE_CHECKING:
    from torchsmith.build.setup import BuildOptions
    from torchsmith.ops.model import ModelRun, ModelShow, RunOutput

_COMPARED = {
    "first": "only the first call, since the model has state",
    "none": "nothing, since the model is random",
    None: "nothing, since `torchsmith model export` did not write it",
}


def _finite(_context: click.Context, _option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise click.BadParameter("it must be a number of 0 or more, such as 1e-4")
    return value


_model = click.argument("path", type=PATH, metavar="MODEL")
_tolerance = click.option(
    "--tolerance",
    type=float,
    callback=_finite,
    metavar="NUMBER",
    help="The largest difference from Python that passes.",
)


@click.group(epilog="Example: torchsmith model export net.py:make -o model.pt2")
def model() -> None:
    """Export a model from Python, and run it in C++."""


@model.command(epilog="Example: torchsmith model export net.py:make -o model.pt2 --dynamic batch=0")
@click.argument("function", metavar="FILE.py:FUNCTION")
@click.option("-o", "output", required=True, type=PATH, metavar="MODEL", help="A .pt2, or a .pt for TorchScript.")
@click.option(
    "--dynamic", multiple=True, metavar="NAME=DIM", help="A size that may vary, as in batch=0 or n=x.1:1..64."
)
@_tolerance
@click.option("--python", metavar="PATH", help="Use this interpreter, and not the active one.")
@options.together(options.sdk, options.device, options.target, options.glibc, options.sysroot)
@options.together(options.locked, options.offline, options.verbose, options.as_json)
@options.with_build_options
def export_command(
    function: str,
    output: Path,
    dynamic: tuple[str, ...],
    tolerance: float | None,
    python: str | None,
    as_json: bool,
    chosen: "BuildOptions",
    console: Console,
) -> None:
    """Export the module that a function returns with its example inputs, and keep Python's outputs in the file."""
    from torchsmith.ops.model import ExportRequest, export

    shown = export(ExportRequest(function, output, options.interpreter(python), dynamic, tolerance), chosen, console)
    console.json(shown) if as_json else _print(console, _signature(shown))
    console.note(f"wrote {output} ({_size(shown.bytes)})")


@model.command(epilog="Example: torchsmith model run model.pt --target rpi4")
@_model
@click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="[NAME=]VALUE",
    help="Another input: a shape such as 8x3, or a .npy file.",
)
@_tolerance
@click.option("--runs", type=click.IntRange(1, 10**7), metavar="N", help="Timed calls. Default: for two seconds.")
@click.option(
    "--warm-up", type=click.IntRange(0, 10**7), default=2, metavar="N", help="Calls before those. Default: 2."
)
@click.option("--threads", type=click.IntRange(1, 4096), metavar="N", help="Default: libtorch's choice.")
@click.option("--on", "remote", metavar="USER@HOST", help="Run there, over SSH.")
@options.together(options.choosing, options.as_json)
@options.with_build_options
def run_command(
    path: Path,
    inputs: tuple[str, ...],
    tolerance: float | None,
    runs: int | None,
    warm_up: int,
    threads: int | None,
    as_json: bool,
    chosen: "BuildOptions",
    console: Console,
) -> int:
    """Run a model in C++, compare it with Python, and measure its latency and memory."""
    from torchsmith.model.running import Repeats
    from torchsmith.ops.model import RunRequest, run

    result = run(RunRequest(path, inputs, Repeats(warm_up, runs), threads, tolerance), chosen, console)
    console.json(result) if as_json else _print(console, _results(result))
    if result.within_tolerance is False:
        console.note(f"{path} does not give Python's outputs. If the difference is only rounding, raise --tolerance")
    return int(result.within_tolerance is False)


@model.command(epilog="Example: torchsmith model show model.pt2")
@_model
@options.as_json
def show_command(path: Path, as_json: bool) -> None:
    """Show a model's inputs, outputs and operators, and what it needs. Nothing is run."""
    from torchsmith.ops.model import show

    shown = show(path)
    Console().json(shown) if as_json else _print(Console(), _description(shown))


def _print(console: Console, rows: Iterable[tuple[str, str]]) -> None:
    from torchsmith.diagnose.text import printable

    for title, text in rows:
        lines = textwrap.wrap(text, 108, break_long_words=False, break_on_hyphens=False)
        console.result(printable(f"{title:12}" + f"\n{'':12}".join(lines) + "\n") if lines else "")


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 100_000 else f"{count / 1e3:.1f} kB"


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def _signature(shown: "ModelShow") -> Iterator[tuple[str, str]]:
    yield from (("input", f"{one.name}: {one}") for one in shown.inputs or ())
    yield from (("output", f"{one.name}: {one}, within {one.tolerance:g}") for one in shown.outputs or ())
    yield "sizes", ", ".join(map(str, shown.dimensions))


def _description(shown: "ModelShow") -> Iterator[tuple[str, str]]:
    kind = "AOTInductor package" if shown.format == "aotinductor" else "TorchScript"
    yield "format", f"{kind}, {_size(shown.bytes)}" + (f", from torch {shown.torch}" if shown.torch else "")
    yield from _signature(shown)
    yield "signature", "" if shown.inputs else shown.forward or "not stored"
    yield "compares", _COMPARED.get(shown.compared, "")
    yield "operators", ", ".join(shown.operators) or "none of libtorch's"
    needs = shown.needs
    named: Sequence[object] = [
        f"libtorch for {needs.device}",
        needs.target,
        *needs.cpu_features,
        " or ".join(needs.gpu_architectures),
        needs.glibc and f"glibc {needs.glibc}",
        needs.libstdcxx,
        needs.executable_stack and "an executable stack",
    ]
    yield "needs", ", ".join(map(str, filter(None, named)))
    yield "libraries", ", ".join(needs.libraries)


def _output(output: "RunOutput") -> str:
    text, found = f"{output.name}: {output.dtype}{list(output.shape)}", output.difference
    if not found:
        values = " ".join("(not finite)" if one is None else f"{one:.6g}" for one in output.first_values)
        return f"{text}, starts with {values}" if values else text
    if found.mismatch:
        return f"{text}, {found.mismatch}"
    side = "within" if found.size <= found.tolerance else "PAST"
    return f"{text}, differs from Python by {found.size:.2g}, {side} the tolerance of {found.tolerance:g}"


def _results(result: "ModelRun") -> Iterator[tuple[str, str]]:
    yield from (("input", f"{one.name}: {one}") for one in result.inputs)
    yield from (("output", _output(one)) for one in result.outputs)
    if result.within_tolerance is None:
        yield "compared", "nothing, since the file has no outputs of Python's for these inputs"
    latency = result.latency
    percentiles = f"p50 {_time(latency.p50)}, p90 {_time(latency.p90)}, p99 {_time(latency.p99)}"
    yield "latency", f"{percentiles} ({counted(latency.runs, 'run')}, {counted(result.threads, 'thread')})"
    yield "start", f"{_time(result.load_seconds)} to load, {_time(result.first_call_seconds)} for the first call"
    yield "memory", f"{_size(result.peak_memory_bytes)} at the peak"
    yield "emulated", "these times and this memory are qemu's, and not a board's" if result.emulated else ""
