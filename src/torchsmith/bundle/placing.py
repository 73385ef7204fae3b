"""Puts a finished bundle where it was asked for. Only what an earlier bundle put there is ever replaced."""

import filecmp
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from torchsmith.binary.library import format_of
from torchsmith.bundle.archives import BUNDLE_ARCHIVE, Member, is_image, is_packed
from torchsmith.bundle.manifest import Listed, files_in
from torchsmith.diagnose.files import BUNDLE_MANIFEST
from torchsmith.system.errors import TorchsmithError, UsageError
from torchsmith.system.exchange import out_of_sight
from torchsmith.system.files import digest, draft_of, is_draft, read_bytes, remove_drafts_of, sha256_of
from torchsmith.system.outputs import check_output, is_stream
from torchsmith.system.windows import make_way

_OTHER_ARCHIVES = (".tar", ".gz", ".xz", ".bz2", ".zst", ".7z", ".rar")
_LARGEST_MANIFEST = 1 << 28


def earlier_files(output: Path) -> Sequence[Listed]:
    """Those of the bundle that is there now. Anything else that is there is refused."""
    if is_packed(output) and ".oci" in map(str.lower, output.suffixes[-3:]) and not is_image(output):
        raise _unknown_archive(output)
    if is_packed(output):
        check_output(output, BUNDLE_ARCHIVE)
        return ()
    if output.suffix.lower() in _OTHER_ARCHIVES:
        raise _unknown_archive(output)
    if not os.path.lexists(output):
        return ()
    if (output / BUNDLE_MANIFEST).is_file():
        files = files_in(read_bytes(output / BUNDLE_MANIFEST, _LARGEST_MANIFEST))
    else:
        # A run that was killed leaves its draft.
        files = () if output.is_dir() and all(map(is_draft, output.iterdir())) else None
    if files is None:
        raise TorchsmithError(f"{output} exists, and is not a bundle", "Give -o a new name, or remove it yourself.")
    return files


def _unknown_archive(output: Path) -> UsageError:
    cause = f"{output.name} is a kind of archive that torchsmith does not write"
    return UsageError(cause, "Use .tar.gz, .tar.zst or .zip, or .oci.tar for a container image.")


def writable_folder_of(path: Path) -> Path:
    """`path` if it is a folder, or else the nearest above it that exists."""
    folder = path if path.is_dir() else next(filter(os.path.lexists, path.parents))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        cause = "you may not write to" if folder.is_dir() else "a file has the name of"
        raise TorchsmithError(f"cannot write {path}: {cause} {folder}", "Name another place.")
    return folder


def scratch_for(output: Path) -> Path:
    """On the disk of `output`, which may be a mounted volume, so that each file gets there by a rename.

    What a killed run left for this output is removed, so the caller must be its sole writer.
    """
    if is_stream(output):
        return draft_of(Path(tempfile.gettempdir(), "torchsmith-bundle"))
    output = output.resolve()
    name = f"bundle-{digest(output)}"
    for place in (output, output / name, next(filter(os.path.isdir, output.parents)) / name):
        remove_drafts_of(place)
    return draft_of(writable_folder_of(output) / name)


def write_folder(members: Iterable[Member], folder: Path) -> None:
    for member in members:
        (path := folder / member.path).parent.mkdir(parents=True, exist_ok=True)
        if member.is_folder:
            path.mkdir(exist_ok=True)
            continue
        if member.link and os.name != "nt":
            path.symlink_to(member.link)
            continue
        if isinstance(member.content, bytes):
            path.write_bytes(member.content)
        else:
            shutil.copyfile(member.content, path)
        path.chmod(member.mode)


def place_folder(draft: Path, paths: Sequence[str], output: Path) -> None:
    """What the program or the user has added to an earlier bundle, or changed in it, stays."""
    listed = {file.path: file for file in earlier_files(output) if not _is_behind_a_link(output, file.path)}
    if not output.exists():
        draft.rename(output)
        return
    replaceable = {path for path, file in listed.items() if _is_as_bundled(output / path, file)}
    taken = {path for path in paths if path not in replaceable and os.path.lexists(output / path)}
    for path in sorted(taken):
        there = output / path
        if not (there.is_file() and filecmp.cmp(there, draft / path, shallow=False)):
            cause = "has changed since it was bundled" if path in listed else "is no part of the bundle that is there"
            raise TorchsmithError(f"{there} {cause}", "Move it away, or remove it.")
    with out_of_sight(output) as folder:
        draft = folder / draft.relative_to(output) if draft.is_relative_to(output) else draft
        # The old files go, then comes the manifest, then the new files: after a kill, it is true of all that is there.
        for path in sorted(replaceable):
            _remove(folder, path)
        for path in [BUNDLE_MANIFEST, *(path for path in paths if path not in taken)]:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).replace(folder / path)


def _is_as_bundled(there: Path, file: Listed) -> bool:
    if there.is_symlink():
        return there.readlink().as_posix() == file.link
    if not there.is_file():
        return False
    if file.link:
        # On Windows a link was written as a copy.
        target = there.parent / file.link
        return target.is_file() and filecmp.cmp(there, target, shallow=False)
    # codesign changes every Mach-O file of a bundle that is to be notarised.
    return sha256_of(there) == file.sha256 or (file.role != "included" and format_of(there) == "mach-o")


def _is_behind_a_link(output: Path, path: str) -> bool:
    """A folder of the bundle may have been replaced by a link to the user's own data."""
    return any((output / folder).is_symlink() for folder in PurePosixPath(path).parents[:-1])


def _remove(output: Path, path: str) -> None:
    make_way(output / path)
    (output / path).unlink(missing_ok=True)
    with suppress(OSError):
        for folder in PurePosixPath(path).parents[:-1]:
            (output / folder).rmdir()
