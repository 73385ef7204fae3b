"""The order of Windows' loader, for a desktop program in safe search mode."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from torchsmith.binary.loader.model import Place, Surroundings
from torchsmith.binary.model import Binary


def places(name: str, chain: Sequence[Binary], surroundings: Surroundings) -> Iterator[Place]:
    """The program's own folder counts, never that of the DLL that imports `name`."""
    program = chain[-1]
    folders = [(program.path.parent, f"beside {program.path.name}")]
    if windows := surroundings.system_root:
        system = "SysWOW64" if program.target.arch == "x86" else "System32"
        folders += [(folder, "Windows' own folder") for folder in (windows / system, windows / "System", windows)]
    folders += [(surroundings.current_folder, "the current folder")] if surroundings.current_folder else []
    folders += [(Path(folder), "PATH") for folder in surroundings.library_path]
    return (Place(in_any_case(folder, name), reason) for folder, reason in folders)


def in_any_case(folder: Path, name: str) -> Path:
    """For a Windows program's files on a system that tells the cases apart."""
    if os.name != "nt" and not os.path.exists(folder / name):
        with suppress(OSError):
            return next((path for path in folder.iterdir() if path.name.lower() == name.lower()), folder / name)
    return folder / name
