"""The `source` commands for someone who changes PyTorch: try, where, lint, docs and ci."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from torchsmith.cli import options
from torchsmith.cli.options import PATH
from torchsmith.system.console import Console
from torchsmith.system.errors import UsageError

if TYPE_CHECKING:
    from torchsmith.build.setup import BuildOptions

_files = click.argument("files", nargs=-1, type=PATH, metavar="[FILE...]")


@click.command(cls=options.WithCommand, epilog="Example: torchsmith source try -- python check.py")
@_files
@click.option("-C", "checkout", type=PATH, metavar="DIR", help="The checkout, if not this one.")
@click.option("--release", is_flag=True, help="Optimise the edited files.")
@click.option("-g", "debug_info", is_flag=True, help="Add debug information.")
@click.option("-I", "include_dirs", multiple=True, type=PATH, metavar="DIR", help="Search DIR for headers.")
@click.option("-j", "--jobs", type=click.IntRange(min=1), help="Compiles at once. Default: one for each core.")
@click.option("--compiler", metavar="PATH", help="Use this compiler.")
@click.option(
    "--report",
    type=click.Path(readable=False),
    metavar="FILE",
    help="Write there, as JSON, all that was replaced and that ran.",
)
@options.together(options.sanitize, options.defines, options.sdk, options.target, options.sysroot, options.offline)
@options.together(options.no_accelerate, options.verbose, options.dry_run)
@options.with_build_options
def try_command(
    files: tuple[Path, ...],
    arguments: tuple[str, ...],
    checkout: Path | None,
    report: str | None,
    chosen: "BuildOptions",
    console: Console,
) -> int:
    """Run a command on a prebuilt libtorch, with your edited files in it."""
    from torchsmith.ops.contributing import try_edits
    from torchsmith.system.outputs import names_a_folder

    if report and names_a_folder(report):
        raise click.BadParameter(f"{report} is a folder", param_hint="--report")
    trial = try_edits(files, arguments, checkout, Path(report) if report else None, chosen, console)
    if chosen.dry_run:
        console.lines(trial.commands)
    if trial.overlay and not arguments:
        console.lines([trial.overlay])
    return trial.status


@click.command(epilog="Example: torchsmith source where add.Tensor")
@click.argument("what", metavar="FILE | OPERATOR")
@options.together(options.checkout, options.sdk, options.offline, options.as_json)
@options.with_build_options
def where_command(what: str, checkout: Path, as_json: bool, chosen: "BuildOptions", console: Console) -> None:
    """Find the source of an operator, or of a generated file."""
    from torchsmith.ops.contributing import where

    found = where(what, checkout, chosen, console)
    if as_json:
        console.json(found)
        return
    for place in found.places:
        console.lines([f"{place.role:11}{place.text}"])
        if place.path:
            path = place.path.relative_to(Path.cwd()) if Path.cwd() in place.path.parents else place.path
            console.lines([f"{'':11}{path}:{place.line}" if place.line else f"{'':11}{path}"])


def _codes(texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(",".join(texts).upper().replace(",", " ").split())


@click.command(epilog="Example: torchsmith source lint --since origin/main --fix")
@_files
@click.option("--fix", is_flag=True, help="Apply the fixes that the linters offer.")
@click.option("--since", metavar="REF", help="Also the files of your commits since this branch.")
@click.option("--staged", is_flag=True, help="Only the files of the next commit.")
@click.option("--only", multiple=True, metavar="CODE,...", help="These linters alone, such as CLANGTIDY or MYPY.")
@click.option("--skip", multiple=True, metavar="CODE,...", help="Leave these out.")
@click.option("--install-hook", is_flag=True, help="Lint before each commit from now on.")
@options.profile("The tree whose flags clang-tidy takes.")
@options.together(options.checkout, options.offline, options.verbose, options.dry_run)
def lint_command(
    files: tuple[Path, ...],
    fix: bool,
    since: str | None,
    staged: bool,
    only: tuple[str, ...],
    skip: tuple[str, ...],
    install_hook: bool,
    profile: str | None,
    checkout: Path,
    offline: bool,
    verbose: bool,
    dry_run: bool,
) -> int:
    """Run the checkout's linters on the files that you changed."""
    from torchsmith.source.building.tree import Request
    from torchsmith.source.checkout.describe import find_checkout
    from torchsmith.source.contributing import lint_hook, linting

    console = Console(verbose=verbose)
    if install_hook:
        lint_hook.install_hook(find_checkout(checkout), console, dry_run=dry_run)
        return 0
    selection = linting.LintOptions(files, since, staged, _codes(only), _codes(skip), fix)
    return 0 if linting.lint(Request(checkout, profile, offline=offline, dry_run=dry_run), selection, console) else 1


@click.command(epilog="Example: torchsmith source docs --cpp --serve")
@click.option("--cpp", is_flag=True, help="Those of the C++ API.")
@click.option("--test", "with_tests", is_flag=True, help="Also run the doctests, or the check of Doxygen's warnings.")
@click.option("--serve", is_flag=True, help="Then show them on this machine, until Ctrl-C.")
@click.option("--port", type=click.IntRange(1, 65535), default=8000, help="For --serve. Default: 8000")
@options.together(options.checkout, options.python, options.offline, options.verbose, options.dry_run)
def docs_command(
    cpp: bool,
    with_tests: bool,
    serve: bool,
    port: int,
    checkout: Path,
    python: str | None,
    offline: bool,
    verbose: bool,
    dry_run: bool,
) -> int:
    """Build, test and preview PyTorch's documentation."""
    from torchsmith.ops.contributing import build_docs
    from torchsmith.source.checkout.describe import find_checkout
    from torchsmith.source.contributing.documentation import Docs

    console, pages = Console(verbose=verbose), Docs(find_checkout(checkout), cpp, options.interpreter(python))
    if dry_run:
        console.lines([*pages.commands(with_tests=with_tests), *([pages.server(port)] if serve else [])])
        return 0
    return build_docs(pages, port if serve else None, console, with_tests=with_tests, offline=offline)


@click.command(epilog="Example: torchsmith source ci --only 'pull*' --commit")
@click.option("--only", "pattern", required=True, metavar="GLOB", help="The workflow files to keep.")
@click.option("--commit", is_flag=True, help="Commit the deletion, marked as not to be merged.")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@options.together(options.checkout, options.python, options.offline, options.dry_run, options.as_json)
def ci_command(
    pattern: str,
    commit: bool,
    yes: bool,
    checkout: Path,
    python: str | None,
    offline: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Limit a pull request's CI to some workflows, by deleting the others."""
    from torchsmith.ops.contributing import limit_ci, plan_ci

    console, plan = Console(), plan_ci(checkout, pattern, commit=commit)
    if as_json:
        console.json(plan)
    else:
        console.lines(f"delete {name}" for name in plan.deleted)
    if dry_run or not plan.deleted:
        return
    if not yes and not (sys.stdin.isatty() and click.confirm(f"Delete these {len(plan.deleted)} files?", err=True)):
        raise UsageError("nothing was deleted", "To delete these files, pass --yes.")
    limit_ci(checkout, pattern, options.interpreter(python), console, commit=commit, offline=offline)


COMMANDS = [try_command, where_command, lint_command, docs_command, ci_command]
