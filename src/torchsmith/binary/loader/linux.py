"""The order of glibc's ld.so."""

import re
import struct
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from torchsmith.binary.loader.model import Place, Surroundings
from torchsmith.binary.model import Binary
from torchsmith.binary.raw import mapped, part, text_at
from torchsmith.system.errors import DamagedFileError
from torchsmith.system.target import triple_of

_TOKEN = re.compile(r"\$(?:\{(ORIGIN|LIB|PLATFORM)\}|(ORIGIN|LIB|PLATFORM)(?!\w))")
_CACHE_MAGIC = b"glibc-ld.so.cache1.1"


def places(name: str, chain: Sequence[Binary], surroundings: Surroundings) -> Iterator[Place]:
    """`chain` is the importer, the file that brought that one in, and so on up to the program."""
    importer, program = chain[0], chain[-1]

    def expanded(text: str, owner: Binary) -> Path:
        # The kernel tells ld.so where the program really is. A library keeps the name that it was found by.
        origin = (owner.path.resolve() if owner.kind == "program" else owner.path).parent
        tokens = {"ORIGIN": str(origin), "LIB": _lib(owner, surroundings), "PLATFORM": owner.target.arch}
        return (surroundings.current_folder or Path()) / _TOKEN.sub(lambda found: tokens[found[1] or found[2]], text)

    if "/" in name:
        yield Place(expanded(name, importer), "named by its path")
        return
    for owner in () if importer.has_runpath else chain:
        for folder in () if owner.has_runpath else owner.search_path:
            yield Place(expanded(folder, owner) / name, f"RPATH of {owner.path.name}")
    yield from (Place(expanded(folder, program) / name, "LD_LIBRARY_PATH") for folder in surroundings.library_path)
    for folder in importer.search_path if importer.has_runpath else ():
        yield Place(expanded(folder, importer) / name, f"RUNPATH of {importer.path.name}")
    if root := surroundings.system_root:
        folders = system_folders(importer, root)
        for path in _cached(root).get(name, ()):
            if not importer.skips_system_folders or path.parent not in folders:
                yield Place(path, "ld.so.cache")
        yield from (Place(folder / name, "a system folder") for folder in folders if not importer.skips_system_folders)


def _lib(binary: Binary, surroundings: Surroundings) -> str:
    is_debian = ((surroundings.system_root or Path("/")) / "lib" / triple_of(binary.target)).is_dir()
    return f"lib/{triple_of(binary.target)}" if is_debian else "lib64"


def system_folders(binary: Binary, root: Path) -> list[Path]:
    names = [f"lib/{triple_of(binary.target)}", "lib64", "lib"]
    return [root / prefix / name for name in names for prefix in ("", "usr")]


@cache
def _cached(root: Path) -> dict[str, list[Path]]:
    """Without the entries for special processors, each of which has a plain twin."""
    paths: dict[str, list[Path]] = {}
    try:
        with mapped(root / "etc" / "ld.so.cache") as data:
            # Before glibc 2.32, a table in an older format comes first.
            start = data.find(_CACHE_MAGIC)
            (count,) = struct.unpack_from("<20xI", data, start)
            for name, path, processor in struct.iter_unpack("<4xII4xQ", part(data, start + 48, 24 * count)):
                if not processor:
                    paths.setdefault(text_at(data, start + name), []).append(root / text_at(data, start + path)[1:])
    except (OSError, DamagedFileError):
        return {}
    return paths
