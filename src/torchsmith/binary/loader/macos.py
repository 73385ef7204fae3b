"""The order of Apple's dyld."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from torchsmith.binary.loader.model import FALLBACK_VARIABLE, Place, Surroundings
from torchsmith.binary.model import Binary


def places(name: str, chain: Sequence[Binary], surroundings: Surroundings) -> Iterator[Place]:
    leaf = PurePosixPath(name).name

    def expanded(text: str, owner: Binary) -> Path:
        token, _, rest = text.partition("/")
        base = {"@loader_path": owner, "@executable_path": chain[-1]}.get(token)
        return base.path.resolve().parent / rest if base else (surroundings.current_folder or Path()) / text

    yield from (Place(Path(folder, leaf), "DYLD_LIBRARY_PATH") for folder in surroundings.library_path)
    if not name.startswith("@rpath/"):
        yield Place(expanded(name, chain[0]), "named by its path")
    for owner in chain if name.startswith("@rpath/") else ():
        for folder in owner.search_path:
            yield Place(expanded(folder, owner) / name.removeprefix("@rpath/"), f"LC_RPATH of {owner.path.name}")
    yield from (Place(Path(folder, leaf), FALLBACK_VARIABLE) for folder in surroundings.fallback_path)
