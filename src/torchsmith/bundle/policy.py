"""Which libraries a bundle leaves to the machine that it runs on. docs/bundles.md gives the reasons."""

import os
import re
from pathlib import Path

from torchsmith.binary.loader.system import GPU_DRIVER, is_part_of
from torchsmith.recipe.model import is_system_library_dir
from torchsmith.system.target import System

CXX_RUNTIME = ("libstdc++.so.6", "libgcc_s.so.1")

# These must match the machine's display server, sound server or drivers.
_DESKTOP = re.compile(
    r"lib(E?GL|GLX|GLdispatch|GLESv2|OpenGL|OpenCL|vulkan|drm|gbm|glapi|X11|X11-xcb|xcb|xcb-dri[23]|wayland-client"
    r"|asound|jack|pipewire-[\d.]+|udev)\.so[.\d]*"
)
_REST_OF_THE_DRIVER = re.compile(r"lib(nvidia-[\w-]+|nvcuvid|nvdla_\w+|nvrm_\w+|cudla)\.so[.\d]*")
# Seldom linked, and as bound to their own libc.so.6 as the rest of glibc.
_RARE_GLIBC = re.compile(r"lib(nsl|BrokenLocale|thread_db)\.so\.1|libnss_(files|dns|compat|hesiod)\.so\.2")


def is_runtime(name: str) -> bool:
    """Whether it is part of Linux's C library or C++ runtime."""
    return is_part_of("linux", name) or bool(_RARE_GLIBC.fullmatch(name))


def stays_out_of_an_image(name: str, found: Path | None, sysroot: Path | None) -> bool:
    """A container sees no library of its host but the GPU's driver. The runtime goes into the image's system."""
    is_driver = GPU_DRIVER.fullmatch(name) or _REST_OF_THE_DRIVER.fullmatch(name)
    return bool(is_driver) or (is_runtime(name) and stays_out("linux", name, found, sysroot))


def stays_out(system: System, name: str, found: Path | None, sysroot: Path | None) -> bool:
    """`found` is where this machine has it. `sysroot` is a copy of the target's own files."""
    if any(pattern.fullmatch(name) for pattern in (GPU_DRIVER, _REST_OF_THE_DRIVER, _DESKTOP, _RARE_GLIBC)):
        return True
    if found is None:
        return is_part_of(system, name)
    owners = [sysroot, Path(os.environ["SYSTEMROOT"]) if os.name == "nt" else None]
    if any(found.is_relative_to(owner) for owner in filter(None, owners)):
        return True
    if name in CXX_RUNTIME:
        # One that the program was given on purpose, as conda's is, may be newer than the target's.
        return is_system_library_dir(found.parent) or found.parent.match("/usr/*-linux-gnu*/lib")
    return is_part_of(system, name)
