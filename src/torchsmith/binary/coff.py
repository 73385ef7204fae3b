"""Facts from Windows' import libraries, static libraries and objects."""

import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchsmith.system.errors import DamagedFileError

_ARCHIVE_MAGIC = b"!<arch>\n"
_FIRST_MEMBER = len(_ARCHIVE_MAGIC) + 60
_CXX_RUNTIME = re.compile(rb'FAILIFMISMATCH:"?RuntimeLibrary=(M[DT]d?)_')
_C_RUNTIME = re.compile(rb'DEFAULTLIB:"?(?i:(msvcrtd?|libcmtd?))\b')
_FLAG_OF_C_RUNTIME = {"msvcrt": "MD", "msvcrtd": "MDd", "libcmt": "MT", "libcmtd": "MTd"}


@contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap | bytes]:
    if path.stat().st_size == 0:
        yield b""
        return
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def archive_symbols(path: Path) -> list[str]:
    """The names in a .lib file's own index, which is its first member."""
    with _mapped(path) as data:
        header = data[len(_ARCHIVE_MAGIC) : _FIRST_MEMBER]
        size = int(header[48:58]) if header[48:58].strip().isdigit() else -1
        if data[: len(_ARCHIVE_MAGIC)] != _ARCHIVE_MAGIC or not 4 <= size <= len(data) - _FIRST_MEMBER:
            raise DamagedFileError(f"{path} is truncated, or is not a .lib file", "Get the file again.")
        count = int.from_bytes(data[_FIRST_MEMBER : _FIRST_MEMBER + 4], "big")
        names = data[_FIRST_MEMBER + 4 + 4 * count : _FIRST_MEMBER + size]
    return names.decode(errors="replace").split("\0")[:count] if names else []


def runtimes_asked_by(path: Path) -> tuple[set[str], set[str]]:
    """The C runtimes (MD, MDd, MT, MTd) that a library's C++ objects insist on, and those that any object defaults to.

    Linker directives are plain text, so a search finds them without a walk over thousands of members.
    """
    with _mapped(path) as data:
        insisted = {name.decode() for name in _CXX_RUNTIME.findall(data)}
        return insisted, {_FLAG_OF_C_RUNTIME[name.decode().lower()] for name in _C_RUNTIME.findall(data)}
