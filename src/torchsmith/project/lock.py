"""torchsmith.lock: the exact archive, with its SHA-256, that the project's choice of SDK gave for each target."""

from pathlib import Path
from typing import Annotated

import msgspec

from torchsmith.project.settings import read_toml
from torchsmith.system.files import write_if_changed
from torchsmith.system.home import sole_writer
from torchsmith.system.report import Reporter

LOCK_FILE = "torchsmith.lock"
LOCK_FORMAT = 1

_Sha256 = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
_FileName = Annotated[str, msgspec.Meta(pattern=r"^\w[^/\\]*$")]


class LockedWheel(msgspec.Struct, frozen=True):
    archive: _FileName
    sha256: _Sha256


class LockedSdk(msgspec.Struct, frozen=True, omit_defaults=True):
    target: str
    asked: str
    """The choice in torchsmith.toml that this entry answers."""
    version: str
    device: str
    archive: str
    sha256: _Sha256
    nvidia: tuple[LockedWheel, ...] = ()


class Lock(msgspec.Struct, frozen=True):
    format: int = LOCK_FORMAT
    sdk: tuple[LockedSdk, ...] = ()

    def entry_for(self, target: str) -> LockedSdk | None:
        return next((entry for entry in self.sdk if entry.target == target), None)


def read_lock(folder: Path) -> Lock:
    return read_toml(folder / LOCK_FILE, Lock, LOCK_FORMAT) if (folder / LOCK_FILE).is_file() else Lock()


def record(folder: Path, entry: LockedSdk, reporter: Reporter) -> None:
    """Sets one target's entry and keeps the others."""
    import tomlkit

    with sole_writer(folder / LOCK_FILE, reporter):
        others = [other for other in read_lock(folder).sdk if other.target != entry.target]
        lock = Lock(LOCK_FORMAT, tuple(sorted([*others, entry], key=lambda one: one.target)))
        text = tomlkit.dumps(msgspec.json.decode(msgspec.json.encode(lock)))
        if write_if_changed(folder / LOCK_FILE, f"# Written by torchsmith. Commit it with the project.\n{text}"):
            reporter.note(f"{LOCK_FILE} now holds {entry.archive} for {entry.target}")
