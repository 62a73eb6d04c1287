"""The names of kernels, and the libraries and kernels that `known.toml` exempts."""

import ctypes
import fnmatch
import functools
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


@functools.cache
def spellings(symbol: str) -> tuple[str, ...]:
    """The names that a kernel goes by, the plainest first: `ops::add`, `add`, `ops::add<float>`, and the symbol."""
    full = _demangler()(symbol) if symbol.startswith("_Z") else None
    if full is None:
        return (symbol,)
    full = full.removeprefix("void ").replace("(anonymous namespace)::", "")
    plain, end, depth = "", len(full), 0
    for index, character in enumerate(full):
        if character == "(" and not depth:
            end = index
            break
        depth += character == "<"
        if not depth:
            plain += character
        depth -= character == ">" and depth > 0
    plain = re.split(r"\s", plain.strip())[-1] or symbol  # What comes before is a return type, such as `enable_if`.
    return tuple(dict.fromkeys([plain, plain.rpartition("::")[2], full[:end], symbol]))


@functools.cache
def _demangler() -> Callable[[str], str | None]:
    for name in "libstdc++.so.6", "libc++abi.so.1", "libc++abi.dylib":
        try:
            demangle, free = ctypes.CDLL(name)["__cxa_demangle"], ctypes.CDLL(None)["free"]
            break
        except (OSError, AttributeError):
            continue
    else:
        return lambda symbol: None
    demangle.restype = ctypes.c_void_p

    def demangled(symbol: str) -> str | None:
        address = demangle(symbol.encode(), None, None, ctypes.byref(ctypes.c_int()))
        if not address:
            return None
        text = ctypes.string_at(address).decode(errors="replace")
        free(ctypes.c_void_p(address))
        return text

    return demangled


if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def is_covered(path: str) -> bool:
    packages, files, _ = load()
    installed = re.search(r".*/(?:site|dist)-packages/([^/]+)/", path)
    return bool(files.match(path.rpartition("/")[2]) or (installed and packages.match(installed[1])))


def passes(symbol: str) -> bool:
    return any(map(load()[2].match, spellings(symbol)))


def remedy(symbol: str) -> str:
    names = spellings(symbol)
    return str(next(row["text"] for row in _table()["remedies"] if any(map(_any_of(row["names"]).match, names))))


@functools.cache
def _table() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


@functools.cache
def load() -> tuple[re.Pattern[str], re.Pattern[str], re.Pattern[str]]:
    """The patterns for packages, files and kernels."""
    table = _table()
    kernels = (name for row in table["kernels"] for name in row["names"])
    return _any_of(table["libraries"]["packages"]), _any_of(table["libraries"]["files"]), _any_of(kernels)


def _any_of(globs: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs)))
