"""Reads macOS programs, dylibs and objects. macholib would load all of libtorch's 300 MB to do the same."""

import struct
from collections.abc import Iterator
from pathlib import Path

from torchsmith.binary.model import Binary, Symbols, Wanted
from torchsmith.binary.raw import Data, part, text_at
from torchsmith.system.target import target_of

MAGIC, UNIVERSAL_MAGIC = b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"
LOAD_DYLIB, LOAD_WEAK_DYLIB, REEXPORT_DYLIB, RPATH = 0xC, 0x80000018, 0x8000001F, 0x8000001C

_CPUS = {0x01000007: "x86_64", 0x0100000C: "aarch64"}
_SYMTAB, _ID_DYLIB, SEGMENT, _LOAD_UPWARD_DYLIB, _VERSION_MIN, _BUILD_VERSION = 2, 0xD, 0x19, 0x80000023, 0x24, 0x32
_MH_OBJECT, _MH_EXECUTE = 1, 2
_N_EXT, _N_TYPE, _N_PEXT, _N_STAB, _N_WEAK_REF = 0x1, 0xE, 0x10, 0xE0, 0x40
HEADER_BYTES = 32
LOADING = (LOAD_DYLIB, LOAD_WEAK_DYLIB, REEXPORT_DYLIB, _LOAD_UPWARD_DYLIB)


def is_mach_o(start: bytes) -> bool:
    # A Java class starts as a universal binary does, and has its version, 45 or more, in place of the count.
    return start[:4] == MAGIC or (start[:4] == UNIVERSAL_MAGIC and int.from_bytes(start[4:8], "big") < 45)


class MachO:
    def __init__(self, data: Data, arch: str = "") -> None:
        """Of a universal binary, the part for `arch` is read, or else the one for Apple's own processors."""
        self.data = data
        self.start = 0
        if data[:4] == UNIVERSAL_MAGIC:
            table = part(data, 8, 20 * int.from_bytes(data[4:8], "big"))
            starts = {_CPUS.get(cpu): start for cpu, start in struct.iter_unpack(">I4xI8x", table)}
            self.start = starts.get(arch) or starts.get("aarch64") or starts["x86_64"]
        self.cpu, self.type, count = struct.unpack_from("<4xI4xII", data, self.start)
        self.commands = list(self._commands(count))
        for at in self.of_type(SEGMENT):
            offset, size = struct.unpack_from("<40xQQ", data, at)
            if self.start + offset + size > len(data):
                raise ValueError("a segment ends after the end of the file")

    def describe(self, path: Path) -> Binary:
        packed = [struct.unpack_from("<12xI", self.data, at)[0] for at in self.of_type(_BUILD_VERSION)]
        packed += [struct.unpack_from("<8xI", self.data, at)[0] for at in self.of_type(_VERSION_MIN)]
        return Binary(
            path,
            target_of("macos", _CPUS.get(self.cpu, hex(self.cpu))),
            self._texts(LOAD_DYLIB, REEXPORT_DYLIB, _LOAD_UPWARD_DYLIB),
            self._texts(RPATH),
            kind="object" if self.type == _MH_OBJECT else "program" if self.type == _MH_EXECUTE else "library",
            own_name="".join(self._texts(_ID_DYLIB)),
            optional=self._texts(LOAD_WEAK_DYLIB),
            oldest_system=(packed[0] >> 16, packed[0] >> 8 & 0xFF) if packed else (),
        )

    def symbols(self) -> Symbols:
        """Without the underscore that Apple's compilers put before every name."""
        libraries = dict(enumerate(self._texts(*LOADING), 1))
        defined, wanted = set(), []
        for at in self.of_type(_SYMTAB):
            table_at, count, names_at = struct.unpack_from("<8x3I", self.data, at)
            table = part(self.data, self.start + table_at, 16 * count)
            for name_at, kind, details in struct.iter_unpack("<IBxH8x", table):
                if kind & (_N_STAB | _N_PEXT | _N_EXT) == _N_EXT:
                    name = text_at(self.data, self.start + names_at + name_at).removeprefix("_")
                    if kind & _N_TYPE:
                        defined.add(name)
                    elif not details & _N_WEAK_REF:
                        wanted.append(Wanted(name, libraries.get(details >> 8, "")))
        return Symbols(frozenset(defined), tuple(wanted), is_complete=not self._texts(REEXPORT_DYLIB))

    def _commands(self, count: int) -> Iterator[tuple[int, int]]:
        at = self.start + HEADER_BYTES
        for _ in range(count):
            command, size = struct.unpack_from("<II", self.data, at)
            if size < 8:
                raise ValueError("a load command has no size")
            yield command, at
            at += size

    def of_type(self, *types: int) -> list[int]:
        return [at for command, at in self.commands if command in types]

    def _texts(self, *types: int) -> tuple[str, ...]:
        places = (at + struct.unpack_from("<8xI", self.data, at)[0] for at in self.of_type(*types))
        return tuple(text_at(self.data, place) for place in places)
