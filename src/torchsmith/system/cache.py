"""Keeps the cache within its limit. The entries that were used longest ago go first, and one in use never goes.

Each file or folder directly under `cache_folder(KIND)` is an entry, whatever the kind. A command that uses one for
longer than a single read must `hold` it.
"""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from torchsmith.system.errors import UsageError
from torchsmith.system.files import draft_of, is_draft, remove_tree
from torchsmith.system.home import cache_folder, is_locked
from torchsmith.system.report import Reporter
from torchsmith.system.windows import unlimited

LIMIT_VARIABLE = "TORCHSMITH_CACHE_LIMIT"
DEFAULT_LIMIT = "10GB"

_MARK = "torchsmith-in-use"
"""A file in each entry. Its time is that of the last use, and each user holds a shared lock on it."""
_TRASH = "trash"
_LAST_PRUNED = "last-pruned"
_TITLES = {"headers": "compiled headers", "shipped": "copies for bundles", "layers": "layers for images"}
"""For the kinds whose folder's name says too little."""
_NAMED_BY_BUILDS = ("stubs", "tools")
"""Build files name the scripts and headers in these, and Ninja, Make or an IDE reads them without torchsmith.

So they go only if they are large, which those never are.
"""
_LARGE_BYTES = 1 << 20
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_HOUR = 3600
_DAY = 24 * _HOUR

_held: dict[Path, int] = {}


class Entry(msgspec.Struct, frozen=True):
    kind: str
    path: Path
    size: int
    last_used: float


def parse_size(text: str, origin: str) -> int:
    if found := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([KMGT]?)B?", text.strip().upper()):
        return int(float(found[1]) * _UNITS[found[2]])
    raise UsageError(f"{origin} is {text!r}, which is no size", "Write it as 500MB or 20GB.")


def size_text(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def size_limit() -> int:
    return parse_size(os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT, LIMIT_VARIABLE)


def hold(entry: Path) -> None:
    """Makes the folder, and keeps it in the cache until this process ends or releases it."""
    mark = entry / _MARK
    # A cache that cannot be written to cannot be pruned either.
    with suppress(OSError):
        while entry not in _held or not _is_open_as(mark, _held[entry]):
            release(entry)
            entry.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                _held[entry] = os.open(mark, os.O_RDWR | os.O_CREAT, 0o666)
                if sys.platform != "win32":
                    import fcntl

                    fcntl.flock(_held[entry], fcntl.LOCK_SH)
        os.utime(mark)


def _is_open_as(mark: Path, descriptor: int) -> bool:
    """False if the entry was dropped while this process waited for it."""
    return mark.exists() and os.path.samestat(mark.stat(), os.fstat(descriptor))


def release(*entries: Path) -> None:
    """Without arguments, all that this process holds."""
    for entry in entries or list(_held):
        if entry in _held:
            os.close(_held.pop(entry))


def mark_of(entry: Path) -> Path:
    return entry / _MARK


def list_entries() -> list[Entry]:
    """The one that was used longest ago comes first."""
    entries = []
    for kind, path in _entry_paths():
        with suppress(OSError):
            status = mark_of(path).stat() if mark_of(path).exists() else path.lstat()
            # A draft is in use while it is written to. Reading it says nothing.
            last_used = status.st_mtime if path.is_dir() or is_draft(path) else max(status.st_mtime, status.st_atime)
            title = _TITLES.get(kind, kind) if path.is_dir() else "records"
            entries.append(Entry(title, path, _size_of(path), last_used))
    return sorted(entries, key=lambda entry: entry.last_used)


def _entry_paths() -> Iterator[tuple[str, Path]]:
    """With their kinds. A lock file is empty, and removing one would let two processes hold its lock."""
    for kind in cache_folder("").glob("*"):
        if kind.name not in (_TRASH, _LAST_PRUNED):
            # Builds are grouped by the folder of their sources.
            paths = kind.glob("*/*" if kind.name == "builds" else "*") if kind.is_dir() else [kind]
            yield from ((kind.name, path) for path in paths if not path.match(".*.lock") and path.name != _MARK)


def _size_of(path: Path) -> int:
    size = 0 if path.is_dir() else path.lstat().st_size
    for folder, _, names in os.walk(unlimited(path)):
        for name in names:
            with suppress(OSError):
                size += Path(folder, name).lstat().st_size
    return size


def prune(limit: int, *, dry_run: bool = False, spared_seconds: float = 0) -> tuple[list[Entry], list[Entry]]:
    """What went, and what stays."""
    entries, running = list_entries(), _running_programs()
    excess, dropped, kept = sum(entry.size for entry in entries) - limit, [], []
    for entry in entries:
        is_due = (excess > 0 or not limit) and not (spared_seconds and entry.last_used > time.time() - spared_seconds)
        if is_due and not _is_needed(entry, running) and drop(entry.path, dry_run=dry_run):
            dropped.append(entry)
            excess -= entry.size
        else:
            kept.append(entry)
    for abandoned in [] if dry_run else filter(is_draft, cache_folder(_TRASH).glob("*")):
        remove_tree(abandoned)
    return dropped, kept


def _is_needed(entry: Entry, running: list[Path]) -> bool:
    """The uses that hold no lock on the entry's mark."""
    path = entry.path
    if is_draft(path):
        return entry.last_used > time.time() - _DAY
    if path.parent in map(cache_folder, _NAMED_BY_BUILDS) and entry.size < _LARGE_BYTES:
        return True
    if path.with_name(f".{path.name}.lock").exists() and is_locked(path):
        return True
    real = path.resolve()
    return real.is_dir() and any(program.is_relative_to(real) for program in running)


def _running_programs() -> list[Path]:
    """`run` becomes the program, which holds no lock. Windows by itself refuses to move a running one's folder."""
    programs = []
    for link in (Path(process, "exe") for process in Path("/proc").glob("[0-9]*")):
        with suppress(OSError):
            programs.append(link.readlink())
    return programs


def drop(entry: Path, *, dry_run: bool = False) -> bool:
    """False if it is in use. It leaves its place in one step, so nobody meets half of it."""
    trash = draft_of(cache_folder(_TRASH) / "entry")
    try:
        with _alone_with(entry, may_write=not dry_run):
            if not dry_run:
                trash.mkdir(parents=True)
                entry.rename(trash / "dropped")
    except OSError:
        return False
    finally:
        remove_tree(trash)
    return True


@contextmanager
def _alone_with(entry: Path, *, may_write: bool) -> Iterator[None]:
    mark = mark_of(entry)
    if sys.platform == "win32":
        # Windows renames no file that is open, not even to its own name.
        with suppress(FileNotFoundError, NotADirectoryError):
            mark.replace(mark)
        yield
    elif entry.is_dir() if may_write else mark.exists():
        import fcntl

        with mark.open("a") as opened:
            fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
    else:
        yield


def keep_within_limit(reporter: Reporter, *, has_grown: bool = False) -> None:
    """Adding up the cache takes a while, so it is done once a day, and after a large entry is made."""
    limit, checked = size_limit(), cache_folder(_LAST_PRUNED)
    with suppress(OSError):
        if has_grown or not checked.exists() or abs(time.time() - checked.stat().st_mtime) > _DAY:
            checked.touch()
            # Between two compiles of one build, nothing holds their headers.
            if dropped := prune(limit, spared_seconds=_HOUR)[0]:
                freed = size_text(sum(entry.size for entry in dropped))
                reporter.detail(f"cache: dropped {freed} that was used longest ago, to stay within {size_text(limit)}")
