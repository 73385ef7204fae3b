"""Carries out one compiler command, on the fast path where that gives the same program."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from torchsmith.accelerate import blame, dependencies
from torchsmith.accelerate.ahead import Ahead, can_use_work_ahead
from torchsmith.accelerate.command import CommandLine, fitted, parse_command_line, words_of
from torchsmith.accelerate.compiled import compiled_headers, discard
from torchsmith.accelerate.flags import gcc_only_flag, stand_in_flags
from torchsmith.accelerate.forms import ClHeader, CompiledHeaders, GccHeader, Learned, Module
from torchsmith.accelerate.head_start import HeadStart
from torchsmith.accelerate.msvc import parse_cl_command_line, with_own_debug_information
from torchsmith.accelerate.plan import Plan, plan_unit
from torchsmith.accelerate.prelude import Declined, NoTorchHeaders
from torchsmith.system.files import absolute, digest, file_contains, write_if_changed
from torchsmith.system.home import cache_folder
from torchsmith.system.pace import Stopwatch
from torchsmith.system.process import Command, Outcome, call, capture, join_words
from torchsmith.system.report import Reporter
from torchsmith.toolchain.choice import Toolchain
from torchsmith.toolchain.compiler import Compiler

_NOT_FOR_LLD = re.compile(r"-(fuse-ld=.*|flto.*|T|B|r)")
# These name files after the object, which a command that also links would have in a temporary folder.
_LEAVES_FILES = re.compile(r"-(MM?D|-coverage|ftest-coverage|fprofile-.*|gsplit-dwarf|save-temps.*|fstack-usage)")


def parse_for(compiler: Compiler, words: Sequence[str]) -> CommandLine:
    return parse_cl_command_line(words) if compiler.speaks_msvc else parse_command_line(words)


class Driver(msgspec.Struct, frozen=True):
    toolchain: Toolchain
    reporter: Reporter
    colour: bool = False
    is_existing_project: bool = True
    """Its code was written for GCC and may not suit Clang, and many of its units have nothing to do with torch."""

    def execute(self, words: Sequence[str]) -> int:
        command = parse_for(self.toolchain.compiler, words)
        if not self.toolchain.accelerate or command.stops_early:
            return self._plain(words)
        if not command.links:
            return self._compile(command) if len(command.inputs) == len(command.sources) == 1 else self._plain(words)
        if not command.sources:
            return self._link(words, command)
        leaves_files = any(_LEAVES_FILES.fullmatch(argument.option) for argument in command.arguments)
        # A Mac's linker leaves debug information in the objects, so Clang must gather it before they go.
        leaves_files |= self.toolchain.compiler.target.system == "macos" and any(word[:2] == "-g" for word in words)
        if leaves_files or command.has("-x") or self.toolchain.compiler.speaks_msvc:
            return self._plain(words)
        return self._compile_and_link(command)

    def _colour_flags(self, compiler: Compiler) -> list[str]:
        colours = {"msvc": [], "clang-cl": ["-fcolor-diagnostics", "-fansi-escape-codes"]}
        return colours.get(compiler.family, ["-fdiagnostics-color=always"]) if self.colour else []

    @contextmanager
    def _argv(self, compiler: Compiler, words: Sequence[str]) -> Iterator[tuple[str, ...]]:
        words = [*self._colour_flags(compiler), *words]
        program = (*self.toolchain.launcher, *compiler.argv)
        self.reporter.detail(join_words([*program, *words]))
        with fitted(compiler, words) as arguments:
            yield (*program, *arguments)

    def _plain(self, words: Sequence[str]) -> int:
        with self._argv(self.toolchain.compiler, words) as argv:
            return call(Command(argv))

    def _captured(self, compiler: Compiler, words: Sequence[str], environment: dict[str, str]) -> Outcome:
        with self._argv(compiler, words) as argv:
            return capture(argv, environment)

    def _compile(self, command: CommandLine) -> int:
        source, watch = command.sources[0], Stopwatch()
        try:
            headers, outcome = self._compile_fast(command, watch)
            self._judge(outcome, headers, source)
        except Declined as reason:
            is_routine = isinstance(reason, NoTorchHeaders) and self.is_existing_project
            tell = self.reporter.detail if is_routine else self.reporter.note
            tell(f"{Path(source).name} takes the plain path: {reason}")
            return self._plain(command.words)
        if outcome.status == 0:
            dependencies.mend_depfile(command, headers.base if isinstance(headers, Learned) else headers)
        self.reporter.relay(outcome.stdout + outcome.stderr + dependencies.include_notes(command, headers))
        self.reporter.compiled(str(command.output), headers.label, watch.laps)
        return outcome.status

    def _compile_fast(self, command: CommandLine, watch: Stopwatch) -> tuple[CompiledHeaders, Outcome]:
        stand_in = self.toolchain.stand_in
        if stand_in is None or not can_use_work_ahead(command, stand_in):
            return self._compile_usually(self._plan(command, watch), command, watch)
        early = HeadStart(command, stand_in)
        # A guess would leave its traces in ccache, and would be a second command in the log.
        may_guess = not self.toolchain.launcher and not self.reporter.verbose
        start = [*stand_in.argv, *self._colour_flags(stand_in), *stand_in_flags(command.flags)]
        with early.running(start if may_guess else None):
            plan = self._plan(command, watch)
            result = self._compile_ahead(plan, command, early, watch)
        return result or self._compile_usually(plan, command, watch)

    def _plan(self, command: CommandLine, watch: Stopwatch) -> Plan:
        source = command.sources[0]
        compiler, stand_in = self.toolchain.compiler, self.toolchain.stand_in
        flag = gcc_only_flag(command.flags)
        if stand_in and not flag:
            compiler = stand_in
        elif compiler.family == "gcc" and any(Path(f"{name}.gch").exists() for name in command.values("-include")):
            raise NoTorchHeaders("it has a precompiled header of its own")
        plan = plan_unit(compiler, command.flags, source, self.reporter)
        if stand_in and flag:
            self.reporter.note(
                f"{Path(source).name} gets GCC's precompiled header, which is slower than the module:"
                f" the bundled Clang cannot stand in for GCC with {flag}"
            )
        watch.lap("checking")
        return plan

    def _compile_usually(self, plan: Plan, command: CommandLine, watch: Stopwatch) -> tuple[CompiledHeaders, Outcome]:
        headers = compiled_headers(plan, self.toolchain, self.reporter)
        watch.lap("headers")
        outcome = self._compile_with(headers, command)
        watch.lap("compiler")
        return headers, outcome

    def _compile_ahead(
        self, plan: Plan, command: CommandLine, early: HeadStart, watch: Stopwatch
    ) -> tuple[Module, Outcome] | None:
        """With what follow-up work has made ready. None if there is nothing, or it did not serve."""
        ahead = Ahead.of(plan, command, self.toolchain, is_project=self.is_existing_project)
        for module in ahead.modules:
            outcome = early.outcome_with(module.use_flags) or self._compile_with(
                module, command.writing_to(early.draft)
            )
            watch.lap("compiler")
            problem = ahead.complete(module, outcome, early.draft)
            watch.lap("adding code")
            if not problem:
                early.remember(module.use_flags, ahead.best.use_flags)
                return module, outcome
            self.reporter.detail(f"{Path(command.sources[0]).name} is compiled again: {problem}")
        ahead.wish()
        return None

    def _compile_with(self, headers: CompiledHeaders, command: CommandLine) -> Outcome:
        compiler = headers.plan.setup.compiler
        added = stand_in_flags(command.flags) if compiler == self.toolchain.stand_in else []
        environment = {}
        if any("ccache" in Path(word).name for word in self.toolchain.launcher):
            # ccache skips such compiles unless told that it may trust the command line. It may: the path of the
            # compiled headers holds a digest of all that went into them.
            allowed = "modules" if isinstance(headers, Module) else "pch_defines,time_macros"
            sloppiness = f"{os.environ.get('CCACHE_SLOPPINESS', '')},{allowed}"
            environment = {"CCACHE_SLOPPINESS": sloppiness, "CCACHE_PCH_EXTSUM": "1"}
            # With -MMD, that mode would miss a change to a system header.
            environment |= {"CCACHE_DEPEND": "1"} if command.has("-MD", "-showIncludes") else {}
            added += ["-fpch-preprocess"] if isinstance(headers, GccHeader) else []
        own = with_own_debug_information(command.words) if isinstance(headers, ClHeader) else command.words
        return self._captured(compiler, [*added, *headers.use_flags, *own], environment)

    def _judge(self, outcome: Outcome, headers: CompiledHeaders, source: str) -> None:
        """Declines after a failure that may be the fast path's fault. The plain path then has the last word."""
        must_prove = self.is_existing_project and headers.plan.setup.compiler == self.toolchain.stand_in
        proof = cache_folder("clang-accepts") / digest(absolute(source))
        if outcome.status == 0:
            if must_prove:
                write_if_changed(proof, "")
            return
        if blame.shows_damage(outcome):
            discard(headers)
            raise Declined("the compiler could not use the compiled headers, which will be made again")
        if clash := blame.clash_in(outcome):
            raise Declined(f"it clashes with the compiled headers ({clash})")
        if (absent := blame.absent_header(outcome)) and any(
            Path(folder, absent).is_file() for folder in self.toolchain.compiler.include_dirs
        ):
            raise Declined(f"it includes {absent}, which only GCC has")
        # Once Clang has accepted a file, a later error comes from the edit, and waiting for GCC would only delay it.
        if must_prove and not proof.exists():
            raise Declined("Clang rejects it, so GCC decides")

    def _compile_and_link(self, command: CommandLine) -> int:
        import tempfile

        with tempfile.TemporaryDirectory(prefix="torchsmith-") as folder:
            words: list[str] = []
            for index, argument in enumerate(command.arguments):
                if not argument.is_cxx_source:
                    words += argument.words
                    continue
                words.append(str(Path(folder, f"{index}-{Path(argument.value).stem}.o")))
                unit = [*words_of(command.flags), "-c", argument.value, "-o", words[-1]]
                if status := self._compile(parse_command_line(unit)):
                    return status
            return self._link(words, command)

    def _link(self, words: Sequence[str], command: CommandLine) -> int:
        """lld reads libtorch's symbols several times faster. Whatever it refuses goes to the usual linker."""
        stand_in = self.toolchain.stand_in
        # Meson asks for the linker's name in this way, and must hear of the one that has the last word.
        is_query = any(re.search(r"-Wl,(-v|--version|--help)\b", word) for word in words)
        if stand_in and not is_query and _suits_lld(command):
            lld = [f"-B{Path(stand_in.argv[0]).parent}", "-fuse-ld=lld"]
            if (outcome := self._captured(self.toolchain.compiler, [*lld, *words], {})).status == 0:
                self.reporter.relay(outcome.stdout + outcome.stderr)
                return 0
        return self._plain(words)


def _suits_lld(command: CommandLine) -> bool:
    """lld cannot read what GCC's -flto leaves in an object, and would link it as if it were empty."""
    if any(_NOT_FOR_LLD.fullmatch(argument.option) for argument in command.arguments):
        return False
    archives = (Path(folder, f"lib{name}.a") for folder in command.values("-L") for name in command.values("-l"))
    objects = [*(Path(name) for name in command.inputs if name.endswith((".o", ".a"))), *archives]
    return not any(file_contains(path, b"__gnu_lto_slim") for path in objects)
