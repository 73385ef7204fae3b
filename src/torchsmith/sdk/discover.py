"""Every SDK on this machine that can be found without searching the whole disk."""

import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from torchsmith.sdk.describe import describe
from torchsmith.sdk.layout import Layout, active_layout, find_layout
from torchsmith.sdk.model import Sdk
from torchsmith.sdk.store import stored_sdks
from torchsmith.system.errors import TorchsmithError
from torchsmith.system.files import read_if_present
from torchsmith.system.report import Reporter


class FoundSdk(msgspec.Struct, frozen=True):
    sdk: Sdk
    place: str


def discover_sdks(reporter: Reporter) -> list[FoundSdk]:
    found = {one.sdk.library_dir.resolve(): FoundSdk(one.sdk, "store") for one in stored_sdks()}
    for place, layout in _layouts():
        try:
            if layout and layout.library_dir.resolve() not in found:
                found[layout.library_dir.resolve()] = FoundSdk(describe(layout), place)
        except TorchsmithError as error:
            reporter.note(f"left out: {error.cause}")
    return list(found.values())


def _layouts() -> Iterator[tuple[str, Layout | None]]:
    if named := os.environ.get("LIBTORCH"):
        yield "LIBTORCH", find_layout(Path(named))
    yield "active Python", active_layout()
    user = Path.home()
    registered = read_if_present(user / ".conda" / "environments.txt").splitlines()
    places = {
        "conda": [Path(line) for line in registered if line],
        "Python": [
            *(Path(name) for name in (".venv", "venv")),
            user / ".local",
            *user.glob(".virtualenvs/*"),
            *user.glob(".pyenv/versions/*"),
        ],
        "folder": [
            path for parent in (Path(), user, user / "Downloads", Path("/opt")) for path in _unpacked_in(parent)
        ],
        "system": [Path("/usr/local"), Path("/usr"), Path("/opt/homebrew"), *_unpacked_in(Path(user.anchor))],
    }
    for place, paths in places.items():
        yield from ((place, find_layout(path)) for path in paths if os.access(path, os.R_OK | os.X_OK))


def _unpacked_in(parent: Path) -> list[Path]:
    return [path for path in sorted(parent.glob("libtorch*")) if path.is_dir()]
