"""Cuts an object into many, each with one function or variable, so that a program takes only what it uses.

The object must have a section for each (-ffunction-sections -fdata-sections). Of its debug information, the lines stay.
"""

import re
import struct
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchsmith.binary.rewrite import objects
from torchsmith.binary.rewrite.lines import line_tables
from torchsmith.binary.rewrite.objects import GLOBAL, HIDDEN, IN_GROUP, LOCAL, WEAK, Relocation, Symbol

_SHARED_NAME = re.compile(rb"\.[0-9a-f]{16}\.\d+$")
_FIRST_SECTION = 2
_FUNCTION_FIELD = 8
"""Where an unwinding record says which function it is for."""


class Piece(NamedTuple):
    content: bytes
    defines: list[bytes]
    wants: list[bytes]
    runs_at_start: bool
    """It sets up the object's static variables, which nothing asks it to do."""


class _Record(NamedTuple):
    content: bytes
    relocations: Sequence[Relocation]


def cut_into_pieces(data: bytes, tag: str) -> Iterator[Piece]:
    """`tag` has 16 hex digits. It sets apart the names that the object's static functions and variables get."""
    whole = _Whole(data, tag)
    for owner, members in whole.members.items():
        yield _Cutter(whole, owner, members).piece()


def is_shared_name(name: bytes) -> bool:
    """Whether it is the second name of a static function or variable, by which the other pieces find it."""
    return bool(_SHARED_NAME.search(name))


class _Whole:
    def __init__(self, data: bytes, tag: str) -> None:
        self.start, self.tag = data[:64], tag
        self.sections, self.symbols = objects.read_sections(data), objects.read_symbols(data)
        self.notes = [section for section in self.sections if section.type == objects.NOTE]
        self.frames = next((section for section in self.sections if section.name == b".eh_frame"), None)
        tables = (section for section in self.sections if section.name == b".debug_line")
        self.lines = dict(pair for table in tables for pair in line_tables(table, self.symbols))
        self.members = dict(self._owners())
        """The sections of each piece, by the number of their group, or of the one section that has none."""
        self.owner_of = {member: owner for owner, members in self.members.items() for member in members}
        self.symbols_of: dict[int, list[int]] = {}
        for number, symbol in enumerate(self.symbols):
            self.symbols_of.setdefault(symbol.section, []).append(number)
        self.unwinding: dict[int, list[tuple[_Record, _Record]]] = {}
        for common, own in self._unwinding_records():
            function = next(one.symbol for one in own.relocations if one.offset == _FUNCTION_FIELD)
            self.unwinding.setdefault(self.symbols[function].section, []).append((common, own))

    def _owners(self) -> Iterator[tuple[int, list[int]]]:
        for number, section in enumerate(self.sections):
            if section.type == objects.GROUP:
                yield number, [one for one in objects.members_of(section) if self.sections[one].type != objects.RELA]
            elif section.flags & (objects.ALLOCATED | IN_GROUP | objects.MERGED) == objects.ALLOCATED and not (
                section.type == objects.NOTE or section is self.frames
            ):
                yield number, [number]

    def _unwinding_records(self) -> Iterator[tuple[_Record, _Record]]:
        """Each function's record, after the common one that it points to."""
        content, relocations = (self.frames.content, sorted(self.frames.relocations)) if self.frames else (b"", [])
        common: dict[int, _Record] = {}
        at = 0
        while at < len(content):
            length, distance = struct.unpack_from("<II", content, at)
            end = at + 4 + length
            inside = relocations[bisect_left(relocations, (at,)) : bisect_left(relocations, (end,))]
            # A gap between two pieces' records would read as the end of the table.
            padding = -(end - at) % 8
            padded = struct.pack("<I", length + padding) + content[at + 4 : end] + bytes(padding)
            record = _Record(padded, [Relocation(offset - at, *rest) for offset, *rest in inside])
            if distance:
                yield common[at + 4 - distance], record
            else:
                common[at] = record
            at = end

    def shared_name(self, number: int) -> bytes:
        return (self.symbols[number].name.removeprefix(b".L") or b"static") + f".{self.tag}.{number}".encode()


class _Cutter:
    def __init__(self, whole: _Whole, owner: int, members: list[int]) -> None:
        self.whole, self.owner, self.members = whole, owner, members
        self.is_group = whole.sections[owner].type == objects.GROUP
        self.sections = [whole.sections[member] for member in members]
        self.symbols: list[Symbol] = []
        self.numbers: dict[int | tuple[int, int], int] = {}
        self.pools: dict[int, int] = {}

    def piece(self) -> Piece:
        whole = self.whole
        for place, member in enumerate(self.members, _FIRST_SECTION):
            for number in whole.symbols_of.get(member, ()):
                self._define(number, whole.symbols[number]._replace(section=place))
        for index, section in enumerate(self.sections[:]):
            relocations = list(map(self._moved, section.relocations))
            name = section.name.partition(b"._Z")[0]
            self.sections[index] = section._replace(name=name, flags=section.flags | IN_GROUP, relocations=relocations)
        self._add_unwinding()
        self._add_lines()
        signature = self._signature()
        shared = [symbol for symbol in self.symbols if symbol.binding != LOCAL]
        return Piece(
            objects.object_bytes(whole.start, [*self.sections, *whole.notes], self.symbols, signature),
            defines=[symbol.name for symbol in shared if symbol.section],
            wants=[symbol.name for symbol in shared if not symbol.section],
            runs_at_start=not self.is_group and self.sections[0].type == objects.INIT_ARRAY,
        )

    def _add(self, symbol: Symbol) -> int:
        self.symbols.append(symbol)
        return len(self.symbols)

    def _define(self, number: int, symbol: Symbol) -> None:
        self.numbers[number] = self._add(symbol)
        if symbol.binding == LOCAL and not self.is_group:
            kind = objects.NO_TYPE if symbol.type == objects.SECTION else symbol.type
            self._add(symbol._replace(name=self.whole.shared_name(number), binding=WEAK, type=kind, visibility=HIDDEN))

    def _signature(self) -> int:
        if not self.is_group:
            return self._add(Symbol(f"torchsmith.{self.whole.tag}.{self.owner}".encode(), section=1))
        number = self.whole.sections[self.owner].signature
        return self.numbers.get(number) or self._add(Symbol(self.whole.symbols[number].name, section=1))

    def _moved(self, relocation: Relocation) -> Relocation:
        offset, kind, number, addend = relocation
        if number in self.numbers:
            return Relocation(offset, kind, self.numbers[number], addend)
        symbol = self.whole.symbols[number]
        if symbol.section and symbol.section not in self.whole.owner_of:
            # Against a pool's own symbol, the addend says which constant is meant.
            start, addend = (addend, 0) if symbol.type == objects.SECTION else (symbol.value, addend)
            return Relocation(offset, kind, self._constant(symbol.section, start, symbol.size), addend)
        wanted_type = symbol.type if symbol.type == objects.THREAD_LOCAL else objects.NO_TYPE
        if symbol.binding != LOCAL:
            wanted = Symbol(symbol.name, GLOBAL if symbol.section else symbol.binding, wanted_type, symbol.visibility)
        elif symbol.section and self.whole.owner_of[symbol.section] == symbol.section:
            wanted = Symbol(self.whole.shared_name(number), GLOBAL, wanted_type, HIDDEN)
        else:
            raise ValueError("a relocation leads into another group")
        self.numbers[number] = self._add(wanted)
        return Relocation(offset, kind, self.numbers[number], addend)

    def _constant(self, pool_number: int, start: int, size: int) -> int:
        """Each piece gets its own copy of a string or a number, and the linker merges them again."""
        if (pool_number, start) not in self.numbers:
            pool = self.whole.sections[pool_number]
            end = start + (size or pool.entry_size)
            while pool.flags & objects.STRINGS and any(pool.content[end - pool.entry_size : end]):
                end += pool.entry_size
            if pool_number not in self.pools:
                self.pools[pool_number] = len(self.sections)
                self.sections.append(pool._replace(content=b""))
            index = self.pools[pool_number]
            before = self.sections[index].content
            before += bytes(-len(before) % pool.alignment)
            self.sections[index] = pool._replace(content=before + pool.content[start:end])
            constant = Symbol(b".Lconstant", section=index + _FIRST_SECTION, value=len(before))
            self.numbers[pool_number, start] = self._add(constant)
        return self.numbers[pool_number, start]

    def _add_lines(self) -> None:
        machine = int.from_bytes(self.whole.start[18:20], "little")
        for place, member in enumerate(self.members, _FIRST_SECTION):
            symbols = (self.whole.symbols[number] for number in self.whole.symbols_of.get(member, ()))
            function = next((symbol for symbol in symbols if symbol.type == objects.FUNCTION), None)
            if function and (table := self.whole.lines.get(member)):
                first = len(self.sections) + _FIRST_SECTION
                starts = (self._add(Symbol(b".Lstart", section=number)) for number in (first, first + 1, place))
                self.sections += table.sections(machine, function, *starts)

    def _add_unwinding(self) -> None:
        content, relocations = b"", []
        for common, own in (pair for member in self.members for pair in self.whole.unwinding.get(member, ())):
            pointing_back = own.content[:4] + struct.pack("<I", len(common.content) + 4) + own.content[8:]
            for record in (common, _Record(pointing_back, own.relocations)):
                moved = map(self._moved, record.relocations)
                relocations += [Relocation(offset + len(content), *rest) for offset, *rest in moved]
                content += record.content
        if self.whole.frames and content:
            self.sections.append(self.whole.frames._replace(content=content, relocations=relocations))
