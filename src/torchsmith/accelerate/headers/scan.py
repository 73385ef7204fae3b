"""What an umbrella header reads: its files, the names that a macro would change, and the macros that it leaves."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from torchsmith.accelerate.headers.preamble_scan import PreambleScan, scan_preamble
from torchsmith.accelerate.headers.prelude import TORCH_FOLDERS, NotReady, main_header
from torchsmith.accelerate.headers.preprocessed import (
    conditions_in,
    identifiers_in,
    includes_in,
    preprocess,
    read_source,
)
from torchsmith.accelerate.headers.scope import GlobalScope, global_scope_of
from torchsmith.system.files import digest, write_if_changed
from torchsmith.system.home import cache_folder, load_record, locked, save_record, stamp
from torchsmith.system.report import Reporter
from torchsmith.toolchain.compiler import INCLUDE_VARIABLES, Compiler


class HeaderSetup(msgspec.Struct, frozen=True):
    """All that decides what the compiled headers hold. Units with an equal setup share them."""

    compiler: Compiler
    includes: tuple[str, ...]
    dialect: tuple[str, ...]
    include_dirs: tuple[tuple[str, str], ...]
    """Each with its option."""
    macros: tuple[str, ...]
    """As -D and -U flags."""
    surroundings: str
    """A digest of what else the compiler takes in: include variables, and this CPU for -march=native."""
    preamble: bytes = b""
    """The text that has the includes, if they are one file's own."""

    @property
    def umbrella(self) -> str:
        return "the preamble" if self.preamble else main_header(self.includes)

    @property
    def text(self) -> str:
        return os.fsdecode(self.preamble) or "".join(f"#include <{name}>\n" for name in self.includes)

    @property
    def flags(self) -> list[str]:
        spelling = {"-isystem": "/external:I"} if self.compiler.speaks_msvc else {}
        includes = (arg for option, folder in self.include_dirs for arg in (spelling.get(option, option), folder))
        return [*self.dialect, *self.macros, *includes]

    @property
    def is_optimised(self) -> bool:
        return any(flag.startswith("-O") for flag in self.dialect)

    @property
    def key(self) -> str:
        # c++ and g++ are one program. Clang's may need to know the name that it was called by.
        program, *options = self.compiler.argv
        program = os.path.realpath(program) if self.compiler.family == "gcc" else program
        identity = (program, options, stamp([program]), self.compiler.include_dirs)
        return digest(identity, self.preamble or self.includes, self.flags, self.surroundings)

    @property
    def searched_folders(self) -> list[str]:
        from_variables = (one for name in INCLUDE_VARIABLES for one in os.environ.get(name, "").split(os.pathsep))
        named = (folder for _, folder in self.include_dirs)
        return [*named, *map(os.path.realpath, filter(None, from_variables)), *self.compiler.include_dirs]


class HeaderScan(msgspec.Struct, frozen=True):
    # Long lists are kept as one string with a line for each item, because every compile loads this record.
    file_lines: str
    files_stamp: str
    torch_identifiers: str
    other_identifiers: str
    """The names that the headers outside torch read: the standard library's, mostly."""
    include_names: str
    macros: dict[str, str]
    torch_macros: str
    scope: GlobalScope
    errors: str
    preamble: PreambleScan | None = None

    @property
    def files(self) -> list[str]:
        return self.file_lines.splitlines()

    def is_current(self, setup: HeaderSetup) -> bool:
        return _state_of(self.files, self.include_names.splitlines(), setup) == self.files_stamp

    def file_ending_in(self, ending: str) -> str:
        before, found, _ = f"{self.file_lines}\n".partition(f"{ending}\n")
        return before.rpartition("\n")[2] + ending if found else ""

    def reads(self, names: Iterable[str]) -> set[str]:
        wanted = set(names)
        return self.torch_reads(wanted) | self.reads_outside_torch(wanted)

    def torch_reads(self, names: Iterable[str]) -> set[str]:
        return _among(set(names), self.torch_identifiers)

    def reads_outside_torch(self, names: Iterable[str]) -> set[str]:
        return _among(set(names), self.other_identifiers)

    def includes_from(self, folder: str) -> bool:
        """Whether `folder`, on the include path, has a file that these headers ask for."""
        return any(_found_in(folder, self.include_names.splitlines()))


def _found_in(folder: str, names: Iterable[str]) -> Iterator[str]:
    try:
        entries = set(os.listdir(folder))  # noqa: PTH208
    except OSError:
        return
    yield from (name for name in names if name.partition("/")[0] in entries and os.path.isfile(f"{folder}/{name}"))


def _state_of(files: list[str], include_names: list[str], setup: HeaderSetup) -> str:
    """Changes with the files, and when a new one would be found in place of one of them, or by __has_include."""
    outside_torch = [name for name in include_names if name.partition("/")[0] not in TORCH_FOLDERS]
    folders = setup.searched_folders
    found = [list(_found_in(one, outside_torch if has_torch(one) else include_names)) for one in folders]
    return digest(stamp(files), found)


def has_torch(folder: str) -> bool:
    return os.path.isfile(f"{folder}/ATen/ATen.h") or os.path.isfile(f"{folder}/torch/all.h")


def _among(names: set[str], lines: str) -> set[str]:
    return names.intersection(lines.splitlines()) if len(names) > 20 else {n for n in names if f"\n{n}\n" in lines}


def scan_of(
    setup: HeaderSetup, torch: tuple[str, ...], reporter: Reporter, *, recheck: bool, may_wait: bool
) -> HeaderScan:
    """With `recheck`, a scan whose files have changed, or that had errors, is made again."""
    path = cache_folder("header-scans") / f"{setup.key}.json"

    def stored() -> HeaderScan | None:
        scan = load_record(path, HeaderScan)
        return scan if scan and (not recheck or (scan.is_current(setup) and not scan.errors)) else None

    if scan := stored():
        return scan
    if not may_wait:
        raise NotReady(f"{setup.umbrella} is not compiled yet")
    with locked(path, f"another compile that reads {setup.umbrella}", reporter):
        if scan := stored():
            return scan
        with reporter.step(f"Reading {setup.umbrella}"):
            scan = _make_scan(setup, torch)
        save_record(path, scan)
        return scan


def _make_scan(setup: HeaderSetup, torch: tuple[str, ...]) -> HeaderScan:
    source_file = cache_folder("header-scans") / f"{setup.key}.cpp"
    write_if_changed(source_file, os.fsencode(setup.text))
    segments, errors = preprocess(setup.compiler, setup.flags, str(source_file))
    segments = [segment for segment in segments if segment.is_file and not segment.path.endswith(source_file.name)]
    files = [path for path in dict.fromkeys(segment.path for segment in segments) if Path(path).is_file()]
    before = stamp(files)
    torch_texts: list[bytes] = []
    other_texts: list[bytes] = []
    macros: dict[str, str] = {}
    torch_macros = set()
    for segment in segments:
        is_torch = segment.path.startswith(torch)
        (torch_texts if is_torch else other_texts).append(segment.text)
        for name, definition in segment.macro_changes():
            if definition is None:
                macros.pop(name, None)
            else:
                macros[name] = definition
            if is_torch:
                torch_macros.add(name)
    include_names = set(setup.includes)
    for path in files:
        source = read_source(path)
        (torch_texts if path.startswith(torch) else other_texts).append(conditions_in(source))
        include_names |= includes_in(source, Path(path).parent)
    return HeaderScan(
        file_lines="\n".join(files),
        # A file that was edited meanwhile leaves a stamp that never fits.
        files_stamp=_state_of(files, sorted(include_names), setup) + ("" if stamp(files) == before else "-edited"),
        torch_identifiers=_lines(identifiers_in(b"\n".join(torch_texts))),
        other_identifiers=_lines(identifiers_in(b"\n".join(other_texts))),
        include_names="\n".join(sorted(include_names)),
        macros=macros,
        torch_macros=_lines(torch_macros & macros.keys()),
        scope=global_scope_of(segments),
        # Without macros in the output, a unit's own could not be seen either. cl prints them for an undocumented flag.
        errors=errors or ("" if macros else "the preprocessor shows no macros"),
        preamble=scan_preamble(segments) if setup.preamble else None,
    )


def _lines(names: set[str]) -> str:
    return "\n".join(["", *sorted(names), ""])
