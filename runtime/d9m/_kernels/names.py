"""Make a kernel's symbol readable."""

import ctypes
import functools
import re
from collections.abc import Callable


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
