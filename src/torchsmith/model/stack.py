"""Keeps the library in a .pt2 package from asking for an executable stack, which glibc 2.41 and later refuse.

It asks only because AOTInductor assembles the weights without a `.note.GNU-stack` section.
"""

import mmap
import struct
import zipfile
import zlib
from pathlib import Path

from torchsmith.binary.elf import PF_X, PT_GNU_STACK
from torchsmith.binary.elf_tables import Tables

_HEADER_BYTES, _CRC_IN_HEADER, _CRC_IN_LIST, _HAS_DESCRIPTOR = 30, 14, 16, 8
_TABLE_BYTES = 1 << 16


def clear_executable_stack(package: Path) -> None:
    """In place, so that each member keeps its alignment."""
    with zipfile.ZipFile(package) as archive:
        members, list_at = archive.infolist(), archive.start_dir
    with package.open("r+b") as stream, mmap.mmap(stream.fileno(), 0) as data:
        for member in members:
            if member.filename.endswith(".so") and member.compress_type == zipfile.ZIP_STORED:
                _clear(data, member, list_at)
            list_at += 46 + sum(struct.unpack_from("<3H", data, list_at + 28))


def _clear(data: mmap.mmap, member: zipfile.ZipInfo, listed_at: int) -> None:
    start = member.header_offset + _HEADER_BYTES + sum(struct.unpack_from("<2H", data, member.header_offset + 26))
    end = start + member.file_size
    if data[start : start + 4] != b"\x7fELF":
        return
    tables = Tables(data[start : min(end, start + _TABLE_BYTES)])
    for segment in tables.segments:
        segment.flags &= ~PF_X if segment.type == PT_GNU_STACK else ~0
    table, at = tables.packed(tables.segments), start + tables.header.segments_at
    data[at : at + len(table)] = table
    with memoryview(data) as view:
        crc = zlib.crc32(view[start:end])
    # A zip file has the checksum twice: in its list, and before or after the member.
    after = end + 4 * (data[end : end + 4] == b"PK\x07\x08")
    beside = after if member.flag_bits & _HAS_DESCRIPTOR else member.header_offset + _CRC_IN_HEADER
    for place in (listed_at + _CRC_IN_LIST, beside):
        struct.pack_into("<I", data, place, crc)
