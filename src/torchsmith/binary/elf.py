"""Reads ELF programs, libraries and objects, as the loader does: from their segments."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from torchsmith.binary.elf_tables import (
    PT_DYNAMIC,
    PT_INTERP,
    PT_LOAD,
    SHF_EXECINSTR,
    SHF_WRITE,
    SHT_DYNSYM,
    SHT_SYMTAB,
    Section,
    Tables,
)
from torchsmith.binary.model import Binary, Symbols, Wanted
from torchsmith.binary.raw import Data, part, text_at
from torchsmith.system.target import target_of

MAGIC = b"\x7fELF"

_MACHINES = {62: "x86_64", 183: "aarch64", 3: "x86", 40: "armv7", 21: "ppc64", 22: "s390x", 243: "riscv"}
_ET_REL, _ET_EXEC = 1, 2
_PT_TLS, PT_GNU_STACK = 7, 0x6474E551
DT_NEEDED, DT_STRTAB, DT_SONAME, DT_RPATH, DT_RUNPATH, _DT_FLAGS = 1, 5, 14, 15, 29, 30
_DT_FLAGS_1, _DT_VERDEF, _DT_VERNEED = 0x6FFFFFFB, 0x6FFFFFFC, 0x6FFFFFFE
_DF_STATIC_TLS, _DF_1_NODEFLIB, _DF_1_PIE = 0x10, 0x800, 0x8000000
_SHT_VERSYM = 0x6FFFFFFF
PF_X = _VER_FLG_BASE = _STB_GLOBAL = 1
_VER_FLG_WEAK = 2
_VERSION_INDEX = 0x7FFF
_SHT_RELA, _STT_FUNC, _STT_SECTION, _STT_FILE, _STV_HIDDEN = 4, 2, 3, 4, 2


class Definition(NamedTuple):
    name: str
    address: int
    size: int
    is_function: bool
    is_strong: bool
    """Global, and not weak."""
    is_weak: bool
    is_visible: bool
    is_writable: bool


class Elf(Tables):
    def __init__(self, data: Data) -> None:
        super().__init__(data)
        if any(segment.size and segment.offset + segment.size > len(data) for segment in self.segments):
            raise ValueError("a segment ends after the end of the file")
        self.tags = list(self._tags())
        self.values = dict(self.tags)
        self.strings_at = self.offset_of(self.values[DT_STRTAB]) if DT_STRTAB in self.values else 0

    def describe(self, path: Path) -> Binary:
        of_type = {segment.type: segment for segment in self.segments}
        # A file of debug information keeps the segment, but not its bytes.
        has_interpreter = PT_INTERP in of_type and of_type[PT_INTERP].size > 0
        flags_1 = self.values.get(_DT_FLAGS_1, 0)
        is_program = (
            self.header.type == _ET_EXEC or flags_1 & _DF_1_PIE or (has_interpreter and DT_SONAME not in self.values)
        )
        folders = ":".join(self._texts(DT_RUNPATH if DT_RUNPATH in self.values else DT_RPATH))
        needed: dict[str, tuple[str, ...]] = {}
        for _, library, version, is_weak in self._needed_versions():
            needed[library] = (*needed.get(library, ()), *([] if is_weak else [version]))
        has_static_tls = _PT_TLS in of_type and self.values.get(_DT_FLAGS, 0) & _DF_STATIC_TLS
        arch = _MACHINES.get(self.header.machine, f"machine{self.header.machine}")
        return Binary(
            path,
            target_of("linux", "x32" if arch == "x86_64" and not self.is_64 else arch),
            self._texts(DT_NEEDED),
            tuple(folders.split(":")) if folders else (),
            kind="object" if self.header.type == _ET_REL else "program" if is_program else "library",
            own_name="".join(self._texts(DT_SONAME)),
            has_runpath=DT_RUNPATH in self.values,
            skips_system_folders=bool(flags_1 & _DF_1_NODEFLIB),
            interpreter=text_at(self.data, of_type[PT_INTERP].offset) if has_interpreter else "",
            versions_needed=needed,
            versions_defined=tuple(self._defined_versions()),
            has_executable_stack=PT_GNU_STACK in of_type and bool(of_type[PT_GNU_STACK].flags & PF_X),
            static_tls_bytes=of_type[_PT_TLS].memory_size if has_static_tls else 0,
        )

    def symbols(self) -> Symbols:
        sections, table = self.sections, self._symbol_table()
        if table is None:
            return Symbols(frozenset(), (), is_complete=not self.tags)
        names = self.content_of(sections[table.link]).decode("latin-1")
        entries = list(self.layout("IBxH16x" if self.is_64 else "I8xBxH").iter_unpack(self.content_of(table)))
        end = names.index
        defined = frozenset([names[at : end("\0", at)] for at, info, section in entries if section and info >> 4])
        origins = {number: (library, version) for number, library, version, _ in self._needed_versions()}
        numbers_at = next((section.offset for section in sections if section.type == _SHT_VERSYM), None)
        wanted = []
        for index, (at, info, section) in enumerate(entries):
            if not section and info >> 4 == _STB_GLOBAL:
                number = self.unpack("H", numbers_at + 2 * index)[0] & _VERSION_INDEX if numbers_at else 0
                wanted.append(Wanted(names[at : end("\0", at)], *origins.get(number, ())))
        return Symbols(defined, tuple(wanted))

    def definitions(self, *, dynamic: bool = False, only: Collection[str] | None = None) -> Iterator[Definition]:
        """Of a 64-bit file. Its full table has local symbols too, and a stripped file has none."""
        sections = self.sections
        for table in [one for one in sections if one.type == (SHT_DYNSYM if dynamic else SHT_SYMTAB)]:
            names = self.content_of(sections[table.link]).decode("latin-1")
            for at, info, other, index, address, size in self.layout("IBBHQQ").iter_unpack(self.content_of(table)):
                name, binding, kind = names[at : names.index("\0", at)], info >> 4, info & 15
                if index and kind not in (_STT_SECTION, _STT_FILE) and (only is None or name in only):
                    is_writable = index < len(sections) and bool(sections[index].flags & SHF_WRITE)
                    is_strong, is_weak = binding == _STB_GLOBAL, binding > _STB_GLOBAL
                    is_function, is_visible = kind == _STT_FUNC, other & 3 != _STV_HIDDEN
                    yield Definition(name, address, size, is_function, is_strong, is_weak, is_visible, is_writable)

    def relocated_names(self) -> set[str]:
        """Those that the loader looks up for a 64-bit file, and that an earlier library can so supply."""
        sections, found = self.sections, set()
        for one in [one for one in sections if one.type == _SHT_RELA and sections[one.link].type == SHT_DYNSYM]:
            table = sections[one.link]
            numbers = {info >> 32 for (info,) in self.layout("8xQ8x").iter_unpack(self.content_of(one))}
            starts = (self.unpack("I", table.offset + 24 * number)[0] for number in numbers)
            found |= {text_at(self.data, sections[table.link].offset + at) for at in starts}
        return found

    def symbol_names(self) -> bytes:
        """All of them in one piece, for a search that needs no table."""
        sections, table = self.sections, self._symbol_table()
        return self.content_of(sections[table.link]) if table else self.data[:]

    def code(self) -> Iterator[tuple[int, int]]:
        """Where each run of instructions starts and ends."""
        return ((one.offset, one.offset + one.size) for one in self.sections if one.flags & SHF_EXECINSTR)

    def _tags(self) -> Iterator[tuple[int, int]]:
        for segment in [segment for segment in self.segments if segment.type == PT_DYNAMIC][:1]:
            table = part(self.data, segment.offset, segment.size) if segment.size else b""
            for tag, value in self.layout("WW").iter_unpack(table):
                if tag == 0:
                    return
                yield tag, value

    def offset_of(self, address: int) -> int:
        for segment in self.segments:
            if segment.type == PT_LOAD and 0 <= address - segment.address < segment.size:
                return address - segment.address + segment.offset
        raise ValueError("a table lies in no segment")

    def _text(self, at: int) -> str:
        return text_at(self.data, self.strings_at + at)

    def _texts(self, wanted_tag: int) -> tuple[str, ...]:
        return tuple(self._text(value) for tag, value in self.tags if tag == wanted_tag)

    def _chain(self, at: int, layout: str) -> Iterator[tuple[int, ...]]:
        """Records whose last field is the distance to the next. Each comes after its own offset."""
        for _ in range(_VERSION_INDEX):
            *fields, distance = self.unpack(layout, at)
            yield (at, *fields)
            if not distance:
                return
            at += distance
        raise ValueError("a list of versions has no end")

    def version_files(self) -> Iterable[tuple[int, ...]]:
        """For each library whose versions are needed: its record's offset, its name's, and the distance to its list."""
        return self._chain(self.offset_of(self.values[_DT_VERNEED]), "4xIII") if _DT_VERNEED in self.values else ()

    def _needed_versions(self) -> Iterator[tuple[int, str, str, bool]]:
        for at, library, first in self.version_files():
            for _, flags, number, name in self._chain(at + first, "4xHHII"):
                yield number & _VERSION_INDEX, self._text(library), self._text(name), bool(flags & _VER_FLG_WEAK)

    def _defined_versions(self) -> Iterator[str]:
        if _DT_VERDEF in self.values:
            for at, flags, first in self._chain(self.offset_of(self.values[_DT_VERDEF]), "2xH8xII"):
                if not flags & _VER_FLG_BASE:
                    yield self._text(self.unpack("I", at + first)[0])

    def _symbol_table(self) -> Section | None:
        wanted = SHT_SYMTAB if self.header.type == _ET_REL else SHT_DYNSYM
        return next((section for section in self.sections if section.type == wanted), None)
