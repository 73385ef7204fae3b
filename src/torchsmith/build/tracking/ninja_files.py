"""What Ninja knows of a build: its edges, the outputs that it has built, and the headers of each."""

import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from torchsmith.system.files import write_if_changed
from torchsmith.system.process import capture
from torchsmith.toolchain.bundled import build_tool

_EDGE = re.compile(r"^build ((?:[^$:\n]|\$.)+): *(\S+)(.*)((?:\n +\S.*)*)", re.MULTILINE)
_VARIABLE = re.compile(r"^ *(\w+) = (.*)", re.MULTILINE)
_WORD = re.compile(r"(?:[^$ ]|\$.)+")
_ESCAPE = re.compile(r"\$(?:\{\w+\}|([ :$]))")
_NO_BUILD_STEP = ("phony", "RERUN_CMAKE", "VERIFY_GLOBS", "CLEAN", "HELP")
_MOST_NAMED_OUTPUTS = 50


class Edge(NamedTuple):
    inputs: tuple[str, ...]
    """Without those that only order the build."""
    variables: dict[str, str]


def full_path(folder: Path, name: str) -> str:
    return os.path.normpath(os.path.join(folder, name))


def read_edges(folder: Path) -> dict[str, Edge]:
    """By the full path of each output. For the build.ninja that torchsmith or CMake has written."""
    text = (folder / "build.ninja").read_text(encoding="utf-8", errors="surrogateescape")

    def paths(listed: str) -> tuple[str, ...]:
        return tuple(full_path(folder, _unescaped(name)) for name in _WORD.findall(listed) if name != "|")

    edges: dict[str, Edge] = {}
    for outputs, rule, inputs, variables in _EDGE.findall(text):
        if rule not in _NO_BUILD_STEP:
            values = {name: _unescaped(value) for name, value in _VARIABLE.findall(variables)}
            edges |= dict.fromkeys(paths(outputs), Edge(paths(inputs.partition(" ||")[0]), values))
    return edges


def read_commands(folder: Path) -> dict[str, str]:
    """By the full path of each step's first output, and with the text of response files in place of their names."""
    listing = capture([build_tool("ninja"), "-C", folder, "-t", "compdb", "-x"]).stdout
    steps = json.loads(listing.decode(errors="surrogateescape"))
    return {full_path(folder, one["output"]): one["command"] for one in steps}


def _unescaped(text: str) -> str:
    """The one variable in CMake's paths is the build folder, where a relative path starts anyway."""
    return _ESCAPE.sub(lambda found: found[1] or "", text) if "$" in text else text


def _log_lines(folder: Path) -> Iterator[tuple[str, bytes]]:
    """Each with the name of its output, if it has one."""
    log = folder / ".ninja_log"
    for line in log.read_bytes().splitlines(keepends=True) if log.is_file() else ():
        fields = line.split(b"\t")
        yield _decoded(b"\t".join(fields[3:-1])), line


def read_log(folder: Path) -> dict[str, bytes]:
    """For each output that Ninja has built, by Ninja's name for it, a line that changes when it is built again."""
    return {name: line for name, line in _log_lines(folder) if name}


def mark_dirty(folder: Path, names: Collection[str]) -> None:
    """Ninja builds an output that is not in its log. No file is deleted, since one may lie among the sources."""
    if names:
        kept = [line for name, line in _log_lines(folder) if name not in names]
        write_if_changed(folder / ".ninja_log", b"".join(kept))


def read_headers(folder: Path, names: Collection[str]) -> dict[str, list[str]]:
    """What the compiler said that it read, as it spelt them, for each of these outputs that came from a compiler."""
    if not names:
        return {}
    # A command line has a limit. With no name, Ninja lists them all.
    named = names if len(names) <= _MOST_NAMED_OUTPUTS else ()
    listing = capture([build_tool("ninja"), "-C", folder, "-t", "deps", *named]).stdout
    headers = {}
    for block in _decoded(listing).replace("\r\n", "\n").split("\n\n"):
        heading, *files = block.rstrip("\n").split("\n    ")
        name, has_any, _ = heading.rpartition("\n")[2].partition(": #deps ")
        if has_any and name in names:
            headers[name] = files
    return headers


def _decoded(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")
