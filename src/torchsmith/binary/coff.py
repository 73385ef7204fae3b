"""Facts from Windows' import libraries, static libraries and objects."""

import re
from pathlib import Path

import msgspec

from torchsmith.binary import archive
from torchsmith.binary.raw import mapped

MACHINES = {0x8664: "x86_64", 0xAA64: "aarch64", 0x14C: "x86"}

# Objects made with /bigobj or /GL, and the members of an import library, start with this.
_LONG_HEADER = b"\0\0\xff\xff"
_MUST_MATCH = re.compile(rb'FAILIFMISMATCH:\\?"?(\w+)=([\w.-]+)')
_DEFAULT_LIBRARY = re.compile(rb'DEFAULTLIB:"?([\w.+-]+)')
_FLAG_OF_C_RUNTIME = {"msvcrt": "MD", "msvcrtd": "MDd", "libcmt": "MT", "libcmtd": "MTd"}


class Directives(msgspec.Struct, frozen=True):
    """What objects tell the linker."""

    must_match: dict[str, set[str]]
    default_libraries: set[str]
    """In lower case, without .lib."""

    @property
    def insisted_runtimes(self) -> set[str]:
        """MD, MDd, MT or MTd. Only C++ objects insist."""
        return {value.partition("_")[0] for value in self.must_match.get("RuntimeLibrary", ())}

    @property
    def default_runtimes(self) -> set[str]:
        return {flag for name, flag in _FLAG_OF_C_RUNTIME.items() if name in self.default_libraries}


def object_arch(start: bytes) -> str | None:
    """None for what is no COFF object. The format has no magic number, but an object has no optional header."""
    if start.startswith(_LONG_HEADER):
        return MACHINES.get(int.from_bytes(start[6:8], "little"))
    return MACHINES.get(int.from_bytes(start[:2], "little")) if start[16:18] == b"\0\0" else None


def archive_symbols(path: Path) -> list[str]:
    with mapped(path) as data:
        if len(data) <= len(archive.MAGIC):
            raise ValueError("it has no index")
        return archive.indexed_symbols(data)


def read_directives(path: Path) -> Directives:
    """Directives are plain text, so a search finds them without a walk over thousands of members."""
    must_match: dict[str, set[str]] = {}
    with mapped(path) as data:
        for key, value in set(_MUST_MATCH.findall(data)):
            must_match.setdefault(key.decode(), set()).add(value.decode())
        names = {name.decode().lower().removesuffix(".lib") for name in _DEFAULT_LIBRARY.findall(data)}
    return Directives(must_match, names)


def runtimes_asked_by(path: Path) -> tuple[set[str], set[str]]:
    """The C runtimes that a library's C++ objects insist on, and those that any object defaults to."""
    directives = read_directives(path)
    return directives.insisted_runtimes, directives.default_runtimes
