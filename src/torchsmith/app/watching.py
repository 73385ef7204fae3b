"""Which files a build depends on, and when one of them is saved."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from torchsmith.accelerate.command import CXX_SUFFIXES
from torchsmith.app.cmake.source_tree import own_folders
from torchsmith.app.jobs import project_named_by
from torchsmith.project.settings import SETTINGS_FILE
from torchsmith.system.files import absolute
from torchsmith.system.home import home
from torchsmith.system.process import capture
from torchsmith.toolchain.bundled import build_tool

POLL_SECONDS = 0.05
_SOURCE_ENDINGS = (
    *CXX_SUFFIXES,
    ".c",
    ".cu",
    ".h",
    ".hpp",
    ".hh",
    ".hxx",
    ".cuh",
    ".inl",
    ".cmake",
    ".in",
    "CMakeLists.txt",
)
_DEPENDENCY = re.compile(rb"^    (.+?)\r?$", re.MULTILINE)
_PLACE_OF_AN_ERROR = re.compile(rb"^(?:\x1b\[\d*m)*(?:In file included from )?(.+?)(?::\d+[:,]|\(\d+)", re.MULTILINE)

Snapshot = dict[str, tuple[int, int, int]]


class Watched(msgspec.Struct, frozen=True):
    files: frozenset[str]
    folders: frozenset[str]
    """Any source file in one of these counts, also a new one."""

    def snapshot(self) -> Snapshot:
        names, states = set(self.files), {}
        for folder in self.folders:
            with suppress(OSError):
                names.update(str(path) for path in Path(folder).iterdir() if _is_source(path.name))
        for name in names:
            with suppress(OSError):
                status = Path(name).stat()
                states[name] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return states


def _is_source(name: str) -> bool:
    """Editors keep their own files beside the user's, under names with a dot in front."""
    return name.endswith(_SOURCE_ENDINGS) and not name.startswith(".")


def watched_for(
    paths: Sequence[Path], build_folder: Path | None, ignored: Sequence[str | Path], failure: bytes | None
) -> Watched:
    """`ignored` has the folders of the SDK and the compiler. `failure` is the output of a build that failed."""
    project = project_named_by(paths)
    files = {str(absolute(path)) for path in ([] if project else paths)}
    if build_folder:
        # Ninja knows no header of a file that has never compiled.
        names = _DEPENDENCY.findall(capture([build_tool("ninja"), "-C", build_folder, "-t", "deps"]).stdout)
        names += _PLACE_OF_AN_ERROR.findall(failure or b"")
        others = tuple(f"{folder}{os.sep}" for folder in (*ignored, home(), build_folder))
        found = (str(absolute(build_folder / os.fsdecode(name))) for name in set(names))
        files |= {name for name in found if not name.startswith(others)}
    folders = {folder for folder, names in (own_folders(project) if project else ()) if any(map(_is_source, names))}
    folders |= {str(Path(name).parent) for name in files if failure is not None}
    start = project or absolute(paths[0]).parent
    return Watched(
        frozenset({*files, *(str(one / SETTINGS_FILE) for one in (start, *start.parents))}), frozenset(folders)
    )


def looks_for_a_save(watched: Watched, since_ns: int) -> Iterator[str | None]:
    """For each look, the file that was saved, or None. A save during the build, which began at `since_ns`, counts."""
    before = watched.snapshot()
    yield next((name for name, state in before.items() if since_ns <= state[-1] <= time.time_ns()), None)
    while True:
        start = time.monotonic()
        now = watched.snapshot()
        # In a large tree, looking must not take a core.
        time.sleep(max(POLL_SECONDS, 10 * (time.monotonic() - start)) if now == before else POLL_SECONDS)
        # An editor may save in several steps.
        is_settled = now != before and now == watched.snapshot()
        yield min(name for name, _ in now.items() ^ before.items()) if is_settled else None
