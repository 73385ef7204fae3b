"""The machine that a program is for. It is a value, so any host can describe any target."""

import os
import sys
from collections.abc import Iterable
from typing import Literal, cast

import msgspec

from torchsmith.system.errors import UsageError, suggest

System = Literal["linux", "windows", "macos"]

_ARCH_ALIASES = {"amd64": "x86_64", "x64": "x86_64", "arm64": "aarch64", "arm": "armv7", "armv7l": "armv7"}
PLATFORMS = ("linux-x86_64", "linux-aarch64", "windows-x86_64", "windows-arm64", "macos-arm64", "macos-x86_64")


class Target(msgspec.Struct, frozen=True):
    system: System
    arch: str
    """As Linux spells it: x86_64 or aarch64."""

    def __str__(self) -> str:
        # Apple and Microsoft call it arm64.
        return f"{self.system}-{'arm64' if self.arch == 'aarch64' and self.system != 'linux' else self.arch}"


def target_of(system: System, arch: str) -> Target:
    return Target(system, _ARCH_ALIASES.get(arch.lower(), arch.lower()))


def host_target() -> Target:
    if sys.platform == "win32":
        machine = os.environ.get("PROCESSOR_ARCHITEW6432") or os.environ.get("PROCESSOR_ARCHITECTURE", "AMD64")
        return target_of("windows", machine)
    return target_of("macos" if sys.platform == "darwin" else "linux", os.uname().machine)


def triple_of(target: Target) -> str:
    """As Debian names a Linux target's folders and compilers."""
    return {"x86": "i386-linux-gnu", "armv7": "arm-linux-gnueabihf"}.get(target.arch, f"{target.arch}-linux-gnu")


def parse_target(name: str, boards: Iterable[str] = ()) -> Target:
    """`boards` are further names to suggest."""
    system, _, arch = name.lower().partition("-")
    if str(target := target_of(cast(System, system), arch)) in PLATFORMS:
        return target
    if arch in ("x86", "i386", "i686", "win32", "arm", "armv7", "armv7l", "armhf"):
        raise UsageError(
            f"{name} is a 32-bit target, and libtorch is published for 64-bit targets only",
            f"Choose from: {', '.join(PLATFORMS)}.",
        )
    raise UsageError(f"unknown target {name}", suggest(name, [*PLATFORMS, *boards]))
