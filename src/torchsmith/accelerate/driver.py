"""Carries out one compiler command, on the fast path where that gives the same program."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from torchsmith.accelerate import blame, dependencies
from torchsmith.accelerate.headers.choice import background_formats, can_write_elsewhere, foreground_formats
from torchsmith.accelerate.headers.compiled import add_prebuilt_code, discard, first_that_builds, is_ready, was_tried
from torchsmith.accelerate.headers.formats import ClHeader, CompiledHeaders, Module
from torchsmith.accelerate.headers.gcc_formats import GccHeader
from torchsmith.accelerate.headers.plan import plan_unit, read_unit
from torchsmith.accelerate.headers.prelude import Declined, NoTorchHeaders, NotReady, WrongOrder
from torchsmith.accelerate.linker import LLD_FLAGS, agrees, suits_lld
from torchsmith.accelerate.speculation import SpeculativeCompile
from torchsmith.accelerate.tasks import queue_task
from torchsmith.system.files import absolute, digest
from torchsmith.system.pace import Stopwatch
from torchsmith.system.process import Command, Outcome, call, capture, join_args
from torchsmith.system.report import Reporter
from torchsmith.toolchain.bundled import lld_for
from torchsmith.toolchain.choice import Toolchain
from torchsmith.toolchain.cl_command import parse_cl_command_line, with_own_debug_information
from torchsmith.toolchain.command import CommandLine, args_of, fitted, parse_command_line
from torchsmith.toolchain.compiler import Compiler

# These name files after the object, which a command that also links would have in a temporary folder.
_LEAVES_FILES = re.compile(r"-(MM?D|-coverage|ftest-coverage|fprofile-.*|gsplit-dwarf|save-temps.*|fstack-usage)")


def parse_for(compiler: Compiler, args: Sequence[str]) -> CommandLine:
    return parse_cl_command_line(args) if compiler.speaks_msvc else parse_command_line(args)


class Driver(msgspec.Struct, frozen=True):
    toolchain: Toolchain
    reporter: Reporter
    colour: bool = False
    is_existing_project: bool = True
    """Many of its units have nothing to do with torch."""
    is_reproducible: bool = False
    """Whether an object's bytes must not depend on which background tasks have run."""
    is_transparent: bool = False
    """Under `exec`, a build keeps its own linker, and never waits for headers to be compiled."""

    def execute(self, args: Sequence[str]) -> int:
        command = parse_for(self.toolchain.compiler, args)
        if not self.toolchain.accelerate or command.stops_early or _overwrites_an_input(command):
            return self._run_unaccelerated(args)
        if not command.links:
            is_one_unit = len(command.inputs) == len(command.sources) == 1
            return self._compile(command) if is_one_unit else self._decline(command, "its command has several inputs")
        if not command.sources:
            return self._link(args, command)
        leaves_files = any(_LEAVES_FILES.fullmatch(argument.option) for argument in command.arguments)
        # A Mac's linker leaves debug information in the objects, so Clang must gather it before they go.
        leaves_files |= self.toolchain.compiler.target.system == "macos" and any(arg[:2] == "-g" for arg in args)
        if leaves_files or command.has("-x") or self.toolchain.compiler.speaks_msvc:
            return self._decline(command, "its command also links, with flags that keep the two steps together")
        return self._compile_and_link(command)

    def compiled_headers(self, command: CommandLine) -> CompiledHeaders | None:
        """Those that a compile would use now."""
        try:
            return self._headers_for(command, Stopwatch())
        except Declined:
            return None

    def _decline(self, command: CommandLine, reason: str, *, is_routine: bool = True) -> int:
        for source in command.sources:
            self.reporter.declined(source, reason, is_routine=is_routine)
        return self._run_unaccelerated(command.args)

    @property
    def _colour_flags(self) -> list[str]:
        colours = {"msvc": [], "clang-cl": ["-fcolor-diagnostics", "-fansi-escape-codes"]}
        return colours.get(self.toolchain.compiler.family, ["-fdiagnostics-color=always"]) if self.colour else []

    @contextmanager
    def _argv(self, args: Sequence[str]) -> Iterator[tuple[str, ...]]:
        args = [*self._colour_flags, *args]
        program = (*self.toolchain.launcher, *self.toolchain.compiler.argv)
        self.reporter.detail(join_args([*program, *args]))
        with fitted(self.toolchain.compiler, args) as arguments:
            yield (*program, *arguments)

    def _run_unaccelerated(self, args: Sequence[str]) -> int:
        with self._argv(args) as argv:
            return call(Command(argv))

    def _captured(self, args: Sequence[str], environment: dict[str, str]) -> Outcome:
        with self._argv(args) as argv:
            return capture(argv, environment)

    def _compile(self, command: CommandLine) -> int:
        watch = Stopwatch()
        try:
            headers, outcome = self._compile_fast(command, watch)
        except Declined as reason:
            is_routine = isinstance(reason, (NotReady, NoTorchHeaders) if self.is_existing_project else NotReady)
            return self._decline(command, str(reason), is_routine=is_routine)
        # GCC writes one for a compile that fails, too.
        dependencies.fix_depfile(command, headers)
        self.reporter.relay(outcome.stdout + outcome.stderr + dependencies.include_notes(command, headers))
        self.reporter.compiled(str(command.output), headers.label, watch.laps)
        return outcome.status

    def _compile_fast(self, command: CommandLine, watch: Stopwatch) -> tuple[CompiledHeaders, Outcome]:
        compiler = self.toolchain.compiler
        if compiler.speaks_msvc or not can_write_elsewhere(command):
            headers = self._headers_for(command, watch)
            outcome = self._compile_with(headers, command)
            watch.lap("compiler")
            _check_outcome(outcome, headers)
            return headers, outcome
        speculation = SpeculativeCompile(command, compiler)
        # A guess would leave its traces in ccache, and would be a second command in the log.
        may_guess = not self.toolchain.launcher and not self.reporter.verbose
        with speculation.running([*compiler.argv, *self._colour_flags] if may_guess else None):
            headers = self._headers_for(command, watch, speculation)
            guessed = speculation.outcome_with(headers.use_flags)
            outcome = guessed or self._compile_with(headers, command.writing_to(speculation.draft))
            watch.lap("compiler")
            _check_outcome(outcome, headers)
            speculation.remember(headers.use_flags)
            if outcome.status == 0:
                if add_prebuilt_code(speculation.draft, headers):
                    watch.lap("adding code")
                speculation.draft.replace(command.output)
        return headers, outcome

    def _headers_for(
        self, command: CommandLine, watch: Stopwatch, speculation: SpeculativeCompile | None = None
    ) -> CompiledHeaders:
        compiler, source = self.toolchain.compiler, command.sources[0]
        is_gcc = compiler.family == "gcc"
        if is_gcc and self.is_reproducible:
            raise NotReady("its object must not depend on what the cache holds")
        unit, may_wait = read_unit(compiler, command.flags, source), not (is_gcc or self.is_transparent)
        can_add_code = can_write_elsewhere(command)
        try:
            plan = plan_unit(compiler, unit, self.reporter, may_wait=may_wait)
        except NotReady:
            queue_task(self.toolchain, unit, digest(absolute(source), args_of(unit.flags)), can_add_code=can_add_code)
            raise
        watch.lap("checking")
        later = [] if self.is_reproducible else background_formats(plan, unit.flags, can_add_code=can_add_code)
        for headers in later if may_wait else [*later, *foreground_formats(plan)]:
            if is_ready(headers):
                return headers
            if not was_tried(headers):
                queue_task(self.toolchain, unit, headers.folder.name, can_add_code=can_add_code)
                if not may_wait:
                    raise NotReady(f"{plan.setup.umbrella} is not compiled yet")
        if not (formats := foreground_formats(plan)):
            raise Declined(f"{plan.setup.umbrella} does not compile by itself with these flags")
        if speculation and not is_ready(formats[0]):
            # It may have read what is about to be made again.
            speculation.cancel()
        headers = first_that_builds(formats, self.toolchain, self.reporter)
        watch.lap("headers")
        return headers

    def _compile_with(self, headers: CompiledHeaders, command: CommandLine) -> Outcome:
        added, environment = [], {}
        if any("ccache" in Path(arg).name for arg in self.toolchain.launcher):
            # ccache skips such compiles unless told that it may trust the command line. It may: the path of the
            # compiled headers holds a digest of all that went into them.
            allowed = "modules" if isinstance(headers, Module) else "pch_defines,time_macros"
            sloppiness = f"{os.environ.get('CCACHE_SLOPPINESS', '')},{allowed}"
            environment = {"CCACHE_SLOPPINESS": sloppiness, "CCACHE_PCH_EXTSUM": "1"}
            # That sloppiness would also give the unit an earlier compile's time.
            environment |= {"CCACHE_DISABLE": "1"} if headers.plan.uses_the_time else {}
            # With -MMD, that mode would miss a change to a system header.
            environment |= {"CCACHE_DEPEND": "1"} if command.has("-MD", "-showIncludes") else {}
            added += ["-fpch-preprocess"] if isinstance(headers, GccHeader) else []
        own = with_own_debug_information(command.args) if isinstance(headers, ClHeader) else command.args
        return self._captured([*added, *headers.use_flags, *own], environment)

    def _compile_and_link(self, command: CommandLine) -> int:
        import tempfile

        with tempfile.TemporaryDirectory(prefix="torchsmith-") as folder:
            args: list[str] = []
            for index, argument in enumerate(command.arguments):
                if not argument.is_cxx_source:
                    args += argument.args
                    continue
                args.append(str(Path(folder, f"{index}-{Path(argument.value).stem}.o")))
                unit = [*args_of(command.flags), "-c", argument.value, "-o", args[-1]]
                if status := self._compile(parse_command_line(unit)):
                    return status
            return self._link(args, command)

    def _link(self, args: Sequence[str], command: CommandLine) -> int:
        """lld reads libtorch's symbols several times faster. Where it might differ, the usual linker takes over."""
        if not self.is_transparent and suits_lld(command) and (lld := lld_for(self.toolchain.compiler)):
            outcome = self._captured([f"-B{lld.parent}", *LLD_FLAGS, *args], {})
            if agrees(outcome):
                self.reporter.relay(outcome.stderr)
                return 0
        return self._run_unaccelerated(args)


def _check_outcome(outcome: Outcome, headers: CompiledHeaders) -> None:
    """Declines after a failure that may be the fast path's fault. A compile without it then decides."""
    if headers.code_store and blame.lacks_a_body(outcome):
        raise Declined("it uses a function that the compiled headers declare but do not define")
    if outcome.status == 0:
        if not headers.plan.is_checked:
            raise Declined("its declarations could not be read without torch's headers")
        return
    if blame.is_refused(outcome):
        raise Declined("the compiler does not take the precompiled header with this command")
    if blame.shows_damage(outcome):
        discard(headers)
        raise Declined("the compiler could not use the compiled headers, which will be made again")
    if clash := blame.clash_in(outcome):
        raise Declined(f"it clashes with the compiled headers ({clash})")
    plan = headers.plan
    if not plan.load_first and blame.redefines_torch(outcome, plan.torch):
        raise WrongOrder(f"small torch headers and other code come before {plan.setup.umbrella}")
    if (plan.is_reordered or not plan.load_first) and blame.is_ambiguous(outcome):
        raise WrongOrder("a name is ambiguous, and other code comes before torch's headers")


def _overwrites_an_input(command: CommandLine) -> bool:
    """The compiler refuses that, unless a draft or a temporary object hides it."""
    outputs = [path for path in map(Path, command.values("-o")) if path.is_file()]
    return any(Path(name).is_file() and output.samefile(name) for output in outputs for name in command.inputs)
