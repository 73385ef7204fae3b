"""An ELF file's header, segments and sections, as records that can be changed and packed again."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from torchsmith.binary.raw import Data, text_at

PT_LOAD, PT_DYNAMIC, PT_INTERP, PT_NOTE, PT_PHDR = 1, 2, 3, 4, 6
SHT_PROGBITS, SHT_SYMTAB, SHT_NOBITS, SHT_DYNSYM = 1, 2, 8, 11
SHF_ALLOC = 2
IDENTITY_BYTES = 16


@dataclass
class Header:
    type: int
    machine: int
    version: int
    entry: int
    segments_at: int
    sections_at: int
    flags: int
    size: int
    segment_size: int
    segment_count: int
    section_size: int
    section_count: int
    names_index: int


@dataclass
class Segment:
    type: int
    flags: int
    offset: int
    address: int
    physical_address: int
    size: int
    memory_size: int
    alignment: int


@dataclass
class Section:
    name: int = 0
    type: int = 0
    flags: int = 0
    address: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    alignment: int = 0
    entry_size: int = 0

    @property
    def end(self) -> int:
        return self.offset + (0 if self.type == SHT_NOBITS else self.size)


Record = TypeVar("Record", Header, Segment, Section)
# W is as wide as an address.
_LAYOUTS: dict[type, str] = {Header: "HHIWWWIHHHHHH", Segment: "IIWWWWWW", Section: "IIWWWWIIWW"}
_SEGMENT_32 = ["type", "offset", "address", "physical_address", "size", "memory_size", "flags", "alignment"]


class Tables:
    def __init__(self, data: Data) -> None:
        self.data = data
        self.is_64 = data[4] == 2
        self.header = header = self._read(Header, IDENTITY_BYTES, 1)[0]
        self.segments = self._read(Segment, header.segments_at, header.segment_count)
        self.sections = self._read(Section, header.sections_at, header.section_count)
        self.page = max([4096, *(one.alignment for one in self.segments if one.type == PT_LOAD)])

    @property
    def end(self) -> int:
        """Of all that the tables describe."""
        table_end = self.header.sections_at + self.header.section_count * self.header.section_size
        return max([table_end, *(one.end for one in self.sections), *(one.offset + one.size for one in self.segments)])

    @property
    def appended(self) -> bytes:
        """What a packer put after the end. patchelf leaves filler there."""
        rest = self.data[self.end :]
        return rest if rest.strip(b"XZ\0") else b""

    def layout(self, letters: str) -> struct.Struct:
        return struct.Struct((">" if self.data[5] == 2 else "<") + letters.replace("W", "Q" if self.is_64 else "I"))

    def packed(self, records: Iterable[Record]) -> bytes:
        return b"".join(
            self.layout(_LAYOUTS[type(one)]).pack(*(getattr(one, field) for field in self._fields(type(one))))
            for one in records
        )

    def name_of(self, section: Section) -> str:
        return text_at(self.data, self.sections[self.header.names_index].offset + section.name)

    def _fields(self, kind: type[Record]) -> list[str]:
        return _SEGMENT_32 if kind is Segment and not self.is_64 else list(kind.__dataclass_fields__)

    def _read(self, kind: type[Record], at: int, count: int) -> list[Record]:
        layout = self.layout(_LAYOUTS[kind])
        rows = (layout.unpack_from(self.data, at + index * layout.size) for index in range(count))
        return [kind(**dict(zip(self._fields(kind), row, strict=True))) for row in rows]


def rounded_up(number: int, step: int) -> int:
    return number + -number % max(step, 1)
