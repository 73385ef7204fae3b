"""Code that was compiled ahead, and how a unit's object gets the part of it that it calls.

The object is then whole, as after a plain compile: any linker takes it, and it needs nothing from the cache.
"""

import hashlib
import mmap
import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path

from torchsmith.binary.rewrite.objects import LOCAL, Symbol
from torchsmith.system.files import draft_of, write_if_changed
from torchsmith.system.process import capture

CODE_FLAGS = ("-fPIC", "-ffunction-sections", "-fdata-sections")
"""What is compiled ahead may end up in a program or in a shared library."""

_SIZES = struct.Struct("=8Q")


class UnusableCode(Exception):
    pass


def name_key(name: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest())


def store_code(compiled: Path, store: Path) -> None:
    """Turns an object into six tables and a row of archive members, which a compile reads without parsing."""
    from torchsmith.binary.rewrite.pieces import cut_into_pieces

    try:
        pieces = list(cut_into_pieces(compiled.read_bytes(), store.parent.name[-16:]))
    except ValueError as error:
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


def _resolve(symbols: Sequence[Symbol], stores: Sequence[_Store]) -> tuple[list[memoryview], set[int]]:
    """The pieces that an object needs, and the keys of the names that it then still lacks."""
    shared = [(name_key(symbol.name), symbol.section) for symbol in symbols if symbol.binding != LOCAL]
    settled = {key for key, section in shared if section}
    taken = {store: set(store.at_start) for store in stores}
    wanted = {key for key, section in shared if not section}
    wanted.update(key for store in stores for piece in store.at_start for key in store.wanted_by(piece))
    lacking = set()
    while wanted := wanted - settled:
        settled |= wanted
        asked, wanted = wanted, set()
        for key in asked:
            for store in stores:
                if (piece := store.piece_with(key)) is not None:
                    taken[store].add(piece)
                    wanted.update(store.wanted_by(piece))
                    break
            else:
                lacking.add(key)
    return [store.member(piece) for store in stores for piece in sorted(taken[store])], lacking


def left_to_the_linker(symbols: Sequence[Symbol], stores: Sequence[Path]) -> set[int]:
    return _resolve(symbols, list(map(_Store, stores)))[1]


def called_by(stores: Sequence[Path]) -> set[int]:
    return {key for store in map(_Store, stores) for key in store.wants}


def add_code(unit: Path, symbols: Sequence[Symbol], stores: Sequence[Path], lld: Path) -> None:
    """`symbols` are those of the object `unit`."""
    if not stores:
        return
    try:
        members = _resolve(symbols, list(map(_Store, stores)))[0]
    except (OSError, ValueError, TypeError, IndexError, struct.error) as error:
        raise UnusableCode(str(error)) from None
    if not members:
        return
    archive, whole = draft_of(unit), draft_of(unit)
    try:
        archive.write_bytes(b"".join([b"!<arch>\n", *members]))
        # The headers' static variables are set up before the unit's own, as in a plain compile.
        outcome = capture([lld, "--relocatable", "--threads=1", "--whole-archive", archive, unit, "-o", whole])
        if outcome.status:
            raise UnusableCode(outcome.messages.strip())
        whole.replace(unit)
    finally:
        archive.unlink(missing_ok=True)
        whole.unlink(missing_ok=True)
