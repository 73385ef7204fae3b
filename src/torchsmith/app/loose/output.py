"""`build -o` for loose files: where the program may go, and putting it there."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from torchsmith.accelerate.command import CXX_SUFFIXES
from torchsmith.binary.library import format_of, read_binary
from torchsmith.system.errors import TorchsmithError, UsageError
from torchsmith.system.files import absolute, draft_of, is_same_content
from torchsmith.system.windows import make_way

COMPILED = (*CXX_SUFFIXES, ".c", ".cu")
HEADERS = (".h", ".hpp", ".hh", ".hxx", ".cuh")


def is_stream(path: Path) -> bool:
    """A pipe, or a device such as /dev/null."""
    with suppress(OSError):
        mode = path.stat().st_mode
        return stat.S_ISCHR(mode) or stat.S_ISFIFO(mode)
    return False


def check_output(typed: str | Path, program: Path) -> Path:
    """`typed` keeps its last slash, which says that it is a folder."""
    output = absolute(typed)
    if os.path.basename(typed) in ("", ".", "..") or output.is_dir():  # noqa: PTH119
        output /= program.name
    elif is_stream(output):
        return output
    elif output.suffix in (*COMPILED, *HEADERS):
        raise UsageError(f"-o would overwrite the source file {output}", "-o takes the program's name.")
    elif program.suffix == ".exe" != output.suffix.lower():
        output = output.with_name(f"{output.name}.exe")
    if not (parent := next(filter(os.path.lexists, output.parents), output.parent)).is_dir():
        raise UsageError(f"-o cannot write {output}, because {parent} is not a folder", "Name another path.")
    _refuse_to_replace(output)
    return output


def _refuse_to_replace(path: Path) -> None:
    if path.exists() and not is_stream(path) and not _is_replaceable(path):
        raise UsageError(
            f"-o would overwrite {path}, which is not a program", "Name another path, or remove that one first."
        )


def _is_replaceable(path: Path) -> bool:
    """A program, or an empty file, as mktemp makes one."""
    with suppress(TorchsmithError):
        return path.is_file() and (
            not path.stat().st_size
            or (format_of(path) in ("elf", "pe", "mach-o") and read_binary(path).kind == "program")
        )
    return False


def deliver(program: Path, output: Path) -> None:
    """Copies the program out of the cache. A copy that is running goes on undisturbed, and a link stays a link."""
    if is_stream(output):
        with program.open("rb") as source, output.open("wb") as stream:
            shutil.copyfileobj(source, stream)
        return
    if is_same_content(program, output) and os.access(output, os.X_OK):
        return
    # The build may have taken minutes.
    _refuse_to_replace(output)
    output = Path(os.path.realpath(output))
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        shutil.copy2(program, draft := draft_of(output))
        make_way(output)
        draft.replace(output)
    finally:
        draft.unlink(missing_ok=True)
