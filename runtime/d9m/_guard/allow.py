"""The names that `allow` takes."""

import functools
import re
from collections.abc import Iterable

from d9m._adapters.tf import hazards as tf_hazards
from d9m._adapters.torch import hazards as torch_hazards
from d9m._core import tables

_LIBRARY_PATH = re.compile(r"(?:torch|torchvision|nn|F|Tensor|aten|tensorflow|tf|keras)(?:\.\w+)*\.(\w+)")
_OPERATOR = re.compile(r"(\w+)::(\w+)(\.\w+)?")


def checked(allow: Iterable[str]) -> tuple[str, ...]:
    """Spell each name as offences do, and raise for one that is neither an op's nor a kernel's."""
    if isinstance(allow, str):
        raise TypeError(f"`allow` takes a list of names: write `allow=[{allow!r}]`")
    if not isinstance(allow, Iterable):
        raise TypeError(f"`allow` takes a list of names, not {allow!r}")
    return tuple(dict.fromkeys(map(_spelled, allow)))


def _spelled(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"`allow` takes the names of ops and kernels as strings, not {name!r}")
    if name.startswith("kernel:") and name != "kernel:":
        return name
    known = _known()
    if name in known:
        return name
    if (match := _LIBRARY_PATH.fullmatch(name)) and match[1] in known:
        return match[1]
    if match := _OPERATOR.fullmatch(name):
        if match[3]:
            raise ValueError(f"`allow` takes an operator with all its overloads: write {name.partition('.')[0]!r}")
        # Whether torch has any other operator is checked once it is imported.
        return match[2] if match[1] == "aten" and match[2] in {"put_", *torch_hazards.NAMES} else name
    if "kernel" in name.lower() and name != "kernel:":
        return f"kernel:{name}"

    import difflib

    close = difflib.get_close_matches(re.split(r"\.|::", name)[-1], sorted(known), n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    raise ValueError(f"`allow` names {name!r}, which is no op that the guard knows. {hint}A kernel is `kernel:NAME`.")


@functools.cache
def _known() -> frozenset[str]:
    return frozenset([*tables.op_names(), *torch_hazards.NAMES, *tf_hazards.NAMES])
