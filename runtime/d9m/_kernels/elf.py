"""Read the sections, symbols and relocations of a 64-bit little-endian ELF file: a library or a cubin."""

import mmap
import struct
from collections.abc import Iterator
from typing import NamedTuple

MAGIC = b"\x7fELF\x02\x01"

_SYMTAB, _RELA, _REL = 2, 4, 9
_EXTENDED = 0xFFFF


class Section(NamedTuple):
    name: str
    type: int
    offset: int
    size: int
    link: int
    info: int


class Symbol(NamedTuple):
    name: str
    is_function: bool
    other: int
    section: int


class Elf:
    def __init__(self, data: bytes | mmap.mmap) -> None:
        self._data = data
        self.abi_version = data[8]
        table, self.flags, size, count, names = struct.unpack_from("<QI6xHHH", data, 40)

        def header(index: int) -> tuple[int, ...]:
            return struct.unpack_from("<II16xQQII", data, table + index * size)

        self.sections: list[Section] = []
        if table:
            # Numbers too large for the file's header are kept in the first section's.
            strings = header(header(0)[4] if names == _EXTENDED else names)[2]
            rows = map(header, range(count or header(0)[3]))
            self.sections = [Section(self._string(strings + name), *rest) for name, *rest in rows]

    def contents(self, section: Section) -> bytes:
        return self._data[section.offset : section.offset + section.size]

    def symbols(self) -> list[Symbol]:
        return [
            Symbol(self._string(self.sections[table.link].offset + name), info & 0xF == 2, other, section)
            for table in self.sections
            if table.type == _SYMTAB
            for name, info, other, section in struct.iter_unpack("<IBBH16x", self.contents(table))
        ]

    def references(self) -> Iterator[tuple[Section, int]]:
        """Each section that mentions a symbol, with the symbol's number."""
        for table in self.sections:
            if table.type in (_REL, _RELA):
                for (symbol,) in struct.iter_unpack("<12xI" if table.type == _REL else "<12xI8x", self.contents(table)):
                    yield self.sections[table.info], symbol

    def _string(self, start: int) -> str:
        return self._data[start : self._data.find(b"\0", start)].decode(errors="replace")
