"""The one reader of an ELF file's header, segments and sections. The records can be changed and packed again."""

import struct
from collections.abc import Iterable
from functools import cached_property
from itertools import starmap

import msgspec

from torchsmith.binary.raw import Data, part, text_at

PT_LOAD, PT_DYNAMIC, PT_INTERP, PT_NOTE, PT_PHDR = 1, 2, 3, 4, 6
SHT_PROGBITS, SHT_SYMTAB, SHT_NOBITS, SHT_DYNSYM = 1, 2, 8, 11
SHF_WRITE, SHF_ALLOC, SHF_EXECINSTR = 1, 2, 4
EM_X86_64 = 62
SHN_XINDEX = 0xFFFF
"""In place of a section's number that is too large for its field, and is stored elsewhere."""
IDENTITY_BYTES = 16


class Header(msgspec.Struct, gc=False):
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


class Segment(msgspec.Struct, gc=False):
    type: int
    flags: int
    offset: int
    address: int
    physical_address: int
    size: int
    memory_size: int
    alignment: int


class Section(msgspec.Struct, gc=False):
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


# W is as wide as an address.
_LAYOUTS: dict[type, str] = {Header: "HHIWWWIHHHHHH", Segment: "IIWWWWWW", Section: "IIWWWWIIWW"}


class Tables:
    def __init__(self, data: Data) -> None:
        self.data = data
        self.is_64 = data[4] == 2
        self.header = header = Header(*self.unpack(_LAYOUTS[Header], IDENTITY_BYTES))
        rows = self._rows(Segment, header.segments_at, header.segment_count)
        # A 32-bit file has a segment's flags in the seventh place.
        self.segments = [Segment(*(row if self.is_64 else (row[0], row[6], *row[1:6], row[7]))) for row in rows]

    @cached_property
    def sections(self) -> list[Section]:
        """Read only on demand: the loader ignores them, so a file that runs may have none, or damaged ones."""
        at = self.header.sections_at
        if not at or not self.header.section_size:
            return []
        # An object with very many sections keeps their number in the first one.
        count = self.header.section_count or Section(*self.unpack(_LAYOUTS[Section], at)).size
        return list(starmap(Section, self._rows(Section, at, count)))

    @property
    def names_index(self) -> int:
        """The number of the section that holds the sections' names."""
        return self.sections[0].link if self.header.names_index == SHN_XINDEX else self.header.names_index

    @cached_property
    def page(self) -> int:
        return max([4096, *(one.alignment for one in self.segments if one.type == PT_LOAD)])

    @property
    def end(self) -> int:
        """Of all that the tables describe."""
        table_end = self.header.sections_at + len(self.sections) * self.header.section_size
        return max([table_end, *(one.end for one in self.sections), *(one.offset + one.size for one in self.segments)])

    @property
    def appended(self) -> bytes:
        """What a packer put after the end. patchelf leaves filler there."""
        rest = self.data[self.end :]
        return rest if rest.strip(b"XZ\0") else b""

    def layout(self, letters: str) -> struct.Struct:
        return struct.Struct((">" if self.data[5] == 2 else "<") + letters.replace("W", "Q" if self.is_64 else "I"))

    def unpack(self, letters: str, at: int) -> tuple[int, ...]:
        return self.layout(letters).unpack_from(self.data, at)

    def packed(self, records: Iterable[Header | Segment | Section]) -> bytes:
        content = bytearray()
        for record in records:
            row = list(msgspec.structs.astuple(record))
            if isinstance(record, Segment) and not self.is_64:
                row.insert(6, row.pop(1))
            content += self.layout(_LAYOUTS[type(record)]).pack(*row)
        return bytes(content)

    def content_of(self, section: Section) -> bytes:
        return part(self.data, section.offset, section.size)

    def name_of(self, section: Section) -> str:
        return text_at(self.data, self.sections[self.names_index].offset + section.name)

    def _rows(self, kind: type, at: int, count: int) -> Iterable[tuple[int, ...]]:
        layout = self.layout(_LAYOUTS[kind])
        return layout.iter_unpack(part(self.data, at, count * layout.size)) if count else ()


def rounded_up(number: int, step: int) -> int:
    return number + -number % max(step, 1)
