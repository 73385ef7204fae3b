"""What a shared library or program says about itself, on any platform."""

import mmap
import re
import struct
from pathlib import Path

import msgspec

from torchsmith.system.errors import DamagedFileError
from torchsmith.system.target import Target, target_of

_ELF_MACHINES = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64", "EM_386": "x86", "EM_ARM": "armv7"}
_PE_MACHINES = {0x8664: "x86_64", 0xAA64: "aarch64", 0x14C: "x86"}
_MACH_O_CPUS = {0x01000007: "x86_64", 0x0100000C: "aarch64"}


class Binary(msgspec.Struct, frozen=True):
    path: Path
    target: Target
    needed: tuple[str, ...]
    search_path: tuple[str, ...] = ()
    """The folders that the file itself names for the loader, with $ORIGIN or @loader_path not yet replaced."""


def read_binary(path: Path) -> Binary:
    with path.open("rb") as stream:
        magic = stream.read(4)
    try:
        if magic == b"\x7fELF":
            return _read_elf(path)
        if magic[:2] == b"MZ":
            return _read_pe(path)
        if magic in (b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"):
            return _read_mach_o(path)
    except (ValueError, OverflowError, struct.error, OSError) as error:
        raise DamagedFileError(f"{path} is truncated or damaged ({error})", "Get the file again.") from None
    raise DamagedFileError(f"{path} is not an ELF, PE or Mach-O file", "Get the file again.")


def elf_names_contain(path: Path, pattern: bytes) -> bool:
    """Whether a regular expression is found in the mangled name of any dynamic symbol of an ELF file."""
    from elftools.elf.elffile import ELFFile

    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        names = ELFFile(stream).get_section_by_name(".dynstr")
        start, size = (names["sh_offset"], names["sh_size"]) if names else (0, len(data))
        return re.search(pattern, data[start : start + size]) is not None


def _read_elf(path: Path) -> Binary:
    from elftools.common.exceptions import ELFError
    from elftools.elf.dynamic import DynamicSegment
    from elftools.elf.elffile import ELFFile

    values: dict[str, list[str]] = {"needed": [], "rpath": [], "runpath": []}
    with path.open("rb") as stream:
        try:
            elf = ELFFile(stream)
            for segment in elf.iter_segments():
                if segment["p_offset"] + segment["p_filesz"] > path.stat().st_size:
                    raise ValueError("a segment ends after the end of the file")
                for tag in segment.iter_tags() if isinstance(segment, DynamicSegment) else ():
                    for kind, found in values.items():
                        if hasattr(tag, kind):
                            found.append(getattr(tag, kind))
        except ELFError as error:
            raise ValueError(error) from None
    machine = str(elf["e_machine"])
    folders = ":".join(values["runpath"] or values["rpath"]).split(":")
    target = target_of("linux", _ELF_MACHINES.get(machine, machine.removeprefix("EM_")))
    return Binary(path, target, tuple(values["needed"]), tuple(filter(None, folders)))


def _read_pe(path: Path) -> Binary:
    import pefile

    try:
        with pefile.PE(str(path), fast_load=True) as image:
            image.parse_data_directories(
                [pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_IMPORT"]], import_dllnames_only=True
            )
            needed = tuple(entry.dll.decode() for entry in getattr(image, "DIRECTORY_ENTRY_IMPORT", ()))
            machine = image.FILE_HEADER.Machine
    except pefile.PEFormatError as error:
        raise ValueError(error) from None
    return Binary(path, target_of("windows", _PE_MACHINES.get(machine, hex(machine))), needed)


def _read_mach_o(path: Path) -> Binary:
    from macholib.mach_o import LC_LOAD_DYLIB, LC_REEXPORT_DYLIB, LC_RPATH
    from macholib.MachO import MachO

    image = MachO(str(path), allow_unknown_load_commands=True).headers[0]

    def texts_of(*kinds: int) -> tuple[str, ...]:
        return tuple(data.split(b"\0")[0].decode() for command, _, data in image.commands if command.cmd in kinds)

    target = target_of("macos", _MACH_O_CPUS.get(image.header.cputype, hex(image.header.cputype)))
    return Binary(path, target, texts_of(LC_LOAD_DYLIB, LC_REEXPORT_DYLIB), texts_of(LC_RPATH))
