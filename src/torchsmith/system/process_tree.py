"""Runs a program so that all that it starts can be ended with it.

A process group would not do: it takes the terminal from the program, and a child can leave it.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchsmith.system.process import Command, capture

_SECONDS_TO_END = 2
_PR_SET_CHILD_SUBREAPER = 36


@contextmanager
def running_with_descendants(command: Command) -> Iterator["subprocess.Popen[bytes]"]:
    """The caller must start no other process meanwhile, since that would count as the program's."""
    with _adopting_orphans(), subprocess.Popen(command.argv, env={**os.environ, **command.environment}) as child:
        try:
            yield child
        finally:
            _end(child)


@contextmanager
def _adopting_orphans() -> Iterator[None]:
    """Only Linux can. Elsewhere a process whose parent has ended is out of sight."""
    if sys.platform == "linux":
        import ctypes

        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        try:
            yield
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))
    else:
        yield


def has_ended(child: "subprocess.Popen[bytes]") -> bool:
    """Also collects the adopted processes that have ended, so that no zombies gather."""
    if sys.platform == "linux":
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child.pid:
                    child.returncode = os.waitstatus_to_exitcode(ended[1])
    return child.poll() is not None


if sys.platform == "win32":

    def _end(child: "subprocess.Popen[bytes]") -> None:
        if child.poll() is None:
            taskkill = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "taskkill.exe")
            with suppress(OSError):
                capture([taskkill, "/T", "/F", "/PID", str(child.pid)])
            child.kill()

else:

    def _end(child: "subprocess.Popen[bytes]") -> None:
        """The program may end its children in its own way first."""
        known = _descendants({os.getpid()})

        def remaining() -> set[int]:
            has_ended(child)
            return _descendants({os.getpid(), *(() if sys.platform == "linux" else known)}) - {os.getpid()}

        try:
            child.terminate()
            _wait_until(lambda: has_ended(child))
            _send(signal.SIGTERM, remaining() - {child.pid})
            _wait_until(lambda: not remaining() - {child.pid})
        finally:
            # Again and again, since one may start another just before it ends.
            _wait_until(lambda: not _send(signal.SIGKILL, remaining()))
            child.kill()


def _send(number: int, processes: set[int]) -> set[int]:
    for process in processes:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(process, number)
    return processes


def _wait_until(is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _SECONDS_TO_END
    while not is_done() and time.monotonic() < deadline:
        time.sleep(0.01)


def _descendants(roots: set[int]) -> set[int]:
    """With those of the roots that still exist."""
    parents = dict(_parents())
    found = roots & parents.keys()
    while more := {process for process, parent in parents.items() if parent in found} - found:
        found |= more
    return found


def _parents() -> Iterator[tuple[int, int]]:
    if sys.platform == "linux":
        for path in Path("/proc").iterdir():
            with suppress(OSError, ValueError, IndexError):
                # The name, in brackets, may hold spaces.
                yield int(path.name), int((path / "stat").read_bytes().rpartition(b")")[2].split()[1])
    else:
        with subprocess.Popen(["/bin/ps", "-A", "-o", "pid=", "-o", "ppid="], stdout=subprocess.PIPE) as listing:
            pairs = [line.split() for line in listing.stdout or ()]
        yield from ((int(process), int(parent)) for process, parent in pairs if int(process) != listing.pid)
