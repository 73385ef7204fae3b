"""Prebuilt code, and how a unit's object gets the part of it that it calls.

The object is then whole, as without acceleration: any linker takes it, and it needs nothing from the cache.
"""

import hashlib
import mmap
import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path

from torchsmith.binary.rewrite.objects import LOCAL, Symbol, read_symbols
from torchsmith.system.files import draft_of, sha256_of_bytes, write_if_changed
from torchsmith.system.process import capture

SECTION_FLAGS = ("-ffunction-sections", "-fdata-sections")

_SIZES = struct.Struct("=8Q")


class UnusableCode(Exception):
    pass


def name_key(name: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest())


def store_code(compiled: Path, store: Path) -> None:
    """Turns an object into six tables and a row of archive members, which a compile reads without parsing."""
    from torchsmith.binary.rewrite.pieces import cut_into_pieces

    data = compiled.read_bytes()
    try:
        pieces = list(cut_into_pieces(data, sha256_of_bytes(data)[:16]))
    except (ValueError, LookupError, struct.error) as error:
        raise UnusableCode(str(error)) from None
    owners = sorted((name_key(name), number) for number, piece in enumerate(pieces) for name in piece.defines)
    members = [b"%-48s%-10d`\n%s" % (b"piece.o/", len(piece.content), piece.content) for piece in pieces]
    tables = [
        (key for key, _ in owners),
        (number for _, number in owners),
        accumulate((len(piece.wants) for piece in pieces), initial=0),
        (name_key(name) for piece in pieces for name in piece.wants),
        accumulate(map(len, members), initial=0),
        (number for number, piece in enumerate(pieces) if piece.runs_at_start),
    ]
    blocks = [*(array("Q", table).tobytes() for table in tables), b"".join(members)]
    write_if_changed(store, b"".join([_SIZES.pack(*accumulate(map(len, blocks), initial=_SIZES.size)), *blocks]))
    compiled.unlink()


class _Store:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as stream:
            data = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        bounds = _SIZES.unpack_from(data)
        if bounds[-1] != len(data):
            raise ValueError(f"{path} is damaged")
        tables = (data[bounds[index] : bounds[index + 1]].cast("Q") for index in range(6))
        self.keys, self.owners, self.wants_at, self.wants, self.members_at, self.at_start = tables
        self.members = data[bounds[6] :]

    def piece_with(self, key: int) -> int | None:
        index = bisect_left(self.keys, key)
        return self.owners[index] if index < len(self.keys) and self.keys[index] == key else None

    def wanted_by(self, piece: int) -> Iterable[int]:
        return self.wants[self.wants_at[piece] : self.wants_at[piece + 1]]

    def member(self, piece: int) -> memoryview:
        return self.members[self.members_at[piece] : self.members_at[piece + 1]]


def _pieces_for(symbols: Sequence[Symbol], store: _Store) -> list[memoryview]:
    shared = [(name_key(symbol.name), symbol.section) for symbol in symbols if symbol.binding != LOCAL]
    settled = {key for key, section in shared if section}
    taken = set(store.at_start)
    wanted = {key for key, section in shared if not section}
    wanted.update(key for piece in taken for key in store.wanted_by(piece))
    while wanted := wanted - settled:
        settled |= wanted
        pieces = {piece for piece in map(store.piece_with, wanted) if piece is not None}
        taken |= pieces
        wanted = {key for piece in pieces for key in store.wanted_by(piece)}
    return [store.member(piece) for piece in sorted(taken)]


def add_code(unit: Path, store: Path, lld: Path) -> None:
    try:
        members = _pieces_for(read_symbols(unit.read_bytes()), _Store(store))
    except (OSError, ValueError, TypeError, IndexError, struct.error) as error:
        raise UnusableCode(str(error)) from None
    if not members:
        return
    archive, whole = draft_of(unit), draft_of(unit)
    try:
        archive.write_bytes(b"".join([b"!<arch>\n", *members]))
        # The headers' static variables are set up before the unit's own, as without acceleration.
        outcome = capture([lld, "--relocatable", "--threads=1", "--whole-archive", archive, unit, "-o", whole])
        if outcome.status:
            raise UnusableCode(outcome.messages.strip())
        whole.replace(unit)
    finally:
        archive.unlink(missing_ok=True)
        whole.unlink(missing_ok=True)
