"""The libraries and kernels that `known.toml` exempts, and the remedies for the others."""

import fnmatch
import functools
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from d9m._kernels import names

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def is_covered(path: str) -> bool:
    packages, files, _ = load()
    installed = re.search(r".*/(?:site|dist)-packages/([^/]+)/", path)
    return bool(files.match(path.rpartition("/")[2]) or (installed and packages.match(installed[1])))


def passes(symbol: str) -> bool:
    return any(map(load()[2].match, names.spellings(symbol)))


def remedy(symbol: str) -> str:
    spellings = names.spellings(symbol)
    return str(next(row["text"] for row in _table()["remedies"] if any(map(_any_of(row["names"]).match, spellings))))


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
