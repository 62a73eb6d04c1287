"""Give a verdict on compiled GPU code, in any of its wrappings: PTX, a cubin, a fat binary or a library."""

import logging
import mmap
import os
import struct
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from d9m._kernels import cache, elf, machine, ptx, sass
from d9m._kernels.machine import Unreadable

MAGIC = b"\x50\xed\x55\xba"

_START = MAGIC + struct.pack("<HH", 1, 16)  # The version, and the length of this header.
_CUBIN = 2
_PIECE = 4 << 20  # As stored. Unpacked, it is some twenty times as much.
_AMD_BUNDLE = (b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB")
_CUDA_MACHINE = (190).to_bytes(2, "little")
_BATCH = 64 << 20
_QUICK = 4 << 20  # This much stored code takes a second or two to read.
ROCM = "the audit cannot read code for AMD GPUs"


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


class Verdict(NamedTuple):
    suspects: Mapping[str, str] = {}  # By the kernel's symbol, the instruction that adds floats atomically.
    gap: str | None = None  # Why some of the code was not read.


CLEAN = Verdict()
UNREAD = Verdict(gap="it has launched nothing yet")


def attempt(read: Callable[[], Verdict]) -> Verdict:
    """Turn any failure into a gap."""
    try:
        verdict = read()
    except Exception as error:
        return Verdict(gap=reason(error))
    return CLEAN if verdict == CLEAN else verdict


def reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unreadable) else f"the audit failed with {error!r}"


def of_image(image: bytes) -> Verdict:
    """Judge what `cuModuleLoadData` would take."""
    return attempt(lambda: _cached(image, lambda: _read_image(image)))


def of_library(path: str, for_nvidia: bool = True, generations: Sequence[int] = (), quick: bool = False) -> Verdict:
    """Judge the code that a library holds for one maker's GPUs. With `quick`, a long read gives `UNREAD` instead."""

    def read() -> Verdict:
        with _opened(path) as (data, sections):
            if (code := sections.get(".nv_fatbin" if for_nvidia else ".hip_fatbin")) is None:
                return CLEAN
            if not for_nvidia:
                raise Unreadable(ROCM)

            def scan() -> Verdict:
                # With the second section, the library registers its kernels by name, so `holds` can tell them.
                if quick and code.size > _QUICK and ".nvFatBinSegment" in sections:
                    return UNREAD
                if code.size > _QUICK:
                    logging.getLogger("d9m").warning("d9m is reading the GPU code in %s. It keeps the result.", path)
                return _read_containers(pieces(data, code.offset, code.offset + code.size, generations))

            # Some package managers give every file one fixed time of modification, so the time of change counts too.
            status = os.stat(path)
            return _cached(
                ascii((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns, *generations)).encode(), scan
            )

    return attempt(read)


def holds(path: str, symbols: Sequence[str]) -> bool:
    """Whether a library registers most of these kernels. Libraries share a few, and may leave a few unnamed."""
    sample = symbols[:: len(symbols) // 16 + 1]
    with _opened(path) as (data, sections):
        text = sections[".rodata"]
        found = [data.find(f"{each}\0".encode(), text.offset, text.offset + text.size) >= 0 for each in sample]
    return 2 * sum(found) > len(found)


@contextmanager
def _opened(path: str) -> Iterator[tuple[mmap.mmap, dict[str, elf.Section]]]:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        sections = elf.Elf(data).sections if data[: len(elf.MAGIC)] == elf.MAGIC else []
        yield data, {section.name: section for section in sections}


def _cached(key: bytes, read: Callable[[], Verdict]) -> Verdict:
    if (suspects := cache.load(key)) is not None:
        return Verdict(suspects)
    verdict = read()
    if verdict.gap is None:  # A gap may close, when the user installs a tool.
        cache.store(key, dict(verdict.suspects))
    return verdict


def _read_image(image: bytes) -> Verdict:
    if image.startswith(_AMD_BUNDLE) or (image.startswith(elf.MAGIC) and image[18:20] != _CUDA_MACHINE):
        raise Unreadable(ROCM)
    if image.startswith(elf.MAGIC):
        return Verdict(sass.suspects([sass.Cubin(image)]))
    if image.startswith(MAGIC):
        return _read_containers([image])
    text = image.decode(errors="replace")
    if ".version" not in text or ".target" not in text:
        raise Unreadable("the code is neither PTX, a cubin nor a fat binary")
    return Verdict(ptx.suspects(text))


def _read_containers(containers: Iterable[bytes]) -> Verdict:
    """A kernel is a suspect if any of its forms is. It is a gap if none of them can be read."""
    suspects: dict[str, str] = {}
    read: set[str] = set()
    failed: dict[str, str] = {}
    for container in containers:
        with tempfile.TemporaryDirectory(prefix="d9m-") as folder:
            Path(folder, "code.fatbin").write_bytes(container)
            machine.run("cuobjdump", "-xelf", "all", "-xptx", "all", "code.fatbin", folder=folder)
            for cubins in _by_generation(sorted(Path(folder).glob("*.cubin"))):
                kernels = [name for cubin in cubins for name in cubin.kernels]
                try:
                    suspects.update(sass.suspects(cubins))
                    read.update(kernels)
                except Unreadable as error:
                    failed.update(dict.fromkeys(kernels, str(error)))
            for file in sorted(Path(folder).glob("*.ptx")):
                text = file.read_text(encoding="utf-8", errors="replace")
                suspects = ptx.suspects(text) | suspects
                read.update(ptx.kernels(text))
    return Verdict(suspects, next((why for name, why in failed.items() if name not in read), None))


def _by_generation(files: Iterable[Path]) -> Iterator[list[sass.Cubin]]:
    groups: dict[int, list[sass.Cubin]] = {}
    size = 0
    for file in files:
        cubin = sass.Cubin(file.read_bytes())
        groups.setdefault(cubin.generation, []).append(cubin)
        size += sum(map(len, cubin.code.values()))
        if size > _BATCH:
            yield from groups.values()
            groups, size = {}, 0
    yield from groups.values()
