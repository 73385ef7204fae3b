"""What a binary says about itself, in the same terms on every platform."""

from pathlib import Path
from typing import Literal

import msgspec

from torchsmith.system.target import Target


class Binary(msgspec.Struct, frozen=True):
    path: Path
    target: Target
    needed: tuple[str, ...]
    search_path: tuple[str, ...] = ()
    """The folders that the file itself names for the loader, with $ORIGIN or @loader_path not yet replaced."""
    kind: Literal["program", "library", "object"] = "library"
    own_name: str = ""
    """Its SONAME or install name."""
    optional: tuple[str, ...] = ()
    """Delay-loaded DLLs and weak dylibs: the program starts without them."""
    has_runpath: bool = False
    """Whether `search_path` is a RUNPATH, which serves this file alone and yields to LD_LIBRARY_PATH."""
    skips_system_folders: bool = False
    interpreter: str = ""
    versions_needed: dict[str, tuple[str, ...]] = {}
    """For each library, tags such as GLIBC_2.28."""
    versions_defined: tuple[str, ...] = ()
    has_executable_stack: bool = False
    static_tls_bytes: int = 0
    """Thread-local data that must fit into the reserve that the loader makes as the program starts."""
    linker_version: tuple[int, ...] = ()
    oldest_system: tuple[int, ...] = ()
    """The macOS release that it was built for."""


class Wanted(msgspec.Struct, frozen=True):
    name: str
    library: str = ""
    """Where the file says that it is: always for PE and Mach-O, and for a versioned symbol of ELF."""
    version: str = ""


class Symbols(msgspec.Struct, frozen=True):
    defined: frozenset[str]
    wanted: tuple[Wanted, ...]
    """Without the weak ones, which may stay unresolved."""
    is_complete: bool = True
    """False where the file passes on another's symbols, or its tables were stripped."""
