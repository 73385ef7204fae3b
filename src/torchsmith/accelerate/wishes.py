"""The queue of follow-up work: what makes later builds faster, and what no build waits for.

A compile leaves a wish. When the build is over, one process of low priority fulfils the wishes, and ends.
"""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from torchsmith.system.files import absolute, digest
from torchsmith.system.home import cache_folder, is_locked, load_record, locked, save_record
from torchsmith.system.process import capture
from torchsmith.system.report import Reporter
from torchsmith.toolchain.choice import Toolchain
from torchsmith.toolchain.compiler import INCLUDE_VARIABLES

SWITCH = "TORCHSMITH_FOLLOW_UP"


class Wish(msgspec.Struct, frozen=True):
    """The unit's command, from which the same plan is made again."""

    toolchain: Toolchain
    words: list[str]
    folder: Path
    variables: dict[str, str]
    wants_lesson: bool


class Worker(msgspec.Struct, frozen=True):
    process: int
    task: str
    is_in_background: bool


def worker_file() -> Path:
    return cache_folder("follow-up") / "worker"


def wish_for(toolchain: Toolchain, words: list[str], entry: Path, source_to_learn: str | None) -> None:
    """`entry` is the folder of the best module for this unit, which many units may wish for."""
    variables = {name: os.environ.get(name, "") for name in INCLUDE_VARIABLES}
    name = digest(entry.name, source_to_learn and absolute(source_to_learn))
    # A path that is no UTF-8 cannot go into JSON.
    with suppress(OSError, UnicodeError):
        wish = Wish(toolchain, words, Path.cwd(), variables, bool(source_to_learn))
        save_record(cache_folder("follow-up") / f"{name}.json", wish)


def waiting_wishes() -> list[Path]:
    """The newest first."""
    times = {}
    for path in cache_folder("follow-up").glob("*.json"):
        with suppress(OSError):
            times[path] = path.stat().st_mtime
    return sorted(times, key=times.__getitem__, reverse=True)


def running_worker() -> Worker | None:
    return load_record(worker_file(), Worker) if is_locked(worker_file()) else None


def start_in_background(reporter: Reporter) -> None:
    """In CI nobody edits, so there it is off unless it is asked for."""
    is_on = os.environ.get(SWITCH, "0" if os.environ.get("CI") else "1") != "0"
    if not is_on or not waiting_wishes() or is_locked(worker_file()):
        return
    # Through a shell that ends at once, so that a program which takes this process's place has no child.
    script = 'nice -n 19 "$@" </dev/null >/dev/null 2>&1 & echo $!'
    process = capture(
        ["/bin/sh", "-c", script, "sh", sys.executable, "-P", "-m", "torchsmith.accelerate.follow_up"]
    ).text.strip()
    reporter.note(f"process {process} prepares faster rebuilds in the background, then ends (torchsmith cache info)")


def stop() -> Worker | None:
    """Ends the process in the background, and drops the wishes."""
    worker = running_worker()
    for path in waiting_wishes():
        path.unlink(missing_ok=True)
    if not worker or not worker.is_in_background:
        return None
    with suppress(ProcessLookupError):
        os.killpg(worker.process, signal.SIGTERM)
    with locked(worker_file(), "it to end", Reporter()):
        return worker
