"""Static and import libraries. GNU's, Apple's and Microsoft's are all `ar` archives."""

import struct
from collections.abc import Iterator

from torchsmith.binary.raw import Data, part

MAGIC = b"!<arch>\n"
_HEADER_BYTES = 60


def _entries(data: Data) -> Iterator[tuple[bytes, int, int]]:
    """Each member's name, start and size."""
    if data[: len(MAGIC)] != MAGIC:
        raise ValueError("it is no static or import library")
    at = len(MAGIC)
    while at < len(data):
        header = part(data, at, _HEADER_BYTES)
        name, start, size = header[:16].rstrip(), at + _HEADER_BYTES, int(header[48:58])
        if not 0 <= size <= len(data) - start:
            raise ValueError("a member ends after the end of the file")
        at = start + size + size % 2
        # Apple's ar puts a long name in front of the member's own bytes.
        length = int(name[3:]) if name.startswith(b"#1/") else 0
        yield data[start : start + length].rstrip(b"\0") or name, start + length, size - length


def members(data: Data) -> Iterator[bytes]:
    """The objects, without the archive's own tables."""
    for name, start, size in _entries(data):
        if name not in (b"/", b"//", b"/SYM64/") and not name.startswith((b"__.SYMDEF", b"/<")):
            yield data[start : start + size]


def indexed_symbols(data: Data) -> list[str]:
    """The names in the archive's own index, which is its first member."""
    name, start, size = next(_entries(data), (b"", 0, 0))
    table = data[start : start + size]
    if name.startswith(b"__.SYMDEF"):
        (length,) = struct.unpack_from("<I", table)
        names = table[8 + length :].decode("latin-1")
        places = struct.iter_unpack("<I4x", part(table, 4, length))
        return [names[at : names.index("\0", at)].removeprefix("_") for (at,) in places]
    if name not in (b"/", b"/SYM64/"):
        return []
    width = 4 if name == b"/" else 8
    count = int.from_bytes(part(table, 0, width), "big")
    return table[width * (1 + count) :].decode("latin-1").split("\0")[:count]
