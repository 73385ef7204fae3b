"""Makes a Mach-O file look for its libraries in the given folders, and keeps its ad hoc signature valid."""

import hashlib
import os
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchsmith.binary import macho
from torchsmith.binary.raw import Data, mapped, overwrite, part, text_at
from torchsmith.system.errors import TorchsmithError

_CODE_SIGNATURE = 0x1D
_CODE_DIRECTORY = 0xFADE0C02
_DIGESTS = {1: "sha1", 2: "sha256", 3: "sha256", 4: "sha384"}


def relink(path: Path, folders: Sequence[str], renamed: Mapping[str, str]) -> None:
    """`folders` replace its LC_RPATHs. `renamed` has the new name of each library that changes its."""
    with mapped(path) as data:
        parts = {file.start: file for file in (macho.MachO(data, arch) for arch in ("aarch64", "x86_64"))}
        writes = [write for file in parts.values() for write in _writes(file, folders, renamed, path.name)]
    overwrite(path, writes)


def _with_text(kind: int, fields: bytes, text: str) -> bytes:
    body = fields + os.fsencode(text) + b"\0"
    body += bytes(-(len(body) + 12) % 8)
    return struct.pack("<III", kind, len(body) + 12, len(fields) + 12) + body


def _writes(
    file: macho.MachO, folders: Sequence[str], renamed: Mapping[str, str], name: str
) -> list[tuple[int, bytes]]:
    data, commands = file.data, []
    for kind, at in file.commands:
        size, text_start = struct.unpack_from("<4xII", data, at)
        if kind in macho.LOADING and (new := renamed.get(text_at(data, at + text_start))):
            commands.append(_with_text(kind, part(data, at + 12, 12), new))
        elif kind != macho.RPATH:
            commands.append(part(data, at, size))
    commands += [_with_text(macho.RPATH, b"", folder) for folder in folders]
    table = b"".join(commands)
    header = bytearray(part(data, file.start, macho.HEADER_BYTES))
    (old_size,) = struct.unpack_from("<I", header, 20)
    struct.pack_into("<II", header, 16, len(commands), len(table))
    if macho.HEADER_BYTES + len(table) > _first_section(file):
        raise TorchsmithError(
            f"{name} has no room for new library paths", "Link it again, with -Wl,-headerpad_max_install_names."
        )
    head = bytes(header) + table.ljust(old_size, b"\0")
    return [(file.start, head), *_new_hashes(file, head)]


def _first_section(file: macho.MachO) -> int:
    offsets = []
    for at in file.of_type(macho.SEGMENT):
        (count,) = struct.unpack_from("<64xI", file.data, at)
        offsets += [offset for (offset,) in struct.iter_unpack("<48xI28x", part(file.data, at + 72, 80 * count))]
    return int(min(filter(None, offsets)))


def _new_hashes(file: macho.MachO, head: bytes) -> list[tuple[int, bytes]]:
    """Apple's processors run no page that differs from its hash in the signature."""
    writes = []
    for at in _code_directories(file.data, file.start, file.of_type(_CODE_SIGNATURE)):
        hashes_at, limit, hash_size, algorithm, page_bits = struct.unpack_from(">16xI12xIBBxB", file.data, at)
        page = 1 << page_bits if page_bits else limit
        for number, start in enumerate(range(0, len(head), page)):
            old = part(file.data, file.start + start, min(page, limit - start))
            new = head[start : start + page]
            digest = hashlib.new(_DIGESTS[algorithm], new + old[len(new) :]).digest()
            writes.append((at + hashes_at + number * hash_size, digest[:hash_size]))
    return writes


def _code_directories(data: Data, start: int, commands: list[int]) -> list[int]:
    places = []
    for command in commands:
        at = start + struct.unpack_from("<8xI", data, command)[0]
        (count,) = struct.unpack_from(">8xI", data, at)
        places += [at + offset for (offset,) in struct.iter_unpack(">4xI", part(data, at + 12, 8 * count))]
    return [at for at in places if struct.unpack_from(">I", data, at)[0] == _CODE_DIRECTORY]
