"""Decides which compiled headers a unit can use and still be the same program."""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from torchsmith.accelerate.command import INCLUDE_OPTIONS, Argument, words_of
from torchsmith.accelerate.flags import dialect, opaque_flag, without_diagnostics
from torchsmith.accelerate.macros import command_line_macros, macros_that_matter
from torchsmith.accelerate.prelude import Declined, NoTorchHeaders, Prelude, find_prelude, is_own, scan, torch_prefixes
from torchsmith.accelerate.preprocessed import conditions_in, read_source, real_folder, words_in
from torchsmith.accelerate.survey import HeaderSetup, Survey, survey_of
from torchsmith.system.files import digest
from torchsmith.system.report import Reporter
from torchsmith.toolchain.compiler import INCLUDE_VARIABLES, Compiler

# Starting with these spares a second survey, which takes seconds. One too many would only cost some sharing.
_ALWAYS_READ = ("_GLIBCXX_USE_CXX11_ABI", "USE_DISTRIBUTED", "NDEBUG")


class Plan(msgspec.Struct, frozen=True):
    setup: HeaderSetup
    survey: Survey
    load_first: bool
    """Whether the headers can be loaded before the unit's first line, which spares parsing what precedes them."""


def plan_unit(compiler: Compiler, flags: Sequence[Argument], source: str, reporter: Reporter) -> Plan:
    """Raises Declined, with the reason, for a unit that must take the plain path."""
    include_dirs = _include_dirs(flags, compiler)
    from_variables = [folder for name in INCLUDE_VARIABLES for folder in os.environ.get(name, "").split(os.pathsep)]
    torch = torch_prefixes(
        [*(folder for _, folder in include_dirs), *filter(None, from_variables), *compiler.include_dirs]
    )
    if not torch:
        raise NoTorchHeaders("it includes no torch header")
    if flag := opaque_flag(flags):
        raise Declined(f"{flag} changes how headers are read")
    segments = scan(compiler, words_of(without_diagnostics(flags)), source)
    prelude = find_prelude(segments, torch)
    unit = _Unit(compiler, flags, include_dirs, from_variables, torch, reporter)
    setup, survey = unit.settle(prelude)
    tests_their_macros = _tests_their_macros(prelude, setup, survey, torch)
    if tests_their_macros:
        # The scan had empty umbrellas, so after the first of them it may have taken a wrong branch.
        first = find_prelude(segments, torch, first_umbrella_only=True)
        if first.umbrella != prelude.umbrella:
            setup, survey = unit.settle(prelude := first)
    load_first = not tests_their_macros and _commutes_with_headers(prelude, survey, torch)
    if compiler.family in ("gcc", "msvc") and not load_first:
        raise Declined(
            "a precompiled header must come first, and other code comes before torch's headers; move it down"
        )
    return Plan(setup, survey, load_first)


class _Unit(msgspec.Struct, frozen=True):
    compiler: Compiler
    flags: Sequence[Argument]
    include_dirs: list[tuple[str, str]]
    from_variables: list[str]
    torch: tuple[str, ...]
    reporter: Reporter

    def settle(self, prelude: Prelude) -> tuple[HeaderSetup, Survey]:
        setup, survey = self._grow(prelude, recheck=False)
        if survey.errors or not survey.is_current:
            setup, survey = self._grow(prelude, recheck=True)
        if survey.errors:
            raise Declined(f"{setup.umbrella} cannot be read by itself with these flags")
        return setup, survey

    def _grow(self, prelude: Prelude, *, recheck: bool) -> tuple[HeaderSetup, Survey]:
        """Starts from torch's own folders, and adds what the headers turn out to read until nothing is new."""
        flags = dialect(self.flags, self.compiler)
        is_for_this_cpu = any(flag.endswith("=native") for flag in flags)
        predefined = [segment.text for segment in prelude.segments if is_for_this_cpu and segment.path == "<built-in>"]
        surroundings = digest(self.from_variables, predefined)
        from_command = command_line_macros(self.flags)
        folders = {pair for pair in self.include_dirs if _has_torch(pair[1])}
        macros = {name: flag for name, flag in from_command.items() if name in _ALWAYS_READ}
        while True:
            ordered = tuple(pair for pair in self.include_dirs if pair in folders)
            setup = HeaderSetup(
                self.compiler, prelude.umbrella, flags, ordered, tuple(sorted(macros.values())), surroundings
            )
            survey = survey_of(setup, self.torch, self.reporter, recheck=recheck)
            more_folders = {pair for pair in self.include_dirs if pair not in folders and survey.includes_from(pair[1])}
            more_macros = macros_that_matter(prelude, from_command, macros.keys(), survey, self.torch)
            # The source may redefine or undefine a macro of the command line.
            more_macros |= {name: f"-U{name}" for name in macros.keys() - more_macros.keys()}
            if not more_folders and more_macros == macros:
                return setup, survey
            folders, macros = folders | more_folders, more_macros


def _has_torch(folder: str) -> bool:
    return any(Path(folder, header).is_file() for header in ("ATen/ATen.h", "torch/all.h"))


def _include_dirs(flags: Sequence[Argument], compiler: Compiler) -> list[tuple[str, str]]:
    """In the order of the search. -I becomes -isystem, so that both spellings share the compiled headers."""
    given = {option: [real_folder(flag.value) for flag in flags if flag.option == option] for option in INCLUDE_OPTIONS}
    given["-I"] = [folder for folder in given["-I"] if folder not in given["-isystem"]]
    pairs = (
        ("-isystem" if option == "-I" else option, folder) for option in INCLUDE_OPTIONS for folder in given[option]
    )
    return [pair for pair in dict.fromkeys(pairs) if pair[1] not in compiler.include_dirs]


def _tests_their_macros(prelude: Prelude, setup: HeaderSetup, survey: Survey, torch: tuple[str, ...]) -> bool:
    """Whether an #if of the user's, above the umbrella, asks about a macro that comes with the compiled headers."""
    own = [segment for segment in prelude.segments if is_own(segment, torch)]
    last_lines = {segment.path: segment.last_line for segment in own}
    texts = (b"\n".join(read_source(path).splitlines()[:last]) for path, last in last_lines.items())
    tested = words_in(b"\n".join(map(conditions_in, texts)))
    set_in_source = {name for segment in own for name, _ in segment.macro_changes()} if tested else set()
    built_in = {flag[2:].partition("=")[0] for flag in setup.macros}
    return bool(tested & (survey.macros.keys() | (set_in_source & built_in)))


def _commutes_with_headers(prelude: Prelude, survey: Survey, torch: tuple[str, ...]) -> bool:
    """Whether only libraries' headers come first, and none of them uses or tests a name that torch makes a macro."""
    if any(is_own(segment, torch) and segment.has_code for segment in prelude.segments):
        return False
    held = set(survey.files)
    foreign = [s for s in prelude.segments if s.is_file and s.path not in held and not s.path.startswith(torch)]
    conditions = (conditions_in(read_source(path)) for path in {s.path for s in foreign if s.is_system})
    return words_in(b"\n".join([*(s.text for s in foreign), *conditions])).isdisjoint(survey.torch_macros.split())
