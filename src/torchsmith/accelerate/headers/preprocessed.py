"""Runs the preprocessor and reads its output: which file each piece of text came from, and the macros that it sets."""

import codecs
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import msgspec

from torchsmith.system.process import capture, capture_until
from torchsmith.toolchain.command import fitted
from torchsmith.toolchain.compiler import Compiler

_MARKER = re.compile(rb'\n[ \t]*#(?:line)? (\d+) "((?:[^"\\\n]|\\.)*)"([ \d]*)(?=\r?\n)')
_MACRO = re.compile(rb"^[ \t]*#[ \t]*(define|undef)[ \t]+(\w+)(.*?)\s*?$", re.MULTILINE)
_CODE = re.compile(rb"^[ \t]*[^#\s]", re.MULTILINE)
_STRING_OR_COMMENT = re.compile(rb'"(?:[^"\\\n]|\\.)*"|//.*|/\*.*?\*/')
_IDENTIFIER = re.compile(rb"\b[A-Za-z_]\w*")
_CONDITION = re.compile(rb"^[ \t]*#[ \t]*(?:el)?if(?:n?def)?\b((?:.*\\\r?\n)*.*)", re.MULTILINE)
_INCLUDE = re.compile(rb'(?:#[ \t]*include\w*[ \t]*|__has_include\w*[ \t]*\([ \t]*)[<"]([^<>"\n]+)[>"]')
QUOTED_INCLUDE = re.compile(rb'#[ \t]*include[ \t]*"([^"\n]+)"')


class Segment(msgspec.Struct, frozen=True):
    path: str
    """Absolute, or a name such as <built-in>."""
    line: int
    is_system: bool
    text: bytes

    @property
    def is_file(self) -> bool:
        return not self.path.startswith("<")

    @property
    def last_line(self) -> int:
        return self.line + self.text.count(b"\n")

    @property
    def has_code(self) -> bool:
        return bool(_CODE.search(self.text))

    @property
    def code(self) -> bytes:
        """Its text without the definitions of macros."""
        return _MACRO.sub(b"", self.text)

    def macro_changes(self) -> Iterator[tuple[str, str | None]]:
        """Each name with all that follows it, or with None for #undef."""
        for directive, name, rest in _MACRO.findall(self.text):
            yield name.decode(), rest.decode(errors="replace").rstrip() if directive == b"define" else None


def preprocess(
    compiler: Compiler,
    flags: Sequence[str],
    source: str,
    until: bytes = b"",
    *,
    with_macros: bool = True,
    language: str = "c++",
) -> tuple[list[Segment], str]:
    """The segments as far as the preprocessor came, or up to `until`, and its messages if it failed."""
    if compiler.speaks_msvc:
        # Without a warning level for them, cl ignores the folders of /external:I.
        how, show_macros = ["/nologo", "/external:W0", "/E", f"/Tp{source}"], "/d1PP"
    else:
        how, show_macros = ["-E", "-x", language, source], "-dD"
    if with_macros:
        how.insert(0, show_macros)
    with fitted(compiler, [*flags, "-w", *how]) as arguments:
        argv = [*compiler.argv, *arguments]
        outcome = capture_until(argv, until) if until else capture(argv)
    # cl does not mark system headers.
    system_dirs = compiler.include_dirs if compiler.family == "msvc" else ()
    return split_segments(outcome.stdout, system_dirs), (outcome.messages or "failed") if outcome.status else ""


def split_segments(output: bytes, system_dirs: Sequence[str] = ()) -> list[Segment]:
    system_prefixes = tuple(folder + os.sep for folder in system_dirs)
    pieces = _MARKER.split(b"\n" + output + b"\n")
    # GCC also flags a line of the user's as "system" where it expands a system macro, so only a file's entry counts.
    is_system: dict[str, bool] = {}
    segments = []
    for line, name, flags, text in zip(pieces[1::4], pieces[2::4], pieces[3::4], pieces[4::4], strict=True):
        path = path_of(name)
        is_system.setdefault(path, b"3" in flags or path.startswith(system_prefixes))
        segments.append(Segment(path, int(line), is_system[path], text.partition(b"\n")[2]))
    return segments


@cache
def path_of(escaped: bytes) -> str:
    name = codecs.escape_decode(escaped)[0].decode(errors="surrogateescape")
    return name if name.startswith("<") else in_real_folder(name)


def in_real_folder(name: str) -> str:
    # Only realpath is right for /lib/gcc/12/../../include where /lib is a link, but it is slow for thousands of files.
    folder, file = os.path.split(name)
    return os.path.join(real_folder(folder), file)  # noqa: PTH118


@cache
def real_folder(folder: str) -> str:
    return os.path.realpath(folder)


def forget_folders() -> None:
    """After a change of the current folder, where a relative path starts."""
    path_of.cache_clear()
    real_folder.cache_clear()


def identifiers_in(text: bytes) -> set[str]:
    return {name.decode() for name in set(_IDENTIFIER.findall(_STRING_OR_COMMENT.sub(b" ", text)))}


def conditions_in(source: bytes) -> bytes:
    """The text of the #if lines, which the preprocessor's output no longer has."""
    return b"\n".join(_CONDITION.findall(source))


def includes_in(source: bytes, folder: Path) -> set[str]:
    """The names that a file in `folder` has the include path searched for. A quoted one is first looked for there."""

    def unless_beside(found: re.Match[bytes]) -> bytes:
        return b"" if (folder / found[1].decode(errors="replace")).is_file() else found[0]

    return {name.decode(errors="replace") for name in _INCLUDE.findall(QUOTED_INCLUDE.sub(unless_beside, source))}


def read_source(path: str) -> bytes:
    """Empty for a name that a #line directive made up."""
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""
