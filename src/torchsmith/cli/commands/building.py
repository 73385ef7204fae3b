"""run, build, test, clean and new."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from torchsmith.cli import completion, options
from torchsmith.cli.options import PATH
from torchsmith.system.console import Console
from torchsmith.system.text import listed

if TYPE_CHECKING:
    from torchsmith.build.runner import BuildPlan
    from torchsmith.build.setup import BuildOptions
    from torchsmith.cli.recording import RecordingConsole
    from torchsmith.cli.timings import TimingConsole
    from torchsmith.ops.build import Invocation

# As text, since a Path drops the slash that makes `out/` a folder.
_TYPED = click.Path(readable=False)
_paths = click.argument("paths", nargs=-1, type=PATH, metavar="[SOURCE... | DIR]")
_folder = click.argument("folder", type=PATH, default=".", metavar="[DIR]")
_build_folder = click.option("-o", "output", type=PATH, metavar="DIR", help="The build folder, if not the cache's.")


def _console_for_build(given: options.Given) -> "RecordingConsole | TimingConsole":
    """A command makes it first, since it notes when the command began."""
    if given.get("with_reasons"):
        from torchsmith.cli.timings import TimingConsole

        return TimingConsole(verbose=given["verbose"])
    from torchsmith.cli.recording import RecordingConsole

    return RecordingConsole(verbose=given["verbose"])


@click.command(cls=options.WithArguments, epilog="Example: torchsmith run main.cpp --release -- --epochs 3")
@_paths
@click.option("--watch", is_flag=True, help="Build and run again whenever a file is saved, until Ctrl-C.")
@click.option("--python", "python_module", is_flag=True, hidden=True)
@options.program
@options.remote
@options.building
@options.typed(console=_console_for_build, chosen=options.build_options, what=options.invocation)
def run_command(what: "Invocation", watch: bool, chosen: "BuildOptions", console: "RecordingConsole") -> int:
    """Build what changed, then run it."""
    from torchsmith.ops.run import prepare_run, start
    from torchsmith.system.errors import UsageError

    if chosen.python_module:
        raise UsageError(
            "--python makes a module, which only Python can run",
            "Use `torchsmith build --python`, and then import torch and the module in Python.",
        )
    if watch and not chosen.dry_run:
        from torchsmith.ops.watch import run_on_each_save

        run_on_each_save(what, chosen, Console(verbose=console.verbose))
    run = prepare_run(what, chosen, console)
    if chosen.dry_run:
        show_plan(run.built.plan, console)
        console.lines(run.commands)
        return 0
    if run.native:
        console.save(run.built, run.native)
    return start(run, chosen, console)


@click.command(cls=options.WithCompilerFlags, epilog="Example: torchsmith build main.cpp model.cpp -o train")
@_paths
@click.option("-o", "output", type=_TYPED, metavar="PATH", help="Where the program goes, or a project's build folder.")
@click.option("--timings", "with_reasons", is_flag=True, help="Show where the time went, and why each file was built.")
@click.option("--python", "python_module", is_flag=True, help="Make a module for your Python's torch, not a program.")
@options.program
@options.building
@options.as_json
@options.typed(console=_console_for_build, chosen=options.build_options)
def build_command(
    paths: tuple[Path, ...],
    output: str | None,
    program: str | None,
    as_json: bool,
    chosen: "BuildOptions",
    console: "RecordingConsole | TimingConsole",
) -> None:
    """Build what changed, and print where the programs are."""
    from torchsmith.cli.recording import RecordingConsole
    from torchsmith.ops.build import build, start_background_tasks

    built = build(paths, output, program, chosen, console)
    timings = None if isinstance(console, RecordingConsole) else console.timings(built.plan, built.reasons)
    if as_json:
        from torchsmith.ops.documents import Build

        console.json(Build.of(built, timings))
    elif chosen.dry_run:
        show_plan(built.plan, console)
    else:
        if timings:
            from torchsmith.cli.timings import timings_text

            console.relay(timings_text(timings).encode(errors="backslashreplace"))
        if built.is_project:
            console.note(f"the build folder, with compile_commands.json, is {built.plan.folder}")
        if chosen.python_module:
            console.note(f"in Python, import torch before {next(iter(built.programs))}")
        if not _is_standard_output(output):
            console.lines(built.programs.values())
    if not chosen.dry_run:
        if isinstance(console, RecordingConsole):
            console.save(built)
        start_background_tasks(console)


def _is_standard_output(path: str | None) -> bool:
    """There a path would follow the program's own bytes."""
    with suppress(OSError):
        return bool(path and os.path.samestat(Path(path).stat(), os.fstat(1)))
    return False


@click.command(cls=options.WithCompilerFlags, epilog="Example: torchsmith test --filter 'Model.*'")
@_folder
@click.option("--filter", "pattern", metavar="PATTERN", help="Only the CTest tests or GoogleTest cases that match.")
@_build_folder
@options.remote
@options.building
@options.with_build_options
def test_command(
    folder: Path, pattern: str | None, output: Path | None, chosen: "BuildOptions", console: Console
) -> None:
    """Build a CMake project and run its tests."""
    from torchsmith.ops.test import test

    built = test(folder, output, pattern, chosen, console)
    if chosen.dry_run:
        show_plan(built.plan, console)


@click.command(epilog="Example: torchsmith clean")
@_folder
@_build_folder
@options.together(options.dry_run, options.as_json)
def clean_command(folder: Path, output: Path | None, dry_run: bool, as_json: bool) -> None:
    """Remove the builds of a project, or of the sources in a folder."""
    from torchsmith.ops.clean import clean
    from torchsmith.ops.documents import Removed

    cleaned = clean(folder, output, dry_run=dry_run)
    message = f"{'would remove' if dry_run else 'removed'} {'the build in ' if cleaned.kept else ''}{cleaned.folder}"
    if cleaned.kept:
        message += f", but not {listed(path.relative_to(cleaned.folder) for path in cleaned.kept)}"
    Console().note(message if cleaned.removed else "nothing to remove")
    if as_json:
        Console().json(Removed(list(cleaned.removed)))


@click.command(epilog="Example: torchsmith new classifier --template infer")
@click.argument("folder", type=PATH, metavar="DIR")
@click.option(
    "--template",
    default="train",
    metavar="NAME",
    shell_complete=completion.templates,
    help="train (the default), infer, extension or cuda.",
)
@click.option("--model", type=PATH, metavar="MODEL", help="For infer: a model to run, and to compare with Python.")
@options.together(options.sdk, options.device, options.offline, options.dry_run, options.as_json)
def new_command(
    folder: Path,
    template: str,
    model: Path | None,
    sdk: str | None,
    device: str | None,
    offline: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Start a CMake project."""
    from torchsmith.ops.documents import Changed
    from torchsmith.ops.new import NewProject, plan_new, write_new
    from torchsmith.system.process import join_args

    console = Console()
    request = NewProject(folder, template, sdk, device, model)
    changed = list(plan_new(request)) if dry_run else write_new(request, console, offline=offline)
    if not dry_run:
        console.note(f"made {folder}. Next: {join_args(['torchsmith', 'test', str(folder)])}")
    if as_json:
        console.json(Changed(changed))
    elif dry_run:
        console.lines(f"write {path}" for path in changed)


def show_plan(plan: "BuildPlan", console: Console) -> None:
    for path, text in plan.files.items():
        console.lines([f"write {path}", *(f"  {line}" for line in text.splitlines())])
    console.lines(plan.commands)
