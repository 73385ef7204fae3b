"""Which of an SDK's functions and tables refer to a symbol that it does not export, read from its machine code."""

import re
import struct
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from torchsmith.binary.elf_tables import EM_X86_64, SHF_EXECINSTR, SHF_WRITE, SHT_SYMTAB, Section, Tables
from torchsmith.binary.raw import Data, mapped, text_at
from torchsmith.binary.rewrite import objects as elf
from torchsmith.system.files import digest
from torchsmith.system.home import remembered, stamp

_FILE = 4
# call, jmp, a conditional jump, and lea or mov relative to the instruction pointer.
_X86_REFERENCE = re.compile(
    rb"(?s)..[\xe8\xe9]|.\x0f[\x80-\x8f]|[\x48\x4c][\x8b\x8d][\x05\x0d\x15\x1d\x25\x2d\x35\x3d]"
)
_ARM_BRANCHES, _ARM_REACH = (0x14, 0x94), 1 << 27
_START_OF_A_VTABLE = 16


class Caller(NamedTuple):
    """Both are empty for a place that has no name, such as the slot through which other files take an address."""

    name: str = ""
    file: str = ""
    """Known only for a local symbol."""


class Library:
    def __init__(self, path: Path) -> None:
        self.path = path
        with mapped(path) as data:
            self.is_stripped = all(one.type != SHT_SYMTAB for one in Tables(data).sections)

    def callers_of(self, name: str) -> list[Caller]:
        key = digest(str(self.path), stamp([self.path, __file__]), name)
        return remembered("callers", key, list[Caller], lambda: sorted(set(self._search(name))))

    @cached_property
    def _table(self) -> tuple[list[tuple[int, int, int, int]], bytes]:
        """Each symbol's start and size, and where its name and its file's are in the bytes that follow."""
        rows, file = [], 0
        with mapped(self.path) as data:
            tables = Tables(data)
            table = next(one for one in tables.sections if one.type == SHT_SYMTAB)
            for name, info, section, start, size in struct.iter_unpack("<IBxHQQ", tables.content_of(table)):
                if info == _FILE:
                    file = name
                elif section and size and info & 15 != elf.THREAD_LOCAL:
                    rows.append((start, size, name, 0 if info >> 4 else file))
            return sorted(rows, key=itemgetter(0)), tables.content_of(tables.sections[table.link])

    def _search(self, name: str) -> Iterator[Caller]:
        rows, names = self._table
        # A call from afar goes through a stub that the linker has made.
        spellings = (f"{one}\0".encode("latin-1") for one in (name, f"__{name}_veneer", f"__AArch64ADRPThunk_{name}"))
        offsets = {at for one in spellings for at in _places_of(names, one, 0, len(names))}
        targets = [start for start, _, at, _ in rows if at in offsets]
        targets += [start + _START_OF_A_VTABLE for start in targets if name.startswith("_ZTV")]
        with mapped(self.path) as data:
            places = [place for target in targets for place in _references(data, target)]
        for place in places:
            start, size, own, file = rows[bisect_right(rows, place, key=itemgetter(0)) - 1]
            yield Caller(text_at(names, own), text_at(names, file)) if start <= place < start + size else Caller()


def _references(data: Data, target: int) -> Iterator[int]:
    tables = Tables(data)
    for section in (one for one in tables.sections if one.flags & elf.ALLOCATED):
        if section.flags & SHF_EXECINSTR:
            search = _x86_references if tables.header.machine == EM_X86_64 else _arm_branches
            yield from search(data, section, target)
        elif section.type == elf.RELA or section.flags & SHF_WRITE:
            for at in _places_of(data, struct.pack("<Q", target), section.offset, section.end):
                if section.type != elf.RELA:
                    yield at - section.offset + section.address
                elif (at - section.offset) % 24 == 16:
                    yield struct.unpack_from("<Q", data, at - 16)[0]


def _places_of(data: Data, wanted: bytes, start: int, end: int) -> Iterator[int]:
    while (start := data.find(wanted, start, end)) >= 0:
        yield start
        start += 1


def _x86_references(data: Data, code: Section, target: int) -> Iterator[int]:
    """The upper half of the distance to the target is the same for 64 kB of code, so `find` can look for it."""
    shift = code.offset - code.address
    origin = target - 4 + shift
    for upper in range((origin - code.end) >> 16, ((origin - code.offset) >> 16) + 1):
        last = origin - (upper << 16)
        start, end = max(last - 0xFFFF, code.offset + 3), min(last + 4, code.end)
        for at in (place - 2 for place in _places_of(data, struct.pack("<h", upper), start + 2, max(end, 0))):
            if struct.unpack_from("<i", data, at)[0] == origin - at and _X86_REFERENCE.fullmatch(data[at - 3 : at]):
                yield at - shift


def _arm_branches(data: Data, code: Section, target: int) -> Iterator[int]:
    """Likewise. A file takes the address of another's function from a slot, so only branches matter here."""
    shift = code.offset - code.address
    origin = target + shift
    for upper in range(-_ARM_REACH >> 18, _ARM_REACH >> 18):
        last = origin - (upper << 18)
        start, end = max(last - 0x3FFFC, code.offset), min(last + 4, code.end)
        for opcode in _ARM_BRANCHES if start < end else ():
            for at in (
                place - 2 for place in _places_of(data, struct.pack("<H", opcode << 8 | upper & 0x3FF), start + 2, end)
            ):
                if (last - at) % 4 == 0 and struct.unpack_from("<H", data, at)[0] == (last - at) >> 2:
                    yield at - shift
