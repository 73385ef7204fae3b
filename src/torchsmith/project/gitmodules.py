"""Submodules as the files show them. It needs no git, so it serves for a tarball too."""

import re
from pathlib import Path

from torchsmith.system.files import read_if_present


def submodules_of(folder: Path) -> tuple[str, ...]:
    return tuple(re.findall(r"^\s*path\s*=\s*(.+?)\s*$", read_if_present(folder / ".gitmodules"), re.MULTILINE))


def has_files(folder: Path) -> bool:
    return any(inner.name != ".git" for inner in folder.glob("*"))
