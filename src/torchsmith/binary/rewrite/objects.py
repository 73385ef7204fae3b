"""Reads and writes relocatable ELF objects, for 64-bit little-endian targets."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

SYMTAB, STRTAB, RELA, NOTE, NOBITS, INIT_ARRAY, GROUP, SYMTAB_SHNDX = 2, 3, 4, 7, 8, 14, 17, 18
ALLOCATED, MERGED, STRINGS, IN_GROUP = 0x2, 0x10, 0x20, 0x200
LOCAL, GLOBAL, WEAK = 0, 1, 2
NO_TYPE, FUNCTION, SECTION, THREAD_LOCAL = 0, 2, 3, 6
HIDDEN = 2

_HEADER_SIZE = 64
_SECTION, _SYMBOL, _RELOCATION = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ"), struct.Struct("<QIIq")
_INFO_IS_LINK, _INDEX_IS_ELSEWHERE, _FIRST_SPECIAL_INDEX = 0x40, 0xFFFF, 0xFF00


class Relocation(NamedTuple):
    offset: int
    kind: int
    symbol: int
    addend: int


class Section(NamedTuple):
    name: bytes
    type: int
    flags: int
    content: bytes
    """Zeros for a section that takes no room in the file."""
    alignment: int = 1
    entry_size: int = 0
    relocations: Sequence[Relocation] = ()
    signature: int = 0
    """Of a group: the symbol that names it."""


class Symbol(NamedTuple):
    name: bytes
    binding: int = LOCAL
    type: int = NO_TYPE
    visibility: int = 0
    section: int = 0
    """0 for one that is undefined, or lies in no section."""
    value: int = 0
    size: int = 0


def _headers(data: bytes) -> list[tuple[int, ...]]:
    if data[:6] != b"\x7fELF\x02\x01":
        raise ValueError("it is no 64-bit little-endian ELF file")
    at, count = struct.unpack_from("<Q12xH", data, 40)
    count = count or _SECTION.unpack_from(data, at)[5]
    return list(_SECTION.iter_unpack(data[at : at + count * _SECTION.size]))


def _content(data: bytes, header: tuple[int, ...]) -> bytes:
    return bytes(header[5]) if header[1] == NOBITS else data[header[4] : header[4] + header[5]]


def read_symbols(data: bytes) -> list[Symbol]:
    headers = _headers(data)
    table = next(header for header in headers if header[1] == SYMTAB)
    names = _content(data, headers[table[6]])
    large = next((memoryview(_content(data, one)).cast("I") for one in headers if one[1] == SYMTAB_SHNDX), ())
    symbols = []
    for number, (at, info, other, index, value, size) in enumerate(_SYMBOL.iter_unpack(_content(data, table))):
        section = large[number] if index == _INDEX_IS_ELSEWHERE else index * (index < _FIRST_SPECIAL_INDEX)
        symbols.append(Symbol(names[at : names.index(0, at)], info >> 4, info & 15, other, section, value, size))
    return symbols


def read_sections(data: bytes) -> list[Section]:
    headers = _headers(data)
    (names_index,) = struct.unpack_from("<H", data, 62)
    names = _content(data, headers[headers[0][6] if names_index == _INDEX_IS_ELSEWHERE else names_index])
    relocations = {
        header[7]: list(map(Relocation._make, _RELOCATION.iter_unpack(_content(data, header))))
        for header in headers
        if header[1] == RELA
    }
    sections = []
    for index, header in enumerate(headers):
        at, kind, flags, _, _, _, _, info, alignment, entry_size = header
        name, content = names[at : names.index(0, at)], _content(data, header) if index else b""
        sections.append(Section(name, kind, flags, content, alignment, entry_size, relocations.get(index, ()), info))
    return sections


def members_of(group: Section) -> list[int]:
    return list(memoryview(group.content).cast("I")[1:])


def object_bytes(model: bytes, sections: Sequence[Section], symbols: Sequence[Symbol], signature: int) -> bytes:
    """An object for the machine of `model`, another object's start, with one group of the sections that are IN_GROUP.

    Both lists count from 1, as ELF does. Section 1 is the group, so the first of `sections` is number 2.
    """
    order = sorted(range(len(symbols)), key=lambda index: symbols[index].binding != LOCAL)
    numbers = {old + 1: new + 1 for new, old in enumerate(order)}
    names, body, headers = bytearray(1), bytearray(_HEADER_SIZE), [bytes(_SECTION.size)]

    def named(name: bytes) -> int:
        names.extend(name + b"\0")
        return len(names) - len(name) - 1

    def add(section: Section, link: int = 0, info: int = 0, name: int | None = None) -> None:
        at = named(section.name) if name is None else name
        place = (0, len(body), len(section.content), link, info, section.alignment, section.entry_size)
        headers.append(_SECTION.pack(at, section.type, section.flags, *place))
        body.extend(b"" if section.type == NOBITS else section.content + bytes(-len(section.content) % 8))

    relocated = [(number, section) for number, section in enumerate(sections, 2) if section.relocations]
    following = [*sections, *(section for _, section in relocated)]
    members = [number for number, section in enumerate(following, 2) if section.flags & IN_GROUP]
    table = len(following) + 2
    add(
        Section(b".group", GROUP, 0, struct.pack(f"<{len(members) + 1}I", 1, *members), 4, 4), table, numbers[signature]
    )
    for section in sections:
        add(section)
    for number, section in relocated:
        entries = b"".join(_RELOCATION.pack(at, kind, numbers[to], more) for at, kind, to, more in section.relocations)
        flags = section.flags & IN_GROUP | _INFO_IS_LINK
        add(Section(b".rela" + section.name, RELA, flags, entries, 8, _RELOCATION.size), table, number)
    entries = bytes(_SYMBOL.size) + b"".join(
        _SYMBOL.pack(named(name), binding << 4 | kind, *rest)
        for name, binding, kind, *rest in (symbols[index] for index in order)
    )
    first_global = 1 + sum(symbol.binding == LOCAL for symbol in symbols)
    add(Section(b".symtab", SYMTAB, 0, entries, 8, _SYMBOL.size), table + 1, first_global)
    own_name = named(b".strtab")
    add(Section(b"", STRTAB, 0, bytes(names)), name=own_name)
    body[:_HEADER_SIZE] = (
        model[:40] + struct.pack("<Q", len(body)) + model[48:60] + struct.pack("<HH", table + 2, table + 1)
    )
    return bytes(body) + b"".join(headers)
