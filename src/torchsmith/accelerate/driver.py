"""Carries out one compiler command, on the fast path where that gives the same program."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from torchsmith.accelerate import depfile
from torchsmith.accelerate.command import CommandLine, parse_command_line, words_of
from torchsmith.accelerate.compiled import MODULE_NAME, CompiledHeaders, compiled_headers
from torchsmith.accelerate.flags import gcc_only_flag, stand_in_flags
from torchsmith.accelerate.plan import plan_unit
from torchsmith.accelerate.prelude import Declined, NoTorchHeaders
from torchsmith.accelerate.preprocessed import real_folder
from torchsmith.system.files import absolute, digest, write_if_changed
from torchsmith.system.home import cache_folder
from torchsmith.system.process import Command, Outcome, call, capture, join_words
from torchsmith.system.report import Reporter
from torchsmith.toolchain.choice import Toolchain
from torchsmith.toolchain.compiler import Compiler

_DAMAGED_HEADERS = re.compile(r"error: .*(headers\.pcm|\.gch|AST file|module file|precompiled|PCH)")
_CAUSED_BY_MODULE = re.compile(
    rf"error: .*({MODULE_NAME}|must be imported|different definitions)|submit a .*bug report"
)
_NOT_FOR_LLD = re.compile(r"-(fuse-ld=.*|flto.*|T|B|r)")
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")


class Driver(msgspec.Struct, frozen=True):
    toolchain: Toolchain
    reporter: Reporter
    colour: bool = False
    is_existing_project: bool = True
    """Its code was written for GCC and may not suit Clang, and many of its units have nothing to do with torch."""

    def execute(self, words: Sequence[str]) -> int:
        command = parse_command_line(words)
        if not self.toolchain.accelerate or command.stops_early:
            return self._plain(words)
        if not command.links:
            return self._compile(command) if len(command.inputs) == len(command.sources) == 1 else self._plain(words)
        if not command.sources:
            return self._link(words, command)
        return self._plain(words) if command.has("-x", "-MD", "-MMD") else self._compile_and_link(command)

    def _command(self, compiler: Compiler, words: Sequence[str]) -> tuple[str, ...]:
        colour = ["-fdiagnostics-color=always"] if self.colour else []
        argv = (*self.toolchain.launcher, *compiler.argv, *colour, *words)
        self.reporter.detail(join_words(argv))
        return argv

    def _plain(self, words: Sequence[str]) -> int:
        return call(Command(self._command(self.toolchain.compiler, words)))

    def _compile(self, command: CommandLine) -> int:
        source = command.sources[0]
        try:
            headers = self._headers_for(command, source)
            outcome = self._compile_with(headers, command)
            self._judge(outcome, headers, source)
        except Declined as reason:
            is_routine = isinstance(reason, NoTorchHeaders) and self.is_existing_project
            tell = self.reporter.detail if is_routine else self.reporter.note
            tell(f"{Path(source).name} takes the plain path: {reason}")
            return self._plain(command.words)
        self.reporter.relay(outcome.stdout + outcome.stderr)
        if outcome.status == 0:
            _mend_depfile(command, headers)
        return outcome.status

    def _headers_for(self, command: CommandLine, source: str) -> CompiledHeaders:
        compiler, stand_in = self.toolchain.compiler, self.toolchain.stand_in
        flag = gcc_only_flag(command.flags)
        if stand_in and not flag:
            return compiled_headers(plan_unit(stand_in, command.flags, source, self.reporter), self.reporter)
        if compiler.family == "gcc" and any(Path(f"{name}.gch").exists() for name in command.values("-include")):
            raise NoTorchHeaders("it has a precompiled header of its own")
        plan = plan_unit(compiler, command.flags, source, self.reporter)
        if stand_in:
            self.reporter.note(
                f"{Path(source).name} gets GCC's precompiled header, which is slower than the module:"
                f" the bundled Clang cannot stand in for GCC with {flag}"
            )
        return compiled_headers(plan, self.reporter)

    def _compile_with(self, headers: CompiledHeaders, command: CommandLine) -> Outcome:
        compiler = headers.plan.setup.compiler
        added = stand_in_flags(command.flags) if compiler == self.toolchain.stand_in else []
        environment = {}
        if any("ccache" in Path(word).name for word in self.toolchain.launcher):
            # ccache skips such compiles unless told that it may trust the command line. It may: the path of the
            # compiled headers holds a digest of all that went into them.
            sloppiness = [
                os.environ.get("CCACHE_SLOPPINESS", ""),
                "modules" if headers.is_module else "pch_defines,time_macros",
            ]
            environment = {"CCACHE_SLOPPINESS": ",".join(sloppiness), "CCACHE_DEPEND": "1", "CCACHE_PCH_EXTSUM": "1"}
            added += [] if headers.is_module else ["-fpch-preprocess"]
        return capture(self._command(compiler, [*added, *headers.use_flags, *command.words]), environment)

    def _judge(self, outcome: Outcome, headers: CompiledHeaders, source: str) -> None:
        """Declines after a failure that may be the fast path's fault. The plain path then has the last word."""
        must_prove = self.is_existing_project and headers.plan.setup.compiler == self.toolchain.stand_in
        proof = cache_folder("clang-accepts") / digest(absolute(source))
        if outcome.status == 0:
            if must_prove:
                write_if_changed(proof, "")
            return
        messages = _COLOUR.sub("", outcome.messages)
        if _DAMAGED_HEADERS.search(messages) or outcome.status < 0 or "submit a" in messages:
            headers.discard()
            raise Declined("the compiler could not use the compiled headers, which will be made again")
        if clash := _CAUSED_BY_MODULE.search(messages):
            raise Declined(f"its own declarations clash with the compiled headers ({clash[0]})")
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
        if stand_in and not any(_NOT_FOR_LLD.fullmatch(argument.option) for argument in command.arguments):
            lld = [f"-B{Path(stand_in.argv[0]).parent}", "-fuse-ld=lld"]
            is_query = any(re.search(r"-Wl,(-v|--version|--help)\b", word) for word in words)
            outcome = None if is_query else capture(self._command(self.toolchain.compiler, [*lld, *words]))
            if outcome and outcome.status == 0:
                self.reporter.relay(outcome.stdout + outcome.stderr)
                return 0
        return self._plain(words)


def _mend_depfile(command: CommandLine, headers: CompiledHeaders) -> None:
    path = command.depfile
    if path is None or not path.is_file():
        return
    files = headers.plan.survey.files
    if command.has("-MMD"):
        not_system = tuple(real_folder(folder) + os.sep for folder in command.values("-I", "-iquote"))
        files = [file for file in files if file.startswith(not_system)]
    path.write_bytes(depfile.rewritten(path.read_bytes(), headers.folder, files, phony_targets=command.has("-MP")))
