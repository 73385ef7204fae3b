"""Keeps debug symbols apart, laid out as the bundle is, so that a debugger finds them once they are copied over it."""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from torchsmith.binary.library import format_of
from torchsmith.bundle.copies import Copy, debug_name
from torchsmith.system.errors import TorchsmithError


def plan_symbols(copies: Sequence[Copy], folder: Path) -> dict[Path, Path]:
    """The source of each file to write. Only symbols of an earlier run may be in the way."""
    own = (copy for copy in copies if copy.item.role != "system")
    plan = {folder / path: source for copy in own for source, path in _debug_files(copy)}
    for path, source in plan.items():
        if os.path.lexists(path) and not (path.is_file() and format_of(path) == format_of(source)):
            raise TorchsmithError(f"{path} exists, and holds no debug symbols", "Give --debug-symbols a new folder.")
    return plan


def keep_symbols(plan: dict[Path, Path]) -> None:
    for path, source in plan.items():
        if not (path.exists() and path.samefile(source)):
            path.parent.mkdir(parents=True, exist_ok=True)
            # A link would be written through.
            path.unlink(missing_ok=True)
            shutil.copyfile(source, path)


def _debug_files(copy: Copy) -> Iterator[tuple[Path, PurePosixPath]]:
    item, beside = copy.item, PurePosixPath(copy.item.path).parent
    if copy.is_stripped:
        yield item.source, beside / debug_name(item)
    elif item.binary:
        apart = [item.source.with_suffix(".pdb"), *item.source.with_name(f"{item.source.name}.dSYM").rglob("*")]
        for path in filter(Path.is_file, apart):
            yield path, beside / path.relative_to(item.source.parent).as_posix()
