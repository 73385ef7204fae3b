"""Puts a finished bundle where it was asked for. Only what an earlier bundle put there is ever replaced."""

import filecmp
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from torchsmith.bundle.archives import Member, holds_a_bundle, is_archive_name
from torchsmith.bundle.contents import MANIFEST
from torchsmith.bundle.manifest import paths_in
from torchsmith.system.errors import TorchsmithError, UsageError
from torchsmith.system.files import read_bytes
from torchsmith.system.windows import make_way

_OTHER_ARCHIVES = (".tar", ".gz", ".xz", ".bz2", ".zst", ".7z", ".rar")
_LARGEST_MANIFEST = 1 << 28


def earlier_files(output: Path) -> Sequence[str]:
    """Those of the bundle that is there now. Anything else that is there is refused."""
    if not is_archive_name(output) and output.suffix.lower() in _OTHER_ARCHIVES:
        raise UsageError(f"{output.name} is a kind of archive that torchsmith does not write", "Use .tar.gz or .zip.")
    if not os.path.lexists(output):
        return ()
    if is_archive_name(output):
        paths: Sequence[str] | None = () if output.is_file() and holds_a_bundle(output) else None
    elif (output / MANIFEST).is_file():
        paths = paths_in(read_bytes(output / MANIFEST, _LARGEST_MANIFEST))
    else:
        paths = () if output.is_dir() and not any(output.iterdir()) else None
    if paths is None:
        raise TorchsmithError(f"{output} exists, and is not a bundle", "Give -o a new name, or remove it yourself.")
    return paths


def write_folder(members: Iterable[Member], folder: Path) -> None:
    for member in members:
        (path := folder / member.path).parent.mkdir(parents=True, exist_ok=True)
        if member.link and os.name != "nt":
            path.symlink_to(member.link)
            continue
        if isinstance(member.content, bytes):
            path.write_bytes(member.content)
        else:
            shutil.copyfile(member.content, path)
        path.chmod(member.mode)


def place_folder(draft: Path, paths: Sequence[str], output: Path) -> None:
    """What the program or the user has added to an earlier bundle stays."""
    earlier = set(earlier_files(output))
    if not output.exists():
        draft.rename(output)
        return
    for path in sorted(set(paths) - earlier):
        there = output / path
        if os.path.lexists(there) and not (there.is_file() and filecmp.cmp(there, draft / path, shallow=False)):
            raise TorchsmithError(f"{there} is no part of the bundle that is there", "Move it away, or remove it.")
    for path in sorted(earlier - set(paths)):
        _remove(output, path)
    for path in [*paths, MANIFEST]:
        (output / path).parent.mkdir(parents=True, exist_ok=True)
        make_way(output / path)
        (draft / path).replace(output / path)


def _remove(output: Path, path: str) -> None:
    # A folder of the bundle may have been replaced by a link to the user's own data.
    if (output / path).parent.resolve() == output.resolve() / PurePosixPath(path).parent:
        with suppress(OSError):
            (output / path).unlink()
            for folder in PurePosixPath(path).parents[:-1]:
                (output / folder).rmdir()
