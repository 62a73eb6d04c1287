"""Give a verdict on compiled GPU code, in any of its wrappings: PTX, a cubin, a fat binary or a library."""

import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from d9m._kernels import cache, elf, ptx, sass, tools
from d9m._kernels.machine import Unreadable

_FAT_BINARY = b"\x50\xed\x55\xba"
_AMD_BUNDLE = (b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB")
_CUDA_MACHINE = (190).to_bytes(2, "little")
_BATCH = 128 << 20

ROCM = "the audit cannot read code for AMD GPUs"


class Verdict(NamedTuple):
    suspects: Mapping[str, str] = {}  # By the kernel's symbol, the instruction that adds floats atomically.
    gap: str | None = None  # Why some of the code was not read.


CLEAN = Verdict()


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


def of_library(path: str, for_nvidia: bool = True) -> Verdict:
    """Judge the code that a library holds for one maker's GPUs."""

    def read() -> Verdict:
        with open(path, "rb") as file:
            if file.read(len(elf.MAGIC)) != elf.MAGIC:
                return CLEAN
            status = os.fstat(file.fileno())
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                sections = {section.name for section in elf.Elf(data).sections}
        if (".nv_fatbin" if for_nvidia else ".hip_fatbin") not in sections:
            return CLEAN
        if not for_nvidia:
            raise Unreadable(ROCM)
        # Some package managers give every file one fixed time of modification, so the time of change counts too.
        key = ascii((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
        return _cached(key, lambda: _read_container(path))

    return attempt(read)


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
    if image.startswith(_FAT_BINARY):
        with tempfile.TemporaryDirectory(prefix="d9m-") as folder:
            path = Path(folder, "image.fatbin")
            path.write_bytes(image)
            return _read_container(str(path))
    text = image.decode(errors="replace")
    if ".version" not in text or ".target" not in text:
        raise Unreadable("the code is neither PTX, a cubin nor a fat binary")
    return Verdict(ptx.suspects(text))


def _read_container(path: str) -> Verdict:
    """A kernel is a suspect if its code for any GPU is. It is a gap if none of its forms can be read."""
    suspects: dict[str, str] = {}
    read: set[str] = set()
    failed: dict[str, str] = {}
    with tempfile.TemporaryDirectory(prefix="d9m-") as folder:
        tools.run("cuobjdump", "-xelf", "all", "-xptx", "all", os.path.abspath(path), folder=folder)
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
