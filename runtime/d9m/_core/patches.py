"""Change a setting, and record on `undo` how to put it back."""

import functools
import os
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from typing import Any


def set_attribute(owner: object, name: str, value: object, undo: ExitStack) -> None:
    previous = getattr(owner, name)
    setattr(owner, name, value)
    undo.callback(setattr, owner, name, previous)


def set_item(mapping: MutableMapping[Any, Any], key: object, value: object, undo: ExitStack) -> None:
    if key in mapping:
        undo.callback(mapping.__setitem__, key, mapping[key])
    else:
        undo.callback(mapping.pop, key, None)
    mapping[key] = value


def set_variable(name: str, value: str, undo: ExitStack) -> None:
    set_item(os.environ, name, value, undo)


def wrap(owner: object, name: str, around: Callable[[Any], Callable[..., Any]], undo: ExitStack) -> None:
    """Replace a function with `around(function)`, unless an open guard has done so."""
    original = getattr(owner, name)
    if getattr(original, "_d9m_wrapper", False):
        return
    wrapper = functools.wraps(original)(around(original))
    vars(wrapper)["_d9m_wrapper"] = True
    setattr(owner, name, wrapper)

    @undo.callback
    def unwrap() -> None:
        if getattr(owner, name) is wrapper:  # A replacement that the program has made since is not ours to remove.
            setattr(owner, name, original)
