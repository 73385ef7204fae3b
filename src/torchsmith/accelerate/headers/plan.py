"""Decides which compiled headers a unit can use and still be the same program."""

import os
import re
from collections.abc import Sequence

import msgspec

from torchsmith.accelerate.flags import dialect, opaque_flag, without_diagnostics, without_prefix_maps
from torchsmith.accelerate.headers.macros import command_line_macros, macros_that_matter
from torchsmith.accelerate.headers.order import obstacle_to_loading_first, redefined_by_the_headers, seen_by_the_headers
from torchsmith.accelerate.headers.overloads import library_prefixes, outside_libraries, reaching_declaration
from torchsmith.accelerate.headers.prelude import (
    Declined,
    NoTorchHeaders,
    Prelude,
    WrongOrder,
    find_prelude,
    held_by,
    is_own,
    preprocess_prelude,
    torch_prefixes,
    umbrella_stubs,
)
from torchsmith.accelerate.headers.preprocessed import (
    Segment,
    conditions_in,
    identifiers_in,
    preprocess,
    read_source,
    real_folder,
)
from torchsmith.accelerate.headers.scan import HeaderScan, HeaderSetup, has_torch, scan_of
from torchsmith.system.files import digest
from torchsmith.system.home import cache_folder
from torchsmith.system.report import Reporter
from torchsmith.toolchain.command import INCLUDE_OPTIONS, Argument, args_of
from torchsmith.toolchain.compiler import INCLUDE_VARIABLES, Compiler

# Starting with these spares a second scan, which takes seconds. One too many would only cost some sharing.
_ALWAYS_READ = ("_GLIBCXX_USE_CXX11_ABI", "USE_DISTRIBUTED", "NDEBUG")
# The folders in which pip, build and uv install what a package needs for its build.
_ISOLATED_BUILD = re.compile(r"[/\\]((pip-)?build-env-\w+|builds-v\d+)[/\\]")
_THE_TIME = "torchsmith_the_time"


class Plan(msgspec.Struct, frozen=True):
    setup: HeaderSetup
    scan: HeaderScan
    torch: tuple[str, ...]
    """What the paths of torch's own headers begin with."""
    load_first: bool = True
    """Whether the headers can be loaded before the unit's first line, which spares parsing what precedes them."""
    is_reordered: bool = False
    """Whether that puts them above code which is no part of torch or the standard library."""
    fuses_arithmetic: bool = False
    """Whether GCC may fuse a multiplication with an addition. What it inlines then decides how numbers are rounded."""
    is_checked: bool = True
    """False if the preprocessor failed on the unit. Its compile may then give errors, but no object."""
    uses_the_time: bool = False
    """Whether the unit expands __TIME__ or __DATE__."""


class Unit(msgspec.Struct, frozen=True):
    """A source file with its flags. A background task keeps it, since pip deletes the file when its build ends."""

    flags: Sequence[Argument]
    source: str
    segments: list[Segment]
    """The start of its preprocessed text."""
    own_files: dict[str, bytes]
    """Those of the program's that the segments come from."""
    preamble: bytes = b""
    """If this is to be compiled in place of an umbrella. The segments are then not needed."""


def read_unit(compiler: Compiler, flags: Sequence[Argument], source: str) -> Unit:
    torch = torch_for(compiler, flags)
    if flag := opaque_flag(flags):
        raise Declined(f"{flag} changes how headers are read")
    segments = preprocess_prelude(compiler, args_of(without_diagnostics(flags)), source)
    own = {segment.path for segment in segments if is_own(segment, torch)}
    return Unit(flags, source, segments, {path: read_source(path) for path in own})


def torch_for(compiler: Compiler, flags: Sequence[Argument]) -> tuple[str, ...]:
    named = (folder for _, folder in include_dirs_of(flags, compiler))
    if torch := torch_prefixes([*named, *filter(None, folders_from_variables()), *compiler.include_dirs]):
        return torch
    raise NoTorchHeaders("it includes no torch header")


def folders_from_variables() -> list[str]:
    return [folder for name in INCLUDE_VARIABLES for folder in os.environ.get(name, "").split(os.pathsep)]


def plan_unit(compiler: Compiler, unit: Unit, reporter: Reporter, *, may_wait: bool = True) -> Plan:
    """Raises Declined, with the reason, for a unit that must be compiled without acceleration."""
    flags, torch = unit.flags, torch_for(compiler, unit.flags)
    prelude = find_prelude(unit.segments, torch)
    if not may_wait and _ISOLATED_BUILD.search(torch[0]):
        raise Declined(
            "its torch is a temporary copy, which is gone before its headers could be compiled. "
            "Install torch first, and pass --no-build-isolation to make this file compile faster."
        )
    if not compiler.speaks_msvc and _has_fatal_warnings_for_torch(flags):
        raise Declined(
            "-Werror applies to torch's own headers, since they come through -I. "
            "Name their folders with -isystem to make this file compile faster."
        )
    search = _SetupSearch(compiler, flags, include_dirs_of(flags, compiler), torch, reporter, may_wait)
    setup, scan = search.settle(prelude)
    tests_their_macros = _tests_their_macros(prelude, unit, setup, scan)
    if tests_their_macros:
        # The prelude was read with empty umbrellas, so after the first of them it may have taken a wrong branch.
        first = find_prelude(unit.segments, torch, first_umbrella_only=True)
        if first.includes != prelude.includes:
            setup, scan = search.settle(prelude := first)
    libraries = (*library_prefixes(torch, compiler.include_dirs), real_folder(str(cache_folder(""))) + os.sep)
    earlier = outside_libraries(prelude.segments, scan, libraries)
    if name := earlier and seen_by_the_headers(earlier, scan):
        raise WrongOrder(f"{name} comes before torch's headers, and may change which functions they call")
    if name := redefined_by_the_headers(prelude.segments, scan, torch):
        raise WrongOrder(f"it defines the macro {name}, which torch's headers then define in another way")
    needs_to_be_first = compiler.family in ("gcc", "msvc")
    if tests_their_macros:
        obstacle = "tests a macro that they define"
    elif compiler.family != "gcc" and any(not segment.is_system for segment in earlier):
        obstacle = "is the program's own"
    else:
        obstacle = obstacle_to_loading_first(prelude.segments, earlier, setup, scan, torch)
    if obstacle and needs_to_be_first:
        raise WrongOrder(f"the code above the include of torch's headers {obstacle}")
    whole, errors = _whole_unit(setup, scan, flags, unit.source, load_first=not obstacle)
    if name := reaching_declaration(outside_libraries(whole, scan, libraries), scan):
        raise Declined(
            f"it declares {name} where the templates of torch or the standard library could pick it. "
            "Move that into a file of its own to make this one compile faster."
        )
    contraction = [flag.option for flag in flags if flag.option.startswith("-ffp-contract=")][-1:]
    has_fma = any(b"__FP_FAST_FMA" in segment.text for segment in prelude.segments if segment.path == "<built-in>")
    fuses = compiler.family == "gcc" and setup.is_optimised and has_fma and contraction != ["-ffp-contract=off"]
    return Plan(
        setup,
        scan,
        torch,
        load_first=not obstacle,
        is_reordered=bool(earlier) and not obstacle,
        fuses_arithmetic=fuses,
        is_checked=_is_whole(errors, torch),
        uses_the_time=any(_THE_TIME.encode() in segment.text for segment in whole),
    )


def _is_whole(errors: str, torch: tuple[str, ...]) -> bool:
    """A header of torch's that the umbrella holds is read again, and may stumble over its later macros."""
    found = re.findall(r"^(?:(.+?):\d+:\d+: )?(fatal )?error:", errors, re.MULTILINE)
    is_harmless = [not is_fatal and os.path.realpath(file).startswith(torch) for file, is_fatal in found]
    return not errors or (bool(found) and all(is_harmless))


def _whole_unit(
    setup: HeaderSetup, scan: HeaderScan, flags: Sequence[Argument], source: str, *, load_first: bool
) -> tuple[list[Segment], str]:
    """Preprocesses it with the umbrella's macros in place of the umbrella, which is a hundred times as fast."""
    macros = "".join(f"#undef {name}\n#define {name}{rest}\n" for name, rest in scan.macros.items())
    stubs = umbrella_stubs("macros", digest(setup.key, scan.files_stamp), macros, held_by(setup.includes))
    first = ["/FI" if setup.compiler.speaks_msvc else "-include", str(stubs / setup.umbrella)] if load_first else []
    times = [f'-D__{name}__="{_THE_TIME}"' for name in ("TIME", "DATE", "TIMESTAMP") if not setup.compiler.speaks_msvc]
    args = [f"-I{stubs}", *first, *times, *args_of(without_diagnostics(flags))]
    return preprocess(setup.compiler, args, source, with_macros=False)


class _SetupSearch(msgspec.Struct, frozen=True):
    compiler: Compiler
    flags: Sequence[Argument]
    include_dirs: list[tuple[str, str]]
    torch: tuple[str, ...]
    reporter: Reporter
    may_wait: bool

    def settle(self, prelude: Prelude) -> tuple[HeaderSetup, HeaderScan]:
        setup, scan = self._grow(prelude, recheck=False)
        if scan.errors or not scan.is_current(setup):
            setup, scan = self._grow(prelude, recheck=True)
        if scan.errors:
            raise Declined(f"{setup.umbrella} cannot be read by itself with these flags")
        return setup, scan

    def _grow(self, prelude: Prelude, *, recheck: bool) -> tuple[HeaderSetup, HeaderScan]:
        """Starts from torch's own folders, and adds what the headers turn out to read until nothing is new."""
        is_for_this_cpu = any(flag.option.endswith("=native") for flag in self.flags)
        predefined = [segment.text for segment in prelude.segments if is_for_this_cpu and segment.path == "<built-in>"]
        surroundings = digest(folders_from_variables(), predefined)
        from_command = command_line_macros(self.flags)
        folders = {pair for pair in self.include_dirs if has_torch(pair[1])}
        macros = {name: flag for name, flag in from_command.items() if name in _ALWAYS_READ}
        while True:
            ordered = tuple(pair for pair in self.include_dirs if pair in folders)
            searched = [*(folder for _, folder in ordered), *self.compiler.include_dirs, *self.torch]
            flags = dialect(without_prefix_maps(self.flags, but_of=searched), self.compiler)
            setup = HeaderSetup(
                self.compiler, prelude.includes, flags, ordered, tuple(sorted(macros.values())), surroundings
            )
            scan = scan_of(setup, self.torch, self.reporter, recheck=recheck, may_wait=self.may_wait)
            more_folders = {pair for pair in self.include_dirs if pair not in folders and scan.includes_from(pair[1])}
            more_macros = macros_that_matter(prelude, from_command, macros.keys(), scan, self.torch)
            # The source may redefine or undefine a macro of the command line.
            more_macros |= {name: f"-U{name}" for name in macros.keys() - more_macros.keys()}
            if not more_folders and more_macros == macros:
                return setup, scan
            folders, macros = folders | more_folders, more_macros


def _has_fatal_warnings_for_torch(flags: Sequence[Argument]) -> bool:
    """Compiled headers are system headers, whose warnings nobody sees."""
    system = {real_folder(flag.value) for flag in flags if flag.option == "-isystem"}
    is_fatal = [flag.option for flag in flags if flag.option in ("-Werror", "-Wno-error")][-1:] == ["-Werror"]
    folders = (flag.value for flag in flags if flag.option == "-I" and real_folder(flag.value) not in system)
    return is_fatal and any(map(has_torch, folders))


def include_dirs_of(flags: Sequence[Argument], compiler: Compiler) -> list[tuple[str, str]]:
    """In the order of the search. -I becomes -isystem, so that both spellings share the compiled headers."""
    given = {option: [real_folder(flag.value) for flag in flags if flag.option == option] for option in INCLUDE_OPTIONS}
    given["-I"] = [folder for folder in given["-I"] if folder not in given["-isystem"]]
    pairs = (
        ("-isystem" if option == "-I" else option, folder) for option in INCLUDE_OPTIONS for folder in given[option]
    )
    return [pair for pair in dict.fromkeys(pairs) if pair[1] not in compiler.include_dirs]


def _tests_their_macros(prelude: Prelude, unit: Unit, setup: HeaderSetup, scan: HeaderScan) -> bool:
    """Whether an #if of the user's, above the umbrella, asks about a macro that comes with the compiled headers."""
    paths = unit.own_files.keys() - set(scan.files)
    own = [segment for segment in prelude.segments if segment.path in paths]
    last_lines = {segment.path: segment.last_line for segment in own}
    texts = (b"\n".join(unit.own_files[path].splitlines()[:last]) for path, last in last_lines.items())
    tested = identifiers_in(b"\n".join(map(conditions_in, texts)))
    set_in_source = {name for segment in own for name, _ in segment.macro_changes()} if tested else set()
    built_in = {flag[2:].partition("=")[0] for flag in setup.macros}
    return bool(tested & (scan.macros.keys() | (set_in_source & built_in)))
