"""A file as lines of text that hold what it means, so that a time in a checkpoint is masked as one in a log is.

These lines are part of the trace format.
"""

import base64
import contextlib
import csv
import gzip
import hashlib
import io
import itertools
import json
import math
import os
import pickle
import re
import sqlite3
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from d9mlint.verify.masks import is_label

_CHUNK = 1 << 20
_LARGEST_PARSED = 1 << 28  # Bytes.
_LONGEST_LISTED = 64  # A longer list of numbers is data, and gets one line.
_DERIVED = "/.data/serialization_id"  # `torch.save` adds a hash of the other members.
_TENSOR = re.compile(r".*?(?:: [^:]*/data/(?P<key>\d+)|\.(?:h5|hdf5|npy|safetensors)): (?P<digest>.*)", re.DOTALL)
_CELL = re.compile(r'(?:"[^"]*"|[^,\t])*[,\t]?')
_ENCODED_PICKLE = re.compile(r'(?<=")gA[I-X][A-Za-z0-9+/]+=*(?=")')
_SVG_ID = re.compile(r'(?:(?<=\bid=")|(?<=href="#)|(?<=url\(#))[\w-]+')
_EPISODE = ["r", "l", "t"]  # Gym's record of one: its return, its length and its time.
_SET_OF_COLUMNS = re.compile(rb".*\btime/total_timesteps[,\r\n]")  # Stable-Baselines3's are in hash order.
_LISTS_ARE_SETS = {"adapter_config.json"}  # peft writes its sets of module names in hash order.


def lines_of(path: Path, start: int, own: str) -> Iterator[str]:
    """What a file holds from byte `start` on. `own` is the folder that `{run}` stood for."""
    with path.open("rb") as file:
        yield from _Reader(own).lines(file, path.name, path.stat().st_size, start)


def tensors_in(name: str, lines: Iterable[str]) -> set[str]:
    """Of a file's lines, those for a checkpoint's tensors, in whatever order it has them.

    PyTorch keeps a generator's state as bytes, which may differ with no harm once the last step is taken.
    """
    found: set[str] = set()
    states: set[str] = set()
    for last, line in itertools.pairwise(itertools.chain([""], lines)):
        if last.endswith(": torch.ByteStorage"):
            states.add(line.rpartition(": ")[2].strip("'"))
        elif (tensor := _TENSOR.fullmatch(f"{name}: {line}")) and tensor["key"] not in states:
            found.add(tensor["digest"])
    return found


class _Reader:
    def __init__(self, own: str) -> None:
        self._own = os.fsencode(own)

    def lines(self, file: Any, name: str, size: int, start: int = 0) -> Iterator[str]:
        file.seek(start)
        head = file.read(4096)
        file.seek(start)
        try:
            found = None if start else self._structured(file, name, size, head)
        except Exception:  # It only looked like that format, or is cut short. Its bytes are then compared.
            found = None
        file.seek(start)
        if found is not None:
            yield from found
        elif b"\0" not in head and "\ufffd" not in head.decode(errors="replace")[:-1]:
            yield from self._text(file, name, start)
        else:
            yield self._digest(file)

    def _text(self, file: Any, name: str, start: int) -> Iterator[str]:
        """A table's times get the label of their column."""
        file.seek(0)
        header = next((line for line in _decoded(file) if line[:1] != "#"), "") if name[-4:] in (".csv", ".tsv") else ""
        columns = [cell.strip('",\t\r') for cell in _CELL.findall(header)]
        labels = [f"{each}: " * is_label(each) for each in _spelled_out(columns)]
        has_labels = any(labels)
        file.seek(start)
        for line in _decoded(file):
            if has_labels and line != header and line[:1] != "#":
                line = "".join(map(str.__add__, itertools.chain(labels, itertools.repeat("")), _CELL.findall(line)))
            yield _ENCODED_PICKLE.sub(self._unpacked, line) if '"gA' in line else line

    def _unpacked(self, encoded: re.Match[str]) -> str:
        try:
            return "; ".join(self._pickles(io.BytesIO(base64.b64decode(encoded[0]))))
        except Exception:  # It only looked like a pickle.
            return encoded[0]

    def _structured(self, file: Any, name: str, size: int, head: bytes) -> list[str] | None:
        if head.startswith(b"PK\3\4"):
            return list(self._members(file))
        if head.startswith(b"\x1f\x8b"):
            with gzip.GzipFile(fileobj=file) as unpacked:
                return list(self.lines(unpacked, name.removesuffix(".gz"), size))
        if head[257:262] == b"ustar":
            return list(self._tarred(file))
        if name.endswith(".safetensors"):  # The order of its header is that of a hash map.
            header = json.loads(file.read(min(struct.unpack("<Q", file.read(8))[0], size)))
            return [*json.dumps(header, indent=0, sort_keys=True).splitlines(), self._digest(file)]
        if size > _LARGEST_PARSED:
            return None
        if re.match(rb"\x80[\2-\5]", head):
            return self._pickles(file)
        if re.match(rb"x[\1^\x9c\xda]", head):  # As joblib compresses.
            packed = zlib.decompressobj()
            data = packed.decompress(file.read(), _LARGEST_PARSED)
            return self._pickles(io.BytesIO(data)) if packed.eof and not packed.unused_data else None
        if head.startswith(b"SQLite format 3\0") and isinstance(file, io.BufferedReader):
            return list(_rows(Path(file.name)))
        if head.startswith(b"%PDF-"):  # Its date is text, between streams that are not.
            return [line if line.isprintable() else _short(ascii(line).encode()) for line in _decoded(file)]
        if name.endswith(".svg"):  # Matplotlib salts its ids.
            ids: dict[str, str] = {}
            return [_SVG_ID.sub(lambda each: ids.setdefault(each[0], str(len(ids))), line) for line in _decoded(file)]
        if ".tfevents." in name:
            return list(_events(file))
        if name.endswith(".csv") and _SET_OF_COLUMNS.match(head):
            header, *rows = csv.reader(_decoded(file), strict=True)
            return [": ".join(cell) for row in rows for cell in sorted(zip(header, row, strict=True))]
        if name in _LISTS_ARE_SETS:
            return json.dumps(json.load(file, object_hook=_with_sets_sorted), indent=0).splitlines()
        return None

    def _members(self, file: IO[bytes]) -> Iterator[str]:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                if not member.filename.endswith(_DERIVED):
                    with archive.open(member) as inner:
                        for line in self.lines(inner, member.filename.rpartition("/")[2], member.file_size):
                            yield f"{member.filename}: {line}"

    def _tarred(self, file: IO[bytes]) -> Iterator[str]:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                inner = archive.extractfile(member) if member.isfile() else io.BytesIO(os.fsencode(member.linkname))
                yield member.name
                for line in self.lines(inner, member.name.rpartition("/")[2], member.size):
                    yield f"{member.name}: {line}"

    def _pickles(self, file: Any) -> list[str]:
        found: list[str] = []
        while file.read(1):
            file.seek(-1, os.SEEK_CUR)
            found += _described(_Unpickler(file).load(), "value", {})
        return found

    def _digest(self, file: IO[bytes]) -> str:
        digest = hashlib.sha256()
        while data := file.read(_CHUNK):
            digest.update(data.replace(self._own, b"{run}"))
        return f"bytes with digest {digest.hexdigest()[:16]}"


def _decoded(file: IO[bytes]) -> Iterator[str]:
    return (line.decode(errors="surrogateescape").removesuffix("\n") for line in iter(file.readline, b""))


def _spelled_out(keys: list[Any]) -> list[Any]:
    return [*keys[:2], "elapsed", *keys[3:]] if keys[:3] == _EPISODE else keys


def _rows(path: Path) -> Iterator[str]:
    """Those of an SQLite database. Opened so, it takes no lock, and a log beside it is a file like any other."""
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
        for kind, table, statement in database.execute("SELECT type, name, sql FROM sqlite_master ORDER BY name"):
            yield repr(statement)
            if kind == "table":
                rows = database.execute('SELECT * FROM "{}"'.format(table.replace('"', '""')))
                for row in rows:
                    cells = (
                        _described(cell, column[0], {}) for cell, column in zip(row, rows.description, strict=True)
                    )
                    yield f"{table}: {', '.join(itertools.chain(*cells))}"


def _with_sets_sorted(table: dict[str, Any]) -> dict[str, Any]:
    return {
        key: sorted(each) if key.endswith("modules") and type(each) is list else each for key, each in table.items()
    }


class _Inert:
    """Stands for every class and function that a pickle names, and keeps what it is given. No code of theirs runs."""

    parts: list[Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> "_Inert":
        made = super().__new__(cls)
        made.parts = [*args, *([kwargs] if kwargs else [])]
        return made

    def __call__(self, *args: Any) -> "_Inert":
        return _Inert(self, *args)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.parts.append({key: value})

    def append(self, item: Any) -> None:
        self.parts.append(item)

    __setstate__ = add = append


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any) -> None:
        super().__init__(SimpleNamespace(read=file.read, readline=file.readline))  # With `peek` it would read ahead.
        self._file = file

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("joblib.numpy_pickle", "NumpyArrayWrapper"):
            return type(name, (_Inert,), {"__setstate__": lambda array, state: self._fill(array, state)})
        if module in ("builtins", "__builtin__") and name in ("set", "frozenset"):
            return frozenset if name == "frozenset" else set
        return type(name, (_Inert,), {"__module__": module})

    def persistent_load(self, key: Any) -> Any:
        return key

    def _fill(self, array: _Inert, state: dict[str, Any]) -> None:
        """joblib writes an array's items into the stream, after its description."""
        code, *_, (_, _, _, _, _, size, _, flags, *_) = state["dtype"].parts
        if flags & 1:  # It holds objects.
            items = _Unpickler(self._file).load()
        else:
            if state.get("numpy_array_alignment_bytes"):
                self._file.read(self._file.read(1)[0])
            items = self._file.read(math.prod(state["shape"]) * (size if size >= 0 else int(code[1:])))
        array.parts += state, items


def _described(value: Any, key: str, seen: dict[int, int]) -> Iterator[str]:
    """A line for each leaf, under the nearest key."""
    if isinstance(value, bytes | bytearray) and (seconds := _durations(key, value)):
        yield from (f"{key}: {each!r}" for each in seconds)
    elif isinstance(value, bytes | bytearray):
        yield f"{key}: bytes with digest {_short(bytes(value))}"
    elif isinstance(value, str) and (len(value) > 1000 or not value.isprintable()):
        yield f"{key}: text with digest {_short(value.encode(errors='surrogatepass'))}"
    elif isinstance(value, type):
        yield f"{key}: {value.__module__}.{value.__name__}"
    elif not isinstance(value, _Inert | dict | list | tuple | set | frozenset):
        yield f"{key}: {value!r}"
    elif id(value) in seen and not isinstance(value, tuple | frozenset):
        yield f"{key}: object {seen[id(value)]} again"
    elif isinstance(value, set | frozenset):
        yield f"{key}: a set of {sorted(str(list(_described(each, '', {**seen, id(value): 0}))) for each in value)}"
    elif isinstance(value, list | tuple) and len(value) > _LONGEST_LISTED and set(map(type, value)) <= {int, float}:
        yield f"{key}: {len(value)} numbers with digest {_short(repr(value).encode())}"
    else:
        if not isinstance(value, tuple):
            seen[id(value)] = len(seen)
        parts = value.parts if isinstance(value, _Inert) else value
        yield f"{key}: {type(value).__name__} of {len(parts)}"
        names = _spelled_out(list(parts)) if isinstance(parts, dict) else [key] * len(parts)
        for name, part in zip(names, parts.values() if isinstance(parts, dict) else parts, strict=True):
            is_plain = type(name) is str and name.isprintable()
            yield from _described(part, name if is_plain else " ".join(_described(name, "key", seen)), seen)


def _durations(key: str, data: bytes | bytearray) -> tuple[float, ...]:
    """An array's, as under `mean_fit_time`. One that is only called `time` or `duration` is as likely to be data."""
    found = struct.unpack(f"<{len(data) // 8}d", data) if "_" in key and not len(data) % 8 and is_label(key) else ()
    return found if all(each == 0 or each > 1e-12 for each in found) else ()


def _events(file: IO[bytes]) -> Iterator[str]:
    """The step, tag and value of each summary in TensorBoard's records. The rest is times, and the graph."""
    while header := file.read(12):
        event = dict(_fields(file.read(struct.unpack("<QI", header)[0] + 4)[:-4]))
        for _, summary in _fields(event.get(5, b"")):
            value = dict(_fields(summary))
            label = f"step {event.get(2, 0)} {value.pop(1, b'').decode()}"
            value.pop(9, None)  # A plug-in's notes, such as the time at which a session began.
            tensor = list(_fields(value.get(8, b"")))
            numbers = [value[2]] if 2 in value else [each for at, each in tensor if at in (4, 5) and (1, 1) in tensor]
            if len(numbers) == 1 and len(numbers[0]) == 4:
                yield f"{label}: {struct.unpack('<f', numbers[0])[0]!r}"
            elif texts := [each for at, each in tensor if at == 8]:
                yield from (f"{label}: {line}" for each in texts for line in each.decode("latin-1").split("\n"))
            else:
                yield f"{label}: bytes with digest {_short(repr(value).encode())}"


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Those of a protocol buffer, by number."""
    at = 0

    def varint() -> int:
        nonlocal at
        number = shift = 0
        while True:
            number |= (message[at] & 0x7F) << shift
            at, shift = at + 1, shift + 7
            if message[at - 1] < 0x80:
                return number

    while at < len(message):
        number, kind = divmod(varint(), 8)
        if kind == 0:
            yield number, varint()
        else:
            size = varint() if kind == 2 else {1: 8, 5: 4}[kind]
            at += size
            yield number, message[at - size : at]


def _short(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
