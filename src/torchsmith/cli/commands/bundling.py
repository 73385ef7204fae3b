"""bundle."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from torchsmith.cli import options
from torchsmith.cli.commands.building import show_plan
from torchsmith.cli.options import PATH
from torchsmith.system.console import Console
from torchsmith.system.errors import UsageError

if TYPE_CHECKING:
    from torchsmith.build.setup import BuildOptions
    from torchsmith.bundle.manifest import Manifest, Requirements

_ROWS = 12


@click.command(cls=options.WithArguments, epilog="Example: torchsmith bundle main.cpp --include model.pt -o app.tar.gz")
@click.argument("paths", nargs=-1, type=PATH, metavar="[PROGRAM | SOURCE... | DIR]")
@click.option(
    "-o", "output", required=True, type=PATH, metavar="PATH", help="A folder, .tar.gz, .tar.zst, .zip or .oci.tar."
)
@options.program
@options.includes
@click.option("--exclude", "excluded", multiple=True, metavar="PATTERN", help="A library that the target has.")
@click.option("--debug-symbols", type=PATH, metavar="DIR", help="Keep what is stripped, in this folder.")
@click.option("--verify", is_flag=True, help="Start it from an empty folder, with the arguments after --.")
@click.option(
    "--slim", type=PATH, metavar="CHECKOUT", help="Build the operators that it uses from this PyTorch source."
)
@click.option(
    "--operator", "operators", multiple=True, metavar="NAME", help="For --slim to keep too, as in aten::sort."
)
@options.building
@options.as_json
@options.with_build_options
def bundle_command(
    paths: tuple[Path, ...],
    output: Path,
    program: str | None,
    excluded: tuple[str, ...],
    debug_symbols: Path | None,
    verify: bool,
    slim: Path | None,
    operators: tuple[str, ...],
    arguments: tuple[str, ...],
    as_json: bool,
    chosen: "BuildOptions",
    console: Console,
) -> None:
    """Pack a program with all that it needs, to run on another machine."""
    from torchsmith.bundle.assembly import UnsoundError
    from torchsmith.diagnose.text import findings_text, printable
    from torchsmith.ops.bundle import Bundle, BundleRequest, bundle
    from torchsmith.ops.slim import SlimRequest
    from torchsmith.system.outputs import is_stream

    if operators and not slim:
        raise UsageError("--operator is for --slim", "Add --slim, or leave it out.")
    if arguments and not (verify or slim):
        raise UsageError("arguments after -- are for --verify", "Add --verify, or leave them out.")
    slimming = SlimRequest(slim, operators) if slim else None
    request = BundleRequest(output, program, excluded, debug_symbols, verify or bool(slim), arguments, slimming)
    try:
        bundled = bundle(paths, chosen, request, console)
    except UnsoundError as error:
        console.relay(findings_text(error.findings, colour=console.colour).encode(errors="backslashreplace"))
        if as_json:
            console.json(Bundle(output=None, findings=list(error.findings)))
        raise
    console.relay(findings_text(bundled.warnings, colour=console.colour).encode(errors="backslashreplace"))
    if as_json:
        console.json(bundled.document(output.absolute()))
    elif bundled.manifest:
        summary = printable(_table(bundled.manifest) + _needs(bundled.manifest.requires))
        if is_stream(output):
            # The archive itself may be on standard output.
            console.relay(summary.encode(errors="backslashreplace"))
        else:
            console.result(summary)
    elif bundled.plan:
        show_plan(bundled.plan, console)
    packed = f" ({_size(output.stat().st_size)})" if output.is_file() else ""
    console.note(f"would write {output}" if chosen.dry_run else f"wrote {output}{packed}")


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 100_000 else f"{count / 1e3:.1f} kB"


def _table(manifest: "Manifest") -> str:
    files = sorted(manifest.files, key=lambda entry: -entry.size)
    rows = [(entry.size, entry.path, entry.origin) for entry in files[:_ROWS]]
    if rest := files[_ROWS:]:
        rows.append((sum(entry.size for entry in rest), f"{len(rest)} more", ""))
    rows.append((manifest.size, f"in all, for {manifest.target}", ""))
    width = max(len(name) for _, name, _ in rows)
    lines = (f"{_size(size):>10} {size / manifest.size:4.0%}  {name:{width}}  {origin}" for size, name, origin in rows)
    return "".join(f"{line.rstrip()}\n" for line in lines)


def _needs(requires: "Requirements") -> str:
    versions = {
        "glibc": requires.glibc,
        "a libstdc++ with": requires.libstdcxx,
        "Microsoft's VC runtime": requires.vc_runtime,
        "macOS": requires.macos,
        "NVIDIA's driver": requires.nvidia_driver,
        "a processor like": requires.cpu,
        "the instructions of": " and ".join(requires.cpu_features),
        "a GPU that runs": " or ".join(requires.gpu_architectures),
    }
    needs = [*(f"{name} {version}" for name, version in versions.items() if version), *requires.libraries]
    return f"The target needs {', '.join(needs) or 'nothing but its system'}.\n"
