"""Cut the fat binaries of a library down to the code that a GPU would load, in pieces of a bounded size."""

import mmap
import struct
from collections.abc import Collection, Iterator
from typing import NamedTuple

MAGIC = b"\x50\xed\x55\xba"

_START = MAGIC + struct.pack("<HH", 1, 16)  # The version, and the length of this header.
_CUBIN = 2
_PIECE = 4 << 20  # As stored. Unpacked, it is some twenty times as much.


class _Entry(NamedTuple):
    kind: int
    generation: int
    start: int
    end: int


def pieces(data: bytes | mmap.mmap, start: int, end: int, generations: Collection[int] = ()) -> Iterator[bytes]:
    """Fat binaries that together hold the code for GPUs of these generations, such as 90, or with none for any."""
    piece = bytearray()
    while (found := data.find(_START, start, end)) >= 0:
        start = found + 16 + struct.unpack_from("<Q", data, found + 8)[0]
        for entry in _loaded(list(_entries(data, found + 16, start)), generations):
            piece += data[entry.start : entry.end]
            if len(piece) > _PIECE:
                yield _START + struct.pack("<Q", len(piece)) + piece
                piece.clear()
    if piece:
        yield _START + struct.pack("<Q", len(piece)) + piece


def _entries(data: bytes | mmap.mmap, start: int, end: int) -> Iterator[_Entry]:
    while start < end:
        kind, header, size, generation = struct.unpack_from("<H2xIQ12xI", data, start)
        yield _Entry(kind, generation, start, start := start + max(header, 1) + size)


def _loaded(entries: list[_Entry], generations: Collection[int]) -> list[_Entry]:
    """A GPU takes machine code of its own family. If one finds none, it compiles another form, and all are read."""
    cubins = [entry for entry in entries if entry.kind == _CUBIN]
    taken = [[each for each in cubins if gpu // 10 * 10 <= each.generation <= gpu] for gpu in generations]
    return sorted(set().union(*taken)) if taken and all(taken) else entries
