"""How much memory a build may use here."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def _own_groups() -> list[Path]:
    """This process's control group and those above it, since each may set a limit."""
    with suppress(OSError):
        if own := re.search(r"^0::/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE):
            return [_CGROUPS / group for group in (Path(own[1]), *Path(own[1]).parents)]
    return []


def _number_in(path: Path, pattern: str) -> int | None:
    with suppress(OSError):
        if found := re.search(pattern, path.read_text(), re.MULTILINE):
            return int(found[1])
    return None


def usable_memory() -> int:
    """In bytes: the machine's, or a container's share of it."""
    if sys.platform == "win32":
        import ctypes

        # MEMORYSTATUSEX: its own size and the load in the first word, then the total.
        status = (ctypes.c_uint64 * 8)(64)
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    files = [*(group / "memory.max" for group in _own_groups()), _CGROUPS / "memory" / "memory.limit_in_bytes"]
    limits = filter(None, (_number_in(path, r"^(\d+)$") for path in files))
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def out_of_memory_kills() -> int:
    """In this control group, or else since the machine started."""
    files = [*(group / "memory.events" for group in _own_groups()[:1]), Path("/proc/vmstat")]
    counts = (_number_in(path, r"^oom_kill (\d+)") for path in files)
    return next((count for count in counts if count is not None), 0)
