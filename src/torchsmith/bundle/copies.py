"""The form that each file has in a bundle. Stripping libtorch takes a second, so the result is kept."""

import os
import posixpath
import shutil
from pathlib import Path, PurePosixPath

import msgspec

from torchsmith.binary.rewrite import elf, macho
from torchsmith.binary.rewrite.strip import can_be_stripped, strip
from torchsmith.bundle.archives import Member
from torchsmith.bundle.contents import Contents, Item
from torchsmith.bundle.policy import CXX_RUNTIME
from torchsmith.system.cache import hold, mark_of
from torchsmith.system.files import digest, draft_of, remove_tree, sha256_of
from torchsmith.system.home import cache_folder, load_record, locked, remembered, save_record, stamp
from torchsmith.system.report import Reporter

_WORTH_REMEMBERING = 1 << 22
_STAMP = "stamp.json"


class Copy(msgspec.Struct, frozen=True):
    item: Item
    file: Path
    """Has the bytes, and is not to be changed."""
    size: int
    sha256: str
    is_stripped: bool = False

    @property
    def mode(self) -> int:
        # Windows has no such bit to read.
        may_run = self.item.binary or (os.name != "nt" and self.item.source.stat().st_mode & 0o100)
        return 0o755 if may_run else 0o644

    @property
    def member(self) -> Member:
        return Member(self.item.path, self.file, self.mode, self.item.link)


class _Edits(msgspec.Struct, frozen=True):
    strip: bool = False
    search_folders: tuple[str, ...] = ()
    renamed: dict[str, str] = {}


def copy_of(item: Item, contents: Contents) -> Copy:
    if item.link:
        return Copy(item, item.source, 0, "")
    edits = _edits_for(item, contents)
    file = item.source if edits == _Edits() else _edited(item, edits)
    size = file.stat().st_size
    if size < _WORTH_REMEMBERING:
        return Copy(item, file, size, sha256_of(file), edits.strip)
    key = digest(str(file), stamp([file]), file.stat().st_ctime_ns)
    return Copy(item, file, size, remembered("hashes", key, str, lambda: sha256_of(file)), edits.strip)


def debug_name(item: Item) -> str:
    return f"{PurePosixPath(item.path).name}.debug"


def _edits_for(item: Item, contents: Contents) -> _Edits:
    binary = item.binary
    if binary is None or binary.target.system == "windows":
        return _Edits()
    if item.role == "system":
        # Debuggers and valgrind need the symbols of glibc's own files.
        return _Edits(PurePosixPath(item.path).name in CXX_RUNTIME and can_be_stripped(item.source))
    is_linux = binary.target.system == "linux"
    origin = "$ORIGIN" if is_linux else "@loader_path"
    # The loader looks in the program's folders for a library that is opened by its bare name.
    plugins = _plugin_folders(contents) if item.role == "program" else []
    ways = [posixpath.relpath(f"/{folder}", f"/{posixpath.dirname(item.path)}") for folder in ["lib", *plugins]]
    wanted = tuple(origin if way == "." else f"{origin}/{way}" for way in dict.fromkeys(ways))
    inside = {PurePosixPath(one.path).name for one in contents.items if one.path.startswith("lib/")}
    leaves = {name: PurePosixPath(name).name for name in (*binary.needed, *binary.optional)}
    renamed = {
        name: new
        for name, leaf in leaves.items()
        if leaf in inside and name not in contents.outside and name != (new := leaf if is_linux else f"@rpath/{leaf}")
    }
    is_stripped = is_linux and can_be_stripped(item.source)
    # A library that will do as it is stays as its maker shipped it. A RUNPATH yields to LD_LIBRARY_PATH, though.
    folders = [folder.replace("${ORIGIN}", origin).rstrip("/") for folder in binary.search_path]
    will_do = ways == ["."] and folders[:1] in ([], [origin]) and all(folder.startswith(origin) for folder in folders)
    must_relink = renamed or (binary.needed and not will_do) or (is_stripped and binary.has_runpath)
    return _Edits(is_stripped, wanted if must_relink else (), renamed)


def _plugin_folders(contents: Contents) -> list[str]:
    plugins = (one for one in contents.items if one.role == "included" and one.binary and one.binary.kind == "library")
    # An rpath cannot spell a folder with one of these signs.
    return [folder for folder in (posixpath.dirname(one.path) for one in plugins) if not {":", "$"} & set(folder)]


def _edited(item: Item, edits: _Edits) -> Path:
    folder = cache_folder("shipped") / digest(str(item.source), item.path, edits)
    hold(folder)
    file = folder / digest(stamp([item.source]), item.source.stat().st_ctime_ns)
    with locked(folder, f"another copy of {item.source.name}", Reporter()):
        if not file.is_file() or load_record(folder / _STAMP, str) != stamp([file]):
            for outdated in set(folder.iterdir()) - {mark_of(folder)}:
                remove_tree(outdated)
            _write_copy(item, edits, file)
            save_record(folder / _STAMP, stamp([file]))
    return file


def _write_copy(item: Item, edits: _Edits, file: Path) -> None:
    assert item.binary
    # Under its own name, which an error may have to tell.
    (draft := draft_of(file) / item.source.name).parent.mkdir()
    try:
        if edits.strip:
            strip(item.source, draft, debug_name(item))
        else:
            shutil.copyfile(item.source, draft)
        if edits.search_folders and item.binary.target.system == "linux":
            elf.relink(draft, edits.search_folders, may_inherit=item.binary.kind == "library")
        elif edits.search_folders:
            macho.relink(draft, edits.search_folders, edits.renamed)
        draft.replace(file)
    finally:
        shutil.rmtree(draft.parent)
