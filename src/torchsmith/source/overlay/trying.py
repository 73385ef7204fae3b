"""The steps of `source try`, in order."""

import os
import re
import sys
import tempfile
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import msgspec

from torchsmith.accelerate.background import start_in_background
from torchsmith.binary.names import short_name
from torchsmith.build import engine
from torchsmith.build.setup import BuildOptions, Setup, set_up
from torchsmith.launch.sanitizers import runtime_to_preload, sanitizer_environment
from torchsmith.sdk.model import Sdk
from torchsmith.source.checkout.changes import file_in
from torchsmith.source.checkout.describe import Checkout, checkout_around, find_checkout
from torchsmith.source.checkout.downloads import OFFLINE
from torchsmith.source.overlay import limits
from torchsmith.source.overlay.compiling import Compiles
from torchsmith.source.overlay.earlier import Earlier
from torchsmith.source.overlay.history import History
from torchsmith.source.overlay.linking import link_overlay
from torchsmith.source.overlay.macros import facts_of, selectable_sets
from torchsmith.source.overlay.reach import Reach, reach_of
from torchsmith.source.overlay.running import Witnessed, identify, is_python, program_in, read_witness, with_overlay
from torchsmith.source.overlay.stale import Comparison
from torchsmith.source.overlay.units import Unit, plan_units
from torchsmith.source.overlay.variables import refuse_early_use, refuse_shared
from torchsmith.system.cache import hold
from torchsmith.system.errors import TorchsmithError, UsageError
from torchsmith.system.files import digest
from torchsmith.system.home import cache_folder, locked
from torchsmith.system.process import Command, call
from torchsmith.system.report import Reporter
from torchsmith.system.text import listed


class Trial(msgspec.Struct, frozen=True):
    sdk: Path
    overlay: Path | None = None
    files: dict[str, Reach] = {}
    ran: dict[str, list[str]] | None = None
    status: int = 0
    commands: tuple[Command, ...] = ()
    """Of a dry run."""


def try_files(
    typed: Sequence[Path], argv: Sequence[str], folder: Path | None, options: BuildOptions, reporter: Reporter
) -> Trial:
    """Without `argv`, it only builds the overlay."""
    if sys.platform != "linux" or (options.sdk.target and options.sdk.target.system != "linux"):
        raise UsageError("`source try` needs Linux's loader", "Use `torchsmith source build` here.")
    checkout = _checkout_of(typed, folder)
    if options.offline:
        # A partial clone would download a file when git first needs it.
        os.environ.update(OFFLINE)
    root = checkout.root if checkout else None
    files = {_name_of(path, root): path for path in (file_in(root, one) for one in typed)}
    for name, path in files.items():
        limits.refuse_unfit_file(path, name)
    if checkout and not files:
        limits.refuse_unfit_edits(checkout)
    assigned = list(takewhile(re.compile(r"\w+=").match, argv[1:])) if argv[:1] == ("env",) else []
    if assigned and argv[1 + len(assigned) :]:
        # They may choose the Python or the kernels.
        os.environ.update({name: value for name, _, value in (arg.partition("=") for arg in assigned)})
        argv = argv[1 + len(assigned) :]
    program, used = identify(argv[0]) if argv else ("", None)
    history = History(checkout, options.offline or options.dry_run, reporter) if checkout else None
    options = _with_sdk(options, used, history)
    setup = set_up(root or Path(), options, reporter)
    sdk = setup.recipe.sdk
    if used and used.libraries["c10"].resolve() != sdk.libraries["c10"].resolve():
        raise UsageError(f"{argv[0]} uses the libtorch in {used.root}, not the one of --sdk", "Leave out --sdk.")
    base, edited = None, []
    if checkout and history:
        limits.refuse_other_version(checkout, sdk, history.release)
        if not (base := history.commit_of(sdk)):
            limits.refuse_without_history(checkout, files)
        edited = limits.edited_files(checkout, base)
        with history.advising_a_rebase(base):
            limits.refuse_other_operators(checkout, sdk)
            files = _with_edits(files, checkout, edited, reporter)

    facts = facts_of(sdk)
    sets, environment = selectable_sets(sdk, facts)
    work = cache_folder("overlays") / digest(setup.identity, list(files.values()))
    planned = plan_units(files, checkout, setup, options, facts, sets, work)
    present = [unit for unit in planned if unit.source.is_file()]
    if options.dry_run:
        return Trial(sdk.root, commands=tuple(Command(unit.command) for unit in present))
    command = _command(program, argv[1:], root, setup, options, reporter) if argv else None
    compiles = Compiles(setup.toolchain, options.jobs, reporter)

    def build(earlier: Earlier) -> tuple[list[Unit], Comparison, dict[str, Reach], Path]:
        compiled = compiles.run([*present, *earlier.units])
        if checkout and history:
            with history.advising_a_rebase(base):
                limits.refuse_other_headers(checkout, sdk, compiles.included, edited)
        units = [compiled[unit] for unit in present]
        comparison = earlier.refuse_stale(sdk, facts, compiled, compiles)
        reaches = reach_of(units, sdk, comparison)
        if command is None:
            refuse_shared(units, comparison.shared, None)
        return units, comparison, reaches, link_overlay(units, setup, options, reporter)

    # Until the command has ended, since a later overlay takes this one's place.
    with locked(work, "another try of these files", reporter):
        hold(work)
        earlier = Earlier(planned, checkout, base)
        try:
            units, comparison, reaches, overlay = build(earlier)
        except limits.Refused:
            # An accelerated object differs from one without acceleration, and that can pass for an edit.
            if not compiles.has_accelerated:
                raise
            compiles.stop_accelerating()
            units, comparison, reaches, overlay = build(earlier)
        start_in_background(reporter)
        _report_reach(reaches, reporter)
        if command is None:
            return Trial(sdk.root, overlay, reaches)
        environment |= command.environment | sanitizer_environment(options.sanitizers)
        preloads = [*runtime_to_preload(options.sanitizers, setup.toolchain.compiler), overlay]
        with tempfile.NamedTemporaryFile(prefix="torchsmith-") as witness:
            runner, log = setup.runner(options), Path(witness.name)
            status = call(with_overlay(Command(command.argv, environment), runner, preloads, log))
            seen = read_witness(log, overlay, units)
        if seen is None:
            raise TorchsmithError(
                f"the overlay was never loaded, so nothing that {argv[0]} showed came from your edit",
                "The program must start, be linked dynamically, and keep LD_PRELOAD and its other variables.",
            )
        refuse_shared(units, comparison.shared, seen.ran)
        refuse_early_use(units, seen)
    _report_run(seen, reporter)
    return Trial(sdk.root, overlay, reaches, seen.ran, status)


def _checkout_of(typed: Sequence[Path], folder: Path | None) -> Checkout | None:
    """A file outside of any checkout may override functions too."""
    if folder or not typed:
        return find_checkout(folder or Path())
    start = typed[0].parent if typed[0].is_file() else Path()
    return find_checkout(start) if checkout_around(start) else None


def _name_of(path: Path, root: Path | None) -> str:
    return path.relative_to(root).as_posix() if root and path.is_relative_to(root) else os.path.relpath(path)


def _with_sdk(options: BuildOptions, used: Sdk | None, history: History | None) -> BuildOptions:
    """The command's own, or else the release or nightly that the checkout is based on."""
    wanted = options.sdk.sdk or (str(used.root) if used else history.published_version() if history else None)
    return msgspec.structs.replace(options, sdk=msgspec.structs.replace(options.sdk, sdk=wanted))


def _with_edits(named: dict[str, Path], checkout: Checkout, edited: list[str], reporter: Reporter) -> dict[str, Path]:
    if named:
        if others := [name for name in edited if name not in named]:
            reporter.note(f"warning: the edits to {listed(others)} are left out")
        return named
    if not edited:
        raise UsageError("there is nothing to try: git shows no change to libtorch's files", limits.NAME_THEM)
    files = {name: checkout.root / name for name in edited}
    for name, path in files.items():
        limits.refuse_unfit_file(path, name)
    return files


def _command(
    program: str, arguments: Sequence[str], root: Path | None, setup: Setup, options: BuildOptions, reporter: Reporter
) -> Command:
    if Path(program).suffix in (".cpp", ".cc", ".cxx"):
        on_the_sdk = msgspec.structs.replace(options.sdk, sdk=str(setup.recipe.sdk.root))
        built = engine.build([Path(program)], msgspec.structs.replace(options, sdk=on_the_sdk), reporter)
        return Command((str(*built.programs.values()), *arguments))
    # There, `import torch` would find the checkout's folder, which has no binaries.
    script = next((arg for arg in takewhile(lambda arg: arg not in ("-c", "-m"), arguments) if os.path.isfile(arg)), "")
    is_shadowed = is_python(program) and (Path(script).resolve().parent if script else Path.cwd()) == root
    return Command((program_in(setup.recipe.sdk, program), *arguments), {"PYTHONSAFEPATH": "1"} if is_shadowed else {})


def _names(functions: Sequence[str]) -> str:
    return listed(map(short_name, functions))


def _report_reach(reaches: dict[str, Reach], reporter: Reporter) -> None:
    for name, reach in reaches.items():
        parts = [_names(reach.replaced)] if reach.replaced else []
        parts += [f"the kernels of {listed(reach.kernels)}"] if reach.kernels else []
        reporter.note(f"{name} replaces {', and '.join(parts) or 'nothing, and serves only the other files'}")
        for function in reach.replaced:
            reporter.detail(f"replaced: {function}")


def _report_run(seen: Witnessed, reporter: Reporter) -> None:
    for name, functions in seen.ran.items():
        if functions:
            reporter.note(f"{name} ran: {_names(functions)}")
        else:
            reporter.note(f"warning: no code of {name} ran, so this shows nothing about your edit to it")
