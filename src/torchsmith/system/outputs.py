"""Writes to a path that the user names.

An earlier output of the same kind is replaced, a device or a pipe is written through, and anything else is refused.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from torchsmith.system.errors import TorchsmithError
from torchsmith.system.files import draft_of, remove_tree, write_if_changed

_TELLING_BYTES = 1 << 20


class OutputKind(NamedTuple):
    name: str
    """With its article, as in "a bundle"."""
    recognises: Callable[[Path], bool]
    """Gets a regular file that is not empty."""


def text_kind(name: str, start: str) -> OutputKind:
    """For text that begins with the pattern `start`."""

    def recognises(path: Path) -> bool:
        with path.open("rb") as stream:
            text = stream.read(_TELLING_BYTES).decode("utf-8-sig", "replace")
        # git may have changed the line ends.
        return bool(re.match(start, text.replace("\r\n", "\n")))

    return OutputKind(name, recognises)


def names_a_folder(typed: str) -> bool:
    """Takes the text, since a Path forgets a separator at its end."""
    return typed.endswith(("/", os.sep)) or os.path.isdir(typed)


def is_stream(path: Path) -> bool:
    """A disk's block device is none: it holds data that a write would destroy."""
    return path.is_char_device() or path.is_fifo()


def check_output(path: Path, kind: OutputKind) -> None:
    """An empty file, such as mktemp makes, has nothing to lose."""
    if is_stream(path) or not path.exists() or (path.is_file() and (not path.stat().st_size or kind.recognises(path))):
        return
    raise TorchsmithError(
        f"{path} exists, and is not {kind.name} that torchsmith wrote", "Name another path, or remove it yourself."
    )


def write_outputs(files: Mapping[Path, str] | Mapping[Path, bytes], kind: OutputKind) -> None:
    """If one of the files is refused, none is written."""
    for path in files:
        check_output(path, kind)
    for path, content in files.items():
        write_through(path, content)


def write_through(path: Path, content: str | bytes) -> None:
    """As `write_if_changed`, but a device or a pipe stays what it is."""
    if is_stream(path):
        with _opened_stream(path) as stream:
            stream.write(content.encode("utf-8", "surrogateescape") if isinstance(content, str) else content)
    else:
        write_if_changed(path, content)


@contextmanager
def drafted_output(path: Path, kind: OutputKind, draft: Path | None = None) -> Iterator[BinaryIO]:
    """For what is too large for memory. A file appears whole, by a rename of `draft`."""
    check_output(path, kind)
    if is_stream(path):
        with _opened_stream(path) as stream:
            yield stream
        return
    place = path.resolve()
    draft = draft or draft_of(place)
    try:
        with draft.open("wb") as stream:
            yield stream
        if place.is_file():
            shutil.copymode(place, draft)
        draft.replace(place)
    finally:
        remove_tree(draft)


@contextmanager
def _opened_stream(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("wb") as stream:
            yield stream
    except OSError as error:
        # A failed write names no file.
        error.filename = error.filename or str(path)
        raise
