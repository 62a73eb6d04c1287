"""Polars' global stream. It cannot be read, so only the program's source can tell whether that has seeded it."""

import functools
import linecache
import os
import re
import sys
from contextlib import ExitStack
from types import ModuleType

from d9m._core import frames, streams
from d9m._core.keys import number
from d9m._core.patches import Patch

# Keras has a function of this name in `utils`, and many programs define their own.
_SEEDING = re.compile(r"(?<!utils)\.set_random_seed|from polars\S* import (\([^)]*|.*)(set_random_seed|\*)")

_is_ours = False  # Whether we have seeded it.
_came_under_a_seed = False  # Then its stream runs on through later guards.


def reseed() -> None:
    """Seed it from the seed in force, or else from entropy, unless the program may have a seed of its own there."""
    if "polars" in sys.modules and not _is_seeded_by_program(len(sys.modules), len(linecache.cache)):
        _seed()


def after_fork() -> None:
    """Left alone, it takes entropy at its first draw, and so would differ between children."""
    if _is_ours:
        reseed()


def _seed() -> None:
    global _is_ours
    if seed := getattr(sys.modules["polars"], "set_random_seed", None):  # A module of the user's may have this name.
        _is_ours, root = True, streams.root()
        seed(number((root.key if root else os.urandom(16).hex(), "polars"), 64))


@functools.lru_cache(maxsize=1)
def _is_seeded_by_program(*version: int) -> bool:
    """`version` changes when code is loaded. A notebook's cells are only in `linecache`, and `-c` is in no file."""
    polars, running = sys.modules["polars"], [frame.f_code for frame in frames.stack()]
    files = {*linecache.cache, *(code.co_filename for code in running), *frames.users_modules()}
    files = {file for file in files if frames.owner(file) is frames.Owner.USER}
    modules = [vars(each) for each in sys.modules.copy().values() if type(each) is ModuleType]
    files |= {str(each.get("__file__")) for each in modules if each.get("pl", each.get("polars")) is polars}
    texts = ["".join(linecache.getlines(file)) for file in files]
    is_named = any("set_random_seed" in code.co_names for code in running if code.co_filename.startswith("<"))
    return is_named or any(_SEEDING.search(text) and re.search(r"\b(pl|polars)\b", text) for text in texts)


def _reach(polars: ModuleType, undo: ExitStack) -> None:
    global _came_under_a_seed
    if getattr(polars.__spec__, "_initializing", False):  # The program has had no time to seed it.
        _came_under_a_seed = True
        _seed()
    elif not _came_under_a_seed:
        reseed()
        undo.callback(reseed)


PATCHES = [Patch("polars", _reach, "Polars' global stream", wanted=streams.is_seeded, tried="Polars 2.2")]
