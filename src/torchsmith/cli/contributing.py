"""The `source` commands for someone who changes PyTorch: try, where, lint, docs and ci."""

from pathlib import Path
from typing import Any

import click
import msgspec

from torchsmith.cli import options
from torchsmith.cli.options import PATH

_files = click.argument("files", nargs=-1, type=PATH, metavar="[FILE...]")


@click.command("try", cls=options.WithCommand, epilog="Example: torchsmith source try -- python check.py")
@_files
@click.option("-C", "checkout", type=PATH, metavar="DIR", help="The checkout, if not this one.")
@click.option("--release", is_flag=True, help="Optimise the edited files.")
@click.option("-g", "debug_info", is_flag=True, help="Add debug information.")
@click.option("-I", "include_dirs", multiple=True, type=PATH, metavar="DIR", help="Search DIR for headers.")
@click.option("-j", "--jobs", type=click.IntRange(min=1), help="Compiles at once. Default: one for each core.")
@click.option("--compiler", metavar="PATH", help="Use this compiler.")
@click.option("--report", type=PATH, metavar="FILE", help="Write there, as JSON, all that was replaced and that ran.")
@options.together(options.sanitize, options.defines, options.sdk, options.target, options.sysroot, options.offline)
@options.together(options.verbose, options.dry_run)
def try_edits(
    files: tuple[Path, ...], arguments: tuple[str, ...], checkout: Path | None, report: Path | None, **given: Any
) -> int:
    """Run a command on a prebuilt libtorch, with your edited files in it."""
    from torchsmith.cli.console import JSON_SCHEMA
    from torchsmith.source.overlay.trying import try_files
    from torchsmith.system.home import save_record

    console = options.console_of(given)
    trial = try_files(files, arguments, checkout, options.build_options(given), console)
    if given["dry_run"]:
        console.result("".join(f"{command}\n" for command in trial.commands))
    elif report:
        fields = {name: value for name, value in msgspec.structs.asdict(trial).items() if name != "commands"}
        save_record(report, {"schema": JSON_SCHEMA, **fields})
    if trial.overlay and not arguments:
        console.result(f"{trial.overlay}\n")
    return trial.status
