"""Let TorchScript compile a call of one of our functions, as a call of the original."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import _jit_internal
from torch.jit import _builtins, _script, _state


def script_as(function: Callable[..., Any], original: Callable[..., Any]) -> None:
    """TorchScript has a registry for each of four kinds of function."""
    if (builtin := _builtins._find_builtin(original)) is not None:
        _builtins._register_builtin(function, builtin)
    elif not hasattr(original, "__code__"):
        return  # A method of `Tensor`, which TorchScript cannot call through the class either.
    elif original in _jit_internal.boolean_dispatched:
        _jit_internal.boolean_dispatched[function] = _jit_internal.boolean_dispatched[original]
    else:
        _state._jit_function_overload_caching[function] = _Overloads(original)
        vars(function)["__prepare_scriptable__"] = lambda: original


class _Overloads:
    """The names of a function's compiled overloads. They are compiled when TorchScript first asks."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original

    def __bool__(self) -> bool:
        return any(self)

    def __iter__(self) -> Iterator[str]:
        return (each.qualified_name for each in _script._get_overloads(self._original) or ())
