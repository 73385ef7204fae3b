"""A binary's bytes, with bounds checks. A reader raises ValueError, and the caller gets DamagedFileError."""

import mmap
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torchsmith.system.errors import DamagedFileError

Data = mmap.mmap | bytes
_LONGEST_NAME = 1 << 16


@contextmanager
def mapped(path: Path) -> Iterator[Data]:
    try:
        if path.stat().st_size == 0:
            yield b""
            return
        with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield data
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise DamagedFileError(f"{path} is truncated or damaged ({error})", "Get the file again.") from None


def part(data: Data, start: int, size: int) -> bytes:
    if start + size > len(data):
        raise ValueError("a table ends after the end of the file")
    return data[start : start + size]


def text_at(data: Data, start: int) -> str:
    end = data.find(b"\0", start, start + _LONGEST_NAME)
    if end < 0:
        raise ValueError("a name has no end")
    return data[start:end].decode(errors="surrogateescape")


def overwrite(path: Path, writes: Iterable[tuple[int, bytes]]) -> None:
    with path.open("r+b") as stream:
        for at, content in writes:
            stream.seek(at)
            stream.write(content)
