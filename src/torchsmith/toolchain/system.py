"""The Linux that a cross build is for, and qemu, which stands in for it."""

import shutil
from pathlib import Path

import msgspec

from torchsmith.system.errors import TorchsmithError
from torchsmith.system.target import Target


class TargetSystem(msgspec.Struct, frozen=True):
    root: Path
    """Holds its loader and glibc."""
    glibc: tuple[int, ...] = ()
    """The newest that a program may need. Empty where nothing is promised."""
    cpu_flags: tuple[str, ...] = ()
    script_flags: tuple[str, ...] = ()
    """What the compiler's script adds."""
    runtime_dirs: tuple[Path, ...] = ()
    """Libraries that the system lacks, or has in too old a release."""
    is_whole: bool = False
    """Whether `root` is a copy of the target's own files, so that what it has need not be shipped."""

    @property
    def supplied_libraries(self) -> tuple[Path, ...]:
        names = ("libstdc++.so.6", "libgcc_s.so.1", "libz.so.1")
        return tuple(filter(Path.is_file, (folder / name for folder in self.runtime_dirs for name in names)))


def triple_of(target: Target) -> str:
    return "arm-linux-gnueabihf" if target.arch == "armv7" else f"{target.arch}-linux-gnu"


def emulator_for(target: Target, root: Path, cpu: str | None) -> tuple[str, ...]:
    """The words that go before a program. qemu's own default processor has every feature, and would hide a fault."""
    name = f"qemu-{triple_of(target).partition('-')[0]}"
    if (qemu := shutil.which(name) or shutil.which(f"{name}-static")) is None:
        raise TorchsmithError(
            f"a program for {target} needs {name} to run here",
            "Run `apt install qemu-user`, or run it on the board with --on USER@HOST.",
        )
    return (qemu, "-L", str(root), *(["-cpu", cpu] if cpu else []))
