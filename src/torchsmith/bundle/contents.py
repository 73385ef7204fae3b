"""What goes into a bundle, and where. Nothing is written."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Literal

import msgspec

from torchsmith.binary.library import LOADABLE_FORMATS, format_of, read_binary
from torchsmith.binary.loader.by_name import opened_by, short_name
from torchsmith.binary.loader.model import Absent, LoadMap, Surroundings, surroundings_here
from torchsmith.binary.loader.system import VC_RUNTIME
from torchsmith.binary.loader.walk import load_map
from torchsmith.binary.model import Binary
from torchsmith.bundle.policy import stays_out, stays_out_of_an_image
from torchsmith.diagnose.files import BUNDLE_MANIFEST
from torchsmith.diagnose.files.aoti import Package, is_package, unpacked
from torchsmith.diagnose.sdks import TORCH_LIBRARY, sdk_around
from torchsmith.system.errors import DamagedFileError, TorchsmithError, UsageError
from torchsmith.system.files import absolute, is_draft
from torchsmith.system.target import Target, host_target, triple_of

MAX_INCLUDED_FILES = 200_000
# Control characters, and bytes that are not UTF-8.
_UNPORTABLE = re.compile(r"[\x00-\x1f\ud800-\udfff]")

Role = Literal["program", "library", "opened-by-name", "included", "licence", "system"]


class Item(msgspec.Struct, frozen=True):
    path: str
    """In the bundle, with forward slashes."""
    source: Path
    role: Role
    binary: Binary | None = None
    link: str = ""
    """For a library's second name: the file beside it that has its first."""
    package: Package | None = None
    """For a .pt2 file. Its libraries are no longer unpacked."""


class Search(msgspec.Struct, frozen=True):
    folders: tuple[Path, ...] = ()
    """Named by the user, so they come before the system's."""
    sysroot: Path | None = None
    excluded: tuple[str, ...] = ()
    """Patterns for the names of libraries that the user leaves to the target."""
    supply: Callable[[str], Path | None] = lambda name: None
    """Gives a library that the target is not trusted to have, where this machine has none for it either."""
    is_for_image: bool = False


class Contents(msgspec.Struct, frozen=True):
    items: tuple[Item, ...]
    """The program first."""
    outside: tuple[str, ...]
    """Left to the target."""
    missing: tuple[Absent, ...]

    @property
    def binaries(self) -> list[Binary]:
        packaged = (library for package in self.packages for library in package.libraries)
        return [*(item.binary for item in self.items if item.binary), *packaged]

    @property
    def packages(self) -> list[Package]:
        return [item.package for item in self.items if item.package]


def gather(program: Binary, included: dict[str, Path], search: Search, name: str = "") -> Contents:
    """An included program, library or .pt2 package brings the libraries that it needs too."""
    own = [Item(name or program.path.name, program.path, "program", program)]
    own += [Item(path, source, "included", _binary_for(program.target, source)) for path, source in included.items()]
    gathering = _Gathering(program.target, search)
    for item in own:
        if item.binary:
            gathering.take_needs(gathering.loads_of(item.binary))
    own = [gathering.with_package(item) if is_package(item.source) else item for item in own]
    gathering.take_companions()
    items = [own[0], *sorted([*own[1:], *gathering.items.values()], key=lambda item: item.path)]
    return Contents(_without_clashes(items), tuple(sorted(gathering.outside)), tuple(gathering.missing.values()))


def _binary_for(target: Target, path: Path) -> Binary | None:
    if format_of(path) not in LOADABLE_FORMATS:
        return None
    try:
        binary = read_binary(path, target.arch)
    except DamagedFileError:
        # Data may happen to start with MZ.
        return None
    return binary if binary.target == target and binary.kind != "object" else None


class _Gathering:
    def __init__(self, target: Target, search: Search) -> None:
        self.target, self.search = target, search
        self.items: dict[str, Item] = {}
        self.outside: set[str] = set()
        self.missing: dict[str, Absent] = {}
        self.folders = list(search.folders)

    def loads_of(self, binary: Binary, beside: Path | None = None) -> LoadMap:
        here = surroundings_here(self.target)
        is_cross = self.target.system == "linux" and self.target != host_target()
        debians = [Path("/usr/lib", triple_of(self.target)), Path("/usr", triple_of(self.target), "lib")]
        surroundings = Surroundings(
            system_root=self.search.sysroot or (here.system_root if self.target.system == "linux" else None),
            library_path=(*map(str, self.folders), *here.library_path),
            last_resort=((beside or binary.path).parent, *(debians if is_cross else ())),
        )
        return load_map(binary, surroundings)

    def with_package(self, item: Item) -> Item:
        with unpacked(item.source, self.target.arch) as package:
            # The check reports a library for another target.
            for library in (one for one in package.libraries if one.target == self.target):
                # The program's libtorch comes before the one that the model was exported with.
                yielding = msgspec.structs.replace(library, has_runpath=True)
                self.take_needs(self.loads_of(yielding, beside=item.source), package.folder)
        for name, absent in self.missing.items():
            if absent.importer.is_relative_to(package.folder):
                self.missing[name] = msgspec.structs.replace(absent, importer=item.source)
        return msgspec.structs.replace(item, package=package)

    def take_needs(self, loads: LoadMap, packaged: Path | None = None) -> None:
        """What lies in `packaged` is in the bundle already."""
        absent = {one.name: one for one in (*loads.missing, *loads.assumed)}
        pending = [loads.root]
        for importer in pending:
            for name in (*importer.needed, *importer.optional):
                provider = loads.providers.get((importer.path, name))
                found = provider.binary if provider else None
                if self._is_excluded(name):
                    self.outside.add(name)
                elif found and packaged and found.path.is_relative_to(packaged):
                    continue
                elif found and not self._stays_out(name, found.path):
                    pending += [found] if self._take(name, found, "library") else []
                elif name in self.outside or self._key(name) in self.items:
                    continue
                elif supplied := self.search.supply(name):
                    self._take(name, binary := read_binary(supplied), "library")
                    self.take_needs(self.loads_of(binary))
                elif self._stays_out(name, found.path if found else None) or VC_RUNTIME.fullmatch(name):
                    self.outside.add(name)
                elif name in importer.needed and name in absent:
                    self.missing.setdefault(name, absent[name])

    def take_companions(self) -> None:
        asked: set[str] = set()
        while openers := [item for key, item in self.items.items() if key not in asked]:
            asked.update(self.items)
            for opener in openers:
                for path in opened_by(opener.source, [opener.source.parent, *self.folders]):
                    self._take_companion(path)

    def _take_companion(self, path: Path) -> None:
        binary = _binary_for(self.target, path)
        # libcudnn_ops.so and libcudnn_ops.so.9.1.0 are both opened as libcudnn_ops.so.9.
        name = PurePosixPath(binary.own_name).name if binary else ""
        name = name if short_name(name) == short_name(path.name) else path.name
        is_loaded = any(
            item.role == "library" and short_name(key) == short_name(name) for key, item in self.items.items()
        )
        if binary and not is_loaded and not self._is_excluded(name):
            loads = self.loads_of(binary)
            # One that cannot load here, as for a network card's library, is not what the program uses.
            if all(self._stays_out(one.name, None) or self._key(one.name) in self.items for one in loads.missing):
                self._take(name, binary, "opened-by-name")
                self.take_needs(loads)

    def _take(self, name: str, binary: Binary, role: Role) -> bool:
        """False where the bundle has the file already."""
        if (key := self._key(name)) in self.items:
            return False
        same = (item for item in self.items.values() if not item.link and item.source.samefile(binary.path))
        first = next(same, None) if self.target.system != "windows" else None
        # Wine, and people, know a DLL by the case that its file has.
        path = binary.path.name if self.target.system == "windows" else f"lib/{PurePosixPath(name).name}"
        if first:
            self.items[key] = Item(path, binary.path, role, link=PurePosixPath(first.path).name)
            return False
        self.items[key] = Item(path, binary.path, role, binary)
        # What one file finds through the program's rpath, the next needs to find too.
        sdk = sdk_around(binary.path) if TORCH_LIBRARY.fullmatch(binary.path.name) else None
        self.folders = list(dict.fromkeys([*self.folders, binary.path.parent, *(sdk.runtime_dirs if sdk else ())]))
        return True

    def _key(self, name: str) -> str:
        return name.lower() if self.target.system == "windows" else PurePosixPath(name).name

    def _stays_out(self, name: str, found: Path | None) -> bool:
        plain = PurePosixPath(name).name if self.target.system == "linux" else name
        if self.search.is_for_image:
            return stays_out_of_an_image(plain, found, self.search.sysroot)
        return stays_out(self.target.system, plain, found, self.search.sysroot)

    def _is_excluded(self, name: str) -> bool:
        return any(PurePosixPath(self._key(name)).match(self._key(pattern)) for pattern in self.search.excluded)


def _without_clashes(items: Sequence[Item]) -> tuple[Item, ...]:
    by_path: dict[str, Item] = {}
    for item in items:
        if _UNPORTABLE.search(item.path):
            raise UsageError(f"{item.path!a} has a name that is not valid on other systems", "Rename it.")
        if not by_path.setdefault(item.path, item).source.samefile(item.source) or item.path == BUNDLE_MANIFEST:
            raise UsageError(f"{item.source} would take the place of the bundle's {item.path}", "Rename it.")
    folders = {str(folder) for path in by_path for folder in PurePosixPath(path).parents}
    for path in folders & by_path.keys():
        raise UsageError(f"{by_path[path].source} has the name of the bundle's folder {path}", "Rename it.")
    return tuple(by_path.values())


def included_files(paths: Sequence[Path], skipped: Sequence[Path] = (), base: Path = Path()) -> dict[str, Path]:
    """A path below the current folder keeps its place, so that the program finds it as before. Others go on top."""
    files: dict[str, Path] = {}
    outputs = list(filter(os.path.exists, skipped))
    for path in paths:
        if not (top := absolute(base / path)).exists():
            raise TorchsmithError(f"{path} does not exist", "--include takes a file or a folder.")
        is_below = not path.anchor and ".." not in path.parts
        place = path if is_below else Path(top.name)
        for source in _files_in(top, outputs, ()):
            inside = (place / source.relative_to(top)).as_posix()
            if files.setdefault(inside, source) != source:
                raise UsageError(f"both {files[inside]} and {source} would be {inside}", "Rename one of them.")
            if len(files) > MAX_INCLUDED_FILES:
                raise UsageError(f"--include names over {MAX_INCLUDED_FILES:,} files", "Name a smaller folder.")
    return files


def _files_in(path: Path, skipped: Sequence[Path], above: tuple[Path, ...]) -> Iterator[Path]:
    """Links are followed, since what they lead to will not be on the target."""
    if above and (
        path.name == ".git" or is_draft(path) or any(path.exists() and path.samefile(one) for one in skipped)
    ):
        return
    if path.is_file():
        yield path
    elif not path.is_dir() or path.resolve() in above:
        raise TorchsmithError(f"{path} is neither a file nor a folder that can be copied", "Move it away.")
    else:
        for name in sorted(os.listdir(path)):  # noqa: PTH208 (sorts as text on every system)
            yield from _files_in(path / name, skipped, (*above, path.resolve()))
