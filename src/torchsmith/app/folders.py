"""Where builds are kept: in the cache, one folder for each configuration, never beside the sources."""

import re
import shutil
from pathlib import Path

from torchsmith.system.errors import TorchsmithError
from torchsmith.system.files import absolute, digest
from torchsmith.system.home import cache_folder, is_locked
from torchsmith.system.windows import unlimited

OWN_FILES = "torchsmith-files"
"""The folder that marks a CMake build folder as torchsmith's."""


def builds_of(folder: Path) -> Path:
    return cache_folder("builds") / f"{_plain(folder.name)}-{digest(str(folder.resolve()))[:8]}"


def build_folder(source_folder: Path, name: str, *configuration: object) -> Path:
    return builds_of(source_folder) / f"{_plain(name)}-{digest(*configuration)[:8]}"


def lock_of(project_build: Path) -> Path:
    """In the cache, since the build may be in a folder of the user's."""
    return cache_folder("locks") / digest(str(project_build))


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", name)[:24]


def check_is_ours(folder: Path) -> None:
    if folder.is_relative_to(cache_folder("builds")) or not folder.exists():
        return
    if not (folder / OWN_FILES).is_dir() and (folder.is_file() or any(folder.iterdir())):
        raise TorchsmithError(
            f"{folder} exists, and is not a build folder that torchsmith made", "Name a new or empty folder with -o."
        )


def clean(folder: Path, output: Path | None, *, dry_run: bool) -> list[Path]:
    """Removes the builds of a project, or of the loose sources in a folder. Returns what went."""
    if not folder.exists():
        raise TorchsmithError(f"{folder} does not exist", "Name the folder that holds the project or the sources.")
    doomed = [builds_of(absolute(folder if folder.is_dir() else folder.parent))]
    if output:
        check_is_ours(output)
        doomed = [absolute(output)]
    doomed = [path for path in doomed if path.is_dir()]
    for path in [] if dry_run else doomed:
        for configuration in [path] if output else list(filter(Path.is_dir, path.iterdir())):
            if is_locked(configuration) or is_locked(lock_of(configuration)):
                raise TorchsmithError(f"a build is running in {configuration}", "Let it end, or end it, and try again.")
        shutil.rmtree(unlimited(path))
    return doomed
