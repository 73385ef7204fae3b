"""The loader, glibc and C++ runtime of an image. Other bundles leave these to the machine that they run on."""

import struct
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import msgspec

from torchsmith.binary.elf_tables import Tables
from torchsmith.binary.library import format_of, read_binary
from torchsmith.binary.model import Binary
from torchsmith.binary.raw import mapped, part
from torchsmith.binary.versions import glibc_needed, tags_needed
from torchsmith.bundle.contents import Contents, Item
from torchsmith.bundle.policy import CXX_RUNTIME, is_runtime
from torchsmith.system.errors import TorchsmithError
from torchsmith.system.target import Target, host_target, triple_of
from torchsmith.system.text import dotted
from torchsmith.toolchain.cross import USUAL_GLIBC, library_folders
from torchsmith.toolchain.parts import Parts, glibc_versions

FOLDER = "usr/lib"

# Whatever the program links, so that images share this layer. glibc opens the last three by name, to look up users
# and hosts and to end a thread, and NVIDIA's driver needs some of the others.
_ALWAYS = (
    *("libc.so.6", "libm.so.6", "libmvec.so.1", "libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1"),
    *("libanl.so.1", "libresolv.so.2", "libnss_files.so.2", "libnss_dns.so.2", "libgcc_s.so.1"),
)
_PACKED_RELOCATIONS = ("GLIBC_ABI_DT_RELR", (2, 36))
_PT_GNU_PROPERTY = 0x6474E553
_X86_ISA_NEEDED = struct.pack("<II", 0xC0008002, 4)
_NAME_A_SYSROOT = "Name a copy of a system that has it with --sysroot."


class Base(msgspec.Struct, frozen=True):
    """What the user has said about the system."""

    parts: Parts
    sysroot: Path | None = None
    glibc: tuple[int, ...] = ()
    is_glibc_a_limit: bool = False
    """A board's own glibc is none, since the program does not run on it."""


def with_system(contents: Contents, base: Base) -> Contents:
    """The paths of the new items lead out of the bundle's folder, which lies at the top of the image."""
    program = contents.binaries[0]
    left = tuple(name for name in contents.outside if not is_runtime(PurePosixPath(name).name))
    needed = {
        PurePosixPath(name).name for name in (*contents.outside, program.interpreter) if name and name not in left
    }
    if not needed:
        return contents
    root, found = base.sysroot or _root_for(contents, base), dict[str, Binary]()
    bundled = {PurePosixPath(item.path).name for item in contents.items if item.path.startswith("lib/")}
    names = [*sorted(needed), *_ALWAYS]
    for name in names:
        if name in found or name in bundled:
            continue
        if binary := next(_copies_of(name, root, program.target, base.parts), None):
            found[name] = binary
            names += binary.needed
        elif name in needed:
            raise TorchsmithError(f"the image needs {name}, which the system in {root} lacks", _NAME_A_SYSROOT)
    system = (Item(f"../{FOLDER}/{name}", one.path, "system", one) for name, one in sorted(found.items()))
    return Contents((*contents.items, *system), left, contents.missing)


def _root_for(contents: Contents, base: Base) -> Path:
    """The oldest that will do, since the newer ones need newer processors and container engines."""
    target, needed = contents.binaries[0].target, glibc_needed(contents.binaries)
    if _PACKED_RELOCATIONS[0] in tags_needed(contents.binaries):
        needed = max(needed, _PACKED_RELOCATIONS[1])
    if base.is_glibc_a_limit and needed > base.glibc:
        neediest = max(contents.binaries, key=lambda binary: glibc_needed([binary]))
        name = next((one.path.name for one in contents.packages if neediest in one.libraries), neediest.path.name)
        raise TorchsmithError(
            f"{name} needs glibc {dotted(needed)}, and --glibc asks for {dotted(base.glibc)}",
            "Leave out --glibc: the image then gets a glibc that is new enough.",
        )
    if fitting := [version for version in glibc_versions(target.arch) if version >= needed]:
        wanted = [version for version in fitting if version <= (base.glibc or USUAL_GLIBC)]
        return base.parts.sysroot_to_ship(max(wanted, default=fitting[0]), target.arch)
    if (own := Path("/") if target == host_target() else Path("/usr", triple_of(target))).is_dir():
        return own
    raise TorchsmithError(f"there is no prebuilt glibc {dotted(needed)} for {target}", _NAME_A_SYSROOT)


def _copies_of(name: str, root: Path, target: Target, parts: Parts) -> Iterator[Binary]:
    for path in (_within(root, folder / name) for folder in library_folders(root, target)):
        if path.is_file() and format_of(path) == "elf" and (binary := read_binary(path)).target == target:
            yield binary
    if name in CXX_RUNTIME and glibc_versions(target.arch):
        yield read_binary(parts.get("gcc-runtime", target.arch) / "lib" / name)


def _within(root: Path, path: Path) -> Path:
    """In a copy of Debian, the loader is a link to a full path, which here would lead to this machine's."""
    return root / link.relative_to(link.anchor) if path.is_symlink() and (link := path.readlink()).anchor else path


def x86_level_of(contents: Contents) -> str | None:
    """The processor that the image's glibc was compiled for, unless that is any."""
    levels = [1]
    for item in contents.items:
        if item.role == "system" and item.binary and item.binary.target.arch == "x86_64":
            with mapped(item.source) as data:
                notes = (
                    part(data, one.offset, one.size) for one in Tables(data).segments if one.type == _PT_GNU_PROPERTY
                )
                levels += [
                    int.from_bytes(one.partition(_X86_ISA_NEEDED)[2][:4], "little").bit_length() for one in notes
                ]
    return f"x86-64-v{max(levels)}" if max(levels) > 1 else None
