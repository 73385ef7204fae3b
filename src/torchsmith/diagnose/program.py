"""A program or library with all that it loads, as the rules see it."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import msgspec

from torchsmith.binary.library import read_symbols
from torchsmith.binary.loader.model import Loaded, LoadMap, Surroundings
from torchsmith.binary.loader.system import is_part_of
from torchsmith.binary.loader.walk import load_map
from torchsmith.binary.model import Binary, Symbols, Wanted
from torchsmith.binary.versions import unmet_versions
from torchsmith.diagnose.advice import Advice
from torchsmith.diagnose.log.calls import file_name
from torchsmith.diagnose.log.undefined import Undefined
from torchsmith.diagnose.sdks import TORCH_LIBRARY, KnownSdks, sdk_around
from torchsmith.sdk.model import Sdk
from torchsmith.system.errors import DamagedFileError
from torchsmith.system.files import file_contains


class Unresolved(msgspec.Struct, frozen=True):
    importer: Loaded
    symbol: Wanted


class SymbolTables(dict[tuple[Path, str], Symbols]):
    """Read once, however many programs load the file."""

    def __missing__(self, key: tuple[Path, str]) -> Symbols:
        try:
            self[key] = read_symbols(*key)
        except DamagedFileError:
            self[key] = Symbols(frozenset(), (), is_complete=False)
        return self[key]


class Program:
    def __init__(
        self, root: Binary, surroundings: Surroundings, sdks: KnownSdks, advice: Advice, tables: SymbolTables
    ) -> None:
        self.root, self.sdks, self.advice, self._tables = root, sdks, advice, tables
        self.map: LoadMap = load_map(root, surroundings)
        self.name = root.path.name
        self.opener: Path | None = None
        """For a library: the program that opens it, whose own symbols it finds too."""
        self.system = root.target.system
        # An extension or a plug-in finds libtorch already loaded by whoever opens it.
        lacks_torch = any(TORCH_LIBRARY.fullmatch(one.name) for one in self.map.missing)
        host = root.kind == "library" and lacks_torch and (sdks.named or sdks.configured)
        if host and host.target == root.target:
            self.map = load_map(root, msgspec.structs.replace(surroundings, last_resort=host.runtime_dirs))

    def without_library_path(self) -> "Program":
        surroundings = msgspec.structs.replace(self.map.surroundings, library_path=(), preloaded=())
        return Program(self.root, surroundings, self.sdks, self.advice, self._tables)

    @cached_property
    def torch_files(self) -> list[Loaded]:
        return [one for one in self.map.files if TORCH_LIBRARY.fullmatch(one.path.name)]

    @property
    def uses_torch(self) -> bool:
        return bool(self.torch_files) or any(TORCH_LIBRARY.fullmatch(Path(one.name).name) for one in self.map.missing)

    @cached_property
    def embeds_torch(self) -> bool:
        """Linked statically. make, ctest and Python load no libtorch either, and merely start what failed."""
        return not self.uses_torch and file_contains(self.root.path, b"/c10/")

    @cached_property
    def sdk(self) -> Sdk | None:
        """The one whose libraries load, if they lie in one."""
        path = self.torch_files[0].path if self.torch_files else None
        # Debian's /lib is a link into /usr.
        return sdk_around(path.parent.resolve() / path.name) if path else None

    def symbols(self, path: Path) -> Symbols:
        return self._tables[path, self.root.target.arch]

    @cached_property
    def unresolved(self) -> list[Unresolved]:
        return [Unresolved(one, symbol) for one in self.map.files for symbol in self.unresolved_in(one)]

    def lacks_any(self, names: set[str]) -> bool:
        """The names are those of libraries, in lower case, of versions and of symbols."""
        if any(file_name(one.name).lower() in names for one in self.map.missing):
            return True
        has_version = any(tag in names for _, _, tag in unmet_versions(self.map))
        return has_version or (bool(names) and any(one.symbol.name in names for one in self.unresolved))

    def unresolved_in(self, importer: Loaded) -> Iterator[Wanted]:
        """Only those that no absent or unread library can be holding."""
        tables = [self.symbols(path) for path in (*(one.path for one in self.map.files), self.opener) if path]
        wanted = self.symbols(importer.path).wanted
        if self.system == "linux":
            if self.map.missing or not all(table.is_complete for table in tables):
                return
            absent = {symbol.name for symbol in wanted}.difference(*(table.defined for table in tables))
            unread = {one.name for one in self.map.assumed}
            # What a program takes from glibc or libstdc++ carries a version. A library may be linked without them.
            is_told = importer.binary.kind == "program" and importer.binary.versions_needed
            is_vague = any(not (is_told and is_part_of("linux", name)) for name in unread)
            for symbol in wanted:
                if symbol.name in absent and symbol.library not in unread:
                    undefined = Undefined(symbol.name)
                    if not is_vague or undefined.is_torchs or undefined.is_of_c_shim:
                        yield symbol
            return
        for symbol in wanted:
            if provider := self.map.providers.get((importer.path, symbol.library)):
                table = self.symbols(provider.path)
                if table.is_complete and symbol.name not in table.defined:
                    yield symbol


def why_loaded(loaded: Loaded) -> str:
    return f"{loaded.path} is loaded ({loaded.reason})" if loaded.reason else f"{loaded.path} is the file itself"
