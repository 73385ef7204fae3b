"""Ends a `build` or `run` as it ended last time, if nothing that it looked at has changed and Ninja has no work.

recording.py writes the records. Even pathlib takes longer to import than all of this takes to run.
"""

import hashlib
import marshal
import os
import sys
from os import stat  # The real one, also while the recorder stands in for os.stat.

State = tuple[int, ...] | None

_DIRECTORY = 0o040000
_SET_BY_THE_SHELL = (b"_", b"OLDPWD")


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def record_path() -> str:
    """The recorder writes nothing unless this lies in the real cache."""
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torchsmith")
    home = os.path.abspath(os.path.expanduser(os.environ.get("TORCHSMITH_HOME") or usual))
    return os.path.join(home, "cache-1", "replays", _digest(sys.executable, sys.argv, os.getcwd()))


def surroundings() -> str:
    return _digest(sys.version, sorted(pair for pair in os.environb.items() if pair[0] not in _SET_BY_THE_SHELL))


def state_of(status: os.stat_result | None, *, is_listed: bool) -> State:
    """A folder's contents count only if they were listed."""
    if status is None:
        return None
    if status.st_mode & _DIRECTORY and not is_listed:
        return status.st_mode, status.st_ino
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def status_of(path: str) -> os.stat_result | None:
    try:
        return stat(path)
    except (OSError, ValueError):
        return None


def _has_no_work(ninja: list[str]) -> bool:
    reader, writer = os.pipe()
    to_the_pipe = [(os.POSIX_SPAWN_DUP2, writer, stream) for stream in (1, 2)]
    process = os.posix_spawn(ninja[0], [ninja[0], "-n", *ninja[1:]], os.environ, file_actions=to_the_pipe)
    os.close(writer)
    with open(reader, "rb") as stream:
        said = stream.read()
    return os.waitpid(process, 0)[1] == 0 and said.endswith(b"\nninja: no work to do.\n")


def replay_if_unchanged() -> None:
    """Returns only if the command must be carried out."""
    try:
        with open(record_path(), "rb") as stream:
            recorded_in, states, ninja, mark, notes, results, argv, variables = marshal.loads(stream.read())
        if recorded_in != surroundings():
            return
        if any(state_of(status_of(path), is_listed=is_listed) != state for path, is_listed, state in states):
            return
        if not _has_no_work(ninja):
            return
        if mark:
            os.utime(mark)
        for output, text in ((sys.stderr, notes), (sys.stdout, results)):
            output.buffer.write(text)
            output.flush()
        if argv:
            import signal

            # Python ignores these two, and a program would inherit that.
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            os.execvpe(argv[0], argv, {**os.environ, **variables})
    except (OSError, EOFError, ValueError, TypeError):
        return
    except KeyboardInterrupt:
        os._exit(130)
    os._exit(0)
