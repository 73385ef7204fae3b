"""Notes each file that a command looks at, and what it prints, so that replay.py can tell when to do the same again.

A list of the files that decide a build would go stale with each new feature, so they are observed.
"""

import marshal
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchsmith.cli.console import Console
from torchsmith.cli.replay import record_path, state_of, status_of, surroundings
from torchsmith.system.cache import mark_of
from torchsmith.system.files import absolute, write_if_changed
from torchsmith.system.home import cache_folder
from torchsmith.system.process import Command

if TYPE_CHECKING:
    from torchsmith.app.jobs import Built

# Python has audit events for opening and listing, but none for these.
_UNAUDITED = ("stat", "lstat", "access", "readlink")
# These only decide the number of jobs, and look new to each process.
_RESOURCE_LIMITS = ("/proc/self/cgroup", "/sys/fs/cgroup")


class _Observer:
    def __init__(self) -> None:
        self.first_seen: dict[str, os.stat_result | None] = {}
        self.listed: set[str] = set()
        self.made: list[str] = []
        self.started: list[list[str]] = []
        self.used_network = False
        self._is_on = True
        self._originals = {name: getattr(os, name) for name in _UNAUDITED}
        for name, original in self._originals.items():
            setattr(os, name, self._observing(original))
        sys.addaudithook(self._on_event)
        os.register_at_fork(after_in_child=self.stop)

    def stop(self) -> None:
        self._is_on = False
        for name, original in self._originals.items():
            setattr(os, name, original)

    def _observing(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def observed(path: Any, *arguments: Any, **keywords: Any) -> Any:
            self.see(path)
            return original(path, *arguments, **keywords)

        return observed

    def see(self, path: object) -> str:
        name = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
        if name and name not in self.first_seen:
            self.first_seen[name] = status_of(name)
        return name

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_on:
            return
        if event == "open":
            self.see(arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            self.listed.add(self.see(arguments[0] or "."))
        elif event == "pathlib.Path.glob" and sys.version_info >= (3, 13):
            import glob

            # There pathlib keeps an lstat of its own, so the same search is made with the one that is observed.
            glob.glob(str(arguments[1]), root_dir=arguments[0])  # noqa: PTH207
        elif event == "os.mkdir" and status_of(arguments[0]) is None:
            self.made.append(os.fsdecode(arguments[0]))
        elif event == "subprocess.Popen":
            self.started.append(list(map(os.fsdecode, arguments[1])))
        elif event == "socket.connect":
            self.used_network = True


class RecordingConsole(Console):
    def __init__(self, *, verbose: bool = False) -> None:
        super().__init__(verbose=verbose)
        self._notes = self._results = ""
        self._observer = _Observer() if sys.platform == "linux" and not self.verbose else None

    def note(self, message: str) -> None:
        self._notes += f"torchsmith: {message}\n"
        super().note(message)

    def result(self, text: str) -> None:
        self._results += text
        super().result(text)

    def save(self, built: "Built", program: Command | None = None) -> None:
        """Saves nothing if the command asked anything but files, or if one of the user's changed meanwhile."""
        if not (observer := self._observer):
            return
        observer.stop()
        tools, record = [command.argv[0] for command in built.plan.commands], Path(record_path())
        asked_others = observer.used_network or any(argv[0] not in tools for argv in observer.started)
        if asked_others or record.parent != cache_folder("replays"):
            return
        own = (*observer.made, *map(str, [cache_folder(""), built.plan.folder, *built.programs.values()]))
        modules = (getattr(module, "__file__", None) for name, module in sys.modules.items() if "torchsmith" in name)
        mark, states = str(mark_of(built.plan.folder)), []
        for path in [*modules, *tools]:
            observer.see(path)
        for path, first in observer.first_seen.items():
            if path == mark or path.startswith(_RESOURCE_LIMITS) or path.endswith(".draft") or "__pycache__" in path:
                continue
            is_listed = path in observer.listed
            state = state_of(status_of(path), is_listed=is_listed)
            if state != state_of(first, is_listed=is_listed) and not any(map(absolute(path).is_relative_to, own)):
                return
            states.append((path, is_listed, state))
        printed = self._notes.encode(errors="backslashreplace"), self._results.encode(errors="surrogateescape")
        ending = (program.argv, program.environment) if program else ((), {})
        fields = (surroundings(), states, observer.started[-1], mark if os.path.exists(mark) else "", *printed, *ending)
        with suppress(OSError):
            # A program's arguments may be secret.
            record.parent.mkdir(mode=0o700, exist_ok=True)
            write_if_changed(record, marshal.dumps(fields))
