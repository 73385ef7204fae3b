"""The record that each bundle carries: what it holds, and what the machine that runs it must have."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import msgspec

from torchsmith.binary.loader.system import VC_RUNTIME, is_part_of
from torchsmith.binary.versions import newest_tag, tags_needed
from torchsmith.bundle.contents import Contents, Role
from torchsmith.bundle.image_system import x86_level_of
from torchsmith.bundle.policy import CXX_RUNTIME
from torchsmith.sdk.gpu import oldest_driver
from torchsmith.system.text import dotted

_CUDA_RUNTIME = re.compile(r"(?i)libcudart[-\w]*\.so\.(\d+).*|cudart64_(\d\d)\d?\.dll")
_X86_LEVELS = {"avx512": "x86-64-v4", "avx2": "x86-64-v3"}


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    path: str
    role: Role
    origin: str
    size: int
    sha256: str = ""
    link: str = ""


class Requirements(msgspec.Struct, frozen=True):
    """Each version is the oldest that will do. None where the bundle needs no such thing, or brings its own."""

    glibc: str | None
    libstdcxx: str | None
    vc_runtime: str | None
    macos: str | None
    nvidia_driver: str | None
    cpu: str | None
    libraries: tuple[str, ...]
    """What else is left to the target, apart from the system's own."""
    cpu_features: tuple[str, ...] = ()
    gpu_architectures: tuple[str, ...] = ()
    """These two are what the .pt2 packages were compiled for."""


class Manifest(msgspec.Struct, frozen=True):
    schema: int
    program: str
    target: str
    requires: Requirements
    files: tuple[Entry, ...]

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.files)

    def encoded(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def requirements_of(contents: Contents, cpu: str | None) -> Requirements:
    binaries, outside = contents.binaries, contents.outside
    system, tags = binaries[0].target.system, tags_needed(binaries)
    names = [*(PurePosixPath(item.path).name for item in contents.items), *outside]
    cuda = [int(found[1] or found[2]) for found in map(_CUDA_RUNTIME.fullmatch, names) if found]
    # Microsoft's runtime must be as new as the newest linker that was used. lld calls itself 14.0.
    linker = max(binary.linker_version for binary in binaries)
    features = sorted({name for package in contents.packages for name in package.cpu_features})
    gpu_code = sorted({code for package in contents.packages for code in package.gpu_code})
    levels = [*(level for name, level in _X86_LEVELS.items() if name in features), x86_level_of(contents)]
    has_glibc = any(item.role == "system" for item in contents.items)
    return Requirements(
        glibc=None if has_glibc else newest_tag(tags, "GLIBC_").removeprefix("GLIBC_") or None,
        libstdcxx=(newest_tag(tags, "GLIBCXX_") or None) if CXX_RUNTIME[0] in outside else None,
        vc_runtime=dotted(linker) if any(map(VC_RUNTIME.fullmatch, outside)) else None,
        macos=dotted(max(binary.oldest_system for binary in binaries)) or None,
        nvidia_driver=str(oldest_driver((max(cuda), 0))) if cuda else None,
        cpu=cpu or max(filter(None, levels), default=None),
        libraries=tuple(name for name in outside if not is_part_of(system, name) and not VC_RUNTIME.fullmatch(name)),
        cpu_features=tuple(features),
        gpu_architectures=tuple(map(str, gpu_code)),
    )


class Listed(msgspec.Struct, frozen=True):
    """What the manifest of any release says of a file."""

    path: str
    role: str = ""
    sha256: str = ""
    link: str = ""


class _Listing(msgspec.Struct):
    schema: int
    files: list[Listed]


def files_in(encoded: bytes) -> Sequence[Listed] | None:
    """None for what is no manifest."""
    try:
        files = msgspec.json.decode(encoded, type=_Listing).files
    except (msgspec.DecodeError, UnicodeError):
        return None
    paths = (Path(file.path) for file in files)
    return files if all(path.parts and not path.anchor and ".." not in path.parts for path in paths) else None
