"""A build tree: where it lies, and what it remembers."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from torchsmith.project.profiles import Profile, find_profile
from torchsmith.project.settings import Project, Settings, find_project
from torchsmith.source.checkout.describe import OWN_FOLDER, Checkout, find_checkout
from torchsmith.system.errors import TorchsmithError, UsageError
from torchsmith.system.files import absolute
from torchsmith.system.home import load_record
from torchsmith.toolchain.boards import Board

UNCHECKED_MANIFEST = "torchsmith/unchecked.ninja"


class Choices(msgspec.Struct, frozen=True, omit_defaults=True):
    """A tree keeps these, since leaving one out by mistake would cost a rebuild of hours."""

    options: dict[str, str] = {}
    defines: dict[str, str] = {}
    compiler: str | None = None
    pch: bool | None = None
    python: Path | None = None
    prefixes: tuple[Path, ...] = ()
    sysroot: Path | None = None
    glibc: str | None = None

    def updated(self, newer: "Choices") -> "Choices":
        """An empty value takes an option back."""
        given = {name: value for name, value in msgspec.structs.asdict(newer).items() if value not in (None, ())}
        given["options"] = {name: value for name, value in (self.options | newer.options).items() if value}
        given["defines"] = {name: value for name, value in (self.defines | newer.defines).items() if value}
        # Each of the two describes the whole system.
        if newer.sysroot or newer.glibc:
            given |= {"sysroot": newer.sysroot, "glibc": newer.glibc}
        return msgspec.structs.replace(self, **given)


class Request(msgspec.Struct, frozen=True):
    checkout: Path = Path()
    profile: str | None = None
    target: str | None = None
    release: bool = False
    debug_info: bool = False
    folder: Path | None = None
    choices: Choices = Choices()
    fresh: bool = False
    jobs: int | None = None
    cache: str | None = None
    workers: tuple[str, ...] = ()
    offline: bool = False
    dry_run: bool = False
    sanitizers: tuple[str, ...] = ()
    debug_files: tuple[Path, ...] = ()
    undo_debug_files: bool = False
    board: Board | None = None
    """What `target` names, if a project outside the checkout defines it."""


class Fallback(msgspec.Struct, frozen=True):
    option: str
    asked: str
    chosen: str
    reason: str


class Record(msgspec.Struct, frozen=True):
    """Of the last configure that ended well."""

    inputs: dict[str, str]
    hook: str
    cmake_files: tuple[str, ...]
    globbed_files: tuple[str, ...]
    targets: tuple[str, ...]
    installed_targets: tuple[str, ...]
    c10_targets: tuple[str, ...]
    fallbacks: tuple[Fallback, ...]

    def ninja_arguments(self, targets: Sequence[str]) -> tuple[str, ...]:
        """To check build.ninja, Ninja first generates all of ATen, which c10 never uses. Drift has checked it."""
        return (*(("-f", UNCHECKED_MANIFEST) if set(targets) <= set(self.c10_targets) else ()), *targets)


class Tree(msgspec.Struct, frozen=True):
    checkout: Checkout
    project: Project
    profile_name: str
    profile: Profile
    folder: Path

    @property
    def own(self) -> Path:
        """torchsmith's files in it."""
        return self.folder / "torchsmith"

    @property
    def log(self) -> Path:
        return self.own / "build.log"

    @property
    def record_file(self) -> Path:
        return self.own / "configured.json"

    @property
    def chosen_file(self) -> Path:
        """hook.cmake writes it."""
        return self.own / "chosen.txt"

    @property
    def choices_file(self) -> Path:
        return self.own / "choices.json"

    @property
    def install_prefix(self) -> Path:
        return self.checkout.root / "torch" if self.profile.python else self.folder / "install"

    def kept_choices(self) -> Choices:
        return load_record(self.choices_file, Choices) or Choices()


def find_tree(request: Request) -> Tree:
    checkout = find_checkout(request.checkout)
    project = find_project(checkout.root) or Project(checkout.root, Settings())
    name = request.profile or project.settings.profile or ("embedded" if request.target else "minimal")
    profile = find_profile(name, project.settings.profiles)
    parts = [name, *filter(None, [request.target])]
    if request.release and profile.optimise != "speed":
        profile, parts = msgspec.structs.replace(profile, optimise="speed"), [*parts, "release"]
    if request.debug_info and not profile.debug_info:
        profile, parts = msgspec.structs.replace(profile, debug_info=True), [*parts, "g"]
    if compiled := sorted(set(request.sanitizers).difference(["cuda"], profile.sanitize)):
        # A report is of little use without line numbers.
        profile = msgspec.structs.replace(profile, sanitize=(*profile.sanitize, *compiled), debug_info=True)
        parts += compiled
    folder = request.folder or checkout.root / OWN_FOLDER / re.sub(r"[^\w-]", "_", "-".join(parts))
    tree = Tree(checkout, project, name, profile, absolute(folder).resolve())
    _refuse_foreign_folder(tree)
    return tree


def _refuse_foreign_folder(tree: Tree) -> None:
    if tree.choices_file.is_file() or not tree.folder.exists():
        return
    if not tree.folder.is_dir():
        raise UsageError(f"{tree.folder} is a file", "Name a folder with -o.")
    if set(os.listdir(tree.folder)) - {tree.own.name}:  # noqa: PTH208
        raise TorchsmithError(
            f"{tree.folder} has files, and is no build tree of torchsmith's", "Name an empty or new folder with -o."
        )
