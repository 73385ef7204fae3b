"""Reads Windows programs and DLLs. pefile has the headers; it cuts long names, so the tables are read here."""

import struct
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import pefile

from torchsmith.binary.coff import MACHINES
from torchsmith.binary.model import Binary, Symbols, Wanted
from torchsmith.binary.raw import Data, part, text_at
from torchsmith.system.target import target_of

_EXPORTS, _IMPORTS, _RESOURCES, _DELAY_IMPORTS = 0, 1, 2, 13
_IS_DLL = 0x2000
_FIXED_FILE_INFO = b"\xbd\x04\xef\xfe"
_HEADER_BYTES = 1 << 16


class Pe:
    def __init__(self, data: Data) -> None:
        self.data = data
        (signature_at,) = struct.unpack_from("<I", data, 60)
        try:
            image = pefile.PE(data=data[: signature_at + _HEADER_BYTES].ljust(_HEADER_BYTES, b"\0"), fast_load=True)
        except pefile.PEFormatError as error:
            raise ValueError(error) from None
        self.header, self.optional = image.FILE_HEADER, image.OPTIONAL_HEADER
        table_at = signature_at + 24 + self.header.SizeOfOptionalHeader
        self.sections = list(struct.iter_unpack("<12xIII16x", part(data, table_at, 40 * self.header.NumberOfSections)))
        if any(size and offset + size > len(data) for _, size, offset in self.sections):
            raise ValueError("a section ends after the end of the file")

    def describe(self, path: Path) -> Binary:
        delayed = (self._text(name) for (name,) in self._records(self._directory(_DELAY_IMPORTS), "<4xI24x"))
        return Binary(
            path,
            target_of("windows", MACHINES.get(self.header.Machine, hex(self.header.Machine))),
            tuple(dict.fromkeys(library for library, _ in self._imports())),
            kind="library" if self.header.Characteristics & _IS_DLL else "program",
            optional=tuple(delayed),
            linker_version=(self.optional.MajorLinkerVersion, self.optional.MinorLinkerVersion),
        )

    def symbols(self) -> Symbols:
        """One that is imported or exported by number is named as in #12."""
        layout, by_number = ("<Q", 1 << 63) if self.optional.Magic == 0x20B else ("<I", 1 << 31)
        wanted = (
            Wanted(f"#{entry & 0xFFFF}" if entry & by_number else self._text(entry + 2), library)
            for library, table in self._imports()
            for (entry,) in self._records(table, layout)
        )
        return Symbols(frozenset(self._exports()), tuple(wanted))

    def file_version(self) -> tuple[int, ...]:
        if not (resources := self._directory(_RESOURCES)):
            return ()
        start = self._offset_of(resources)
        at = self.data.find(_FIXED_FILE_INFO, start, start + self.optional.DATA_DIRECTORY[_RESOURCES].Size)
        if at < 0:
            return ()
        minor, major, revision, build = struct.unpack_from("<4H", self.data, at + 8)
        return major, minor, build, revision

    def _directory(self, index: int) -> int:
        directories = self.optional.DATA_DIRECTORY
        return int(directories[index].VirtualAddress) if index < len(directories) else 0

    def _offset_of(self, address: int) -> int:
        for start, size, offset in self.sections:
            if 0 <= address - start < size:
                return int(address - start + offset)
        raise ValueError("a table lies in no section")

    def _text(self, address: int) -> str:
        return text_at(self.data, self._offset_of(address))

    def _records(self, address: int, layout: str) -> Iterator[tuple[int, ...]]:
        """Up to the one that is all zeros."""
        for at in count(self._offset_of(address), struct.calcsize(layout)) if address else ():
            if not any(record := struct.unpack_from(layout, self.data, at)):
                return
            yield record

    def _imports(self) -> Iterator[tuple[str, int]]:
        for names, library, addresses in self._records(self._directory(_IMPORTS), "<I8xII"):
            yield self._text(library), names or addresses

    def _exports(self) -> Iterator[str]:
        if not (directory := self._directory(_EXPORTS)):
            return
        first, functions, names, functions_at, names_at = struct.unpack_from(
            "<16x5I", self.data, self._offset_of(directory)
        )
        yield from (self._text(address) for address in self._addresses(names_at, names))
        addresses = self._addresses(functions_at, functions)
        yield from (f"#{number}" for number, address in enumerate(addresses, first) if address)

    def _addresses(self, table: int, length: int) -> tuple[int, ...]:
        return struct.unpack(f"<{length}I", part(self.data, self._offset_of(table), 4 * length)) if length else ()
