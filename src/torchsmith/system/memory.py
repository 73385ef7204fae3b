"""How much memory and processor time a build may use here."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

BYTES_FOR_A_JOB = 2 << 30
OUT_OF_MEMORY_SIGNS = (
    "Killed signal terminated program",
    "internal compiler error: Killed",
    "unable to execute command: Killed",
    r"ld terminated with signal 9",
    r"cc1plus: out of memory|virtual memory exhausted|LLVM ERROR: out of memory",
    r"\bC1060\b",
    r"\*\*\* .*\.(?:o|obj|so)\] (?:Error 137|Killed)$|FAILED: \[code=137\] \S+\.(?:o|obj|so)\b",
)
"""Patterns for the output of a build."""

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


def _total_and_free_on_windows() -> tuple[int, int]:
    import ctypes

    # MEMORYSTATUSEX: its own size and the load in the first word, then the total and what is free.
    status = (ctypes.c_uint64 * 8)(64)
    if sys.platform == "win32":
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
    return int(status[1]), int(status[2])


def _limit_files() -> list[Path]:
    return [*(group / "memory.max" for group in _own_groups()), _CGROUPS / "memory" / "memory.limit_in_bytes"]


def usable_memory() -> int:
    """In bytes: the machine's, or a container's share of it."""
    if sys.platform == "win32":
        return _total_and_free_on_windows()[0]
    limits = filter(None, (_number_in(path, r"^(\d+)$") for path in _limit_files()))
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def free_memory() -> int:
    """What other programs have left of `usable_memory`. Cached files count as free."""
    if sys.platform == "win32":
        return _total_and_free_on_windows()[1]
    amounts = [usable_memory()]
    if kilobytes := _number_in(Path("/proc/meminfo"), r"^MemAvailable: *(\d+)"):
        amounts.append(kilobytes << 10)
    for path in _limit_files():
        if limit := _number_in(path, r"^(\d+)$"):
            amounts.append(limit - (_number_in(path.with_name("memory.stat"), r"^(?:anon|total_rss) (\d+)") or 0))
    return max(0, min(amounts))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, processor_quota() or cores)


def processor_quota() -> int | None:
    """In cores. `docker run --cpus` sets one, and leaves every core in sight."""
    pairs = [
        (_number_in(group / "cpu.max", r"^(\d+) "), _number_in(group / "cpu.max", r" (\d+)$"))
        for group in _own_groups()
    ]
    quota, period = (_number_in(_CGROUPS / "cpu" / f"cpu.cfs_{name}_us", r"^(\d+)$") for name in ("quota", "period"))
    return min((-(-time // span) for time, span in [*pairs, (quota, period)] if time and span), default=None)


def out_of_memory_kills() -> int:
    """In this control group, or else since the machine started."""
    files = [*(group / "memory.events" for group in _own_groups()[:1]), Path("/proc/vmstat")]
    counts = (_number_in(path, r"^oom_kill (\d+)") for path in files)
    return next((count for count in counts if count is not None), 0)
