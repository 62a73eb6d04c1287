"""Audit CuPy's kernels.

CuPy launches from Cython, which honours a subclass's methods but no patch. So it is given a `Module` that reads what it
loads, and that hands out a `Function` of ours for a suspect kernel. Other kernels cost nothing to launch.
"""

import gc
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from d9m._adapters.cuda import CUPY, verdicts
from d9m._core import patches, report, scopes
from d9m._core.uncompiled import uncompiled
from d9m._kernels import images
from d9m._kernels.images import CLEAN, Verdict

_function: Any = sys.modules["cupy.cuda.function"]

# By id, what was loaded with no guard open. It is never unloaded, since a CUDA graph may hold it.
_retired: dict[int, object] = {}
_adopted: dict[int, "Module"] = {}


class Function(_function.Function):  # type: ignore[misc]
    verdict = CLEAN

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._audit()
        return super().__call__(*args, **kwargs)

    @uncompiled
    def linear_launch(self, *args: Any, **kwargs: Any) -> Any:
        self._audit()
        return super().linear_launch(*args, **kwargs)

    def _audit(self) -> None:
        if scopes.OPEN:
            verdicts.enforce(self.verdict, CUPY)


class Module(_function.Module):  # type: ignore[misc]
    verdict = CLEAN
    loaded: Any = None  # The module that owns the code, if this one only stands in for it.

    @uncompiled
    def load(self, image: bytes) -> None:
        self.verdict = verdicts.unknown(images.of_image(image))
        super().load(image)

    def get_global_var(self, name: str | bytes) -> Any:
        return _function.Module.get_global_var(self.loaded or self, name)

    @uncompiled
    def get_function(self, name: str | bytes) -> Any:
        function = _function.Module.get_function(self.loaded or self, name)
        symbol = name.decode() if isinstance(name, bytes) else name
        suspects = {symbol: self.verdict.suspects[symbol]} if symbol in self.verdict.suspects else {}
        if suspects or self.verdict.gap:
            address, function = function.ptr, Function.__new__(Function)
            function.ptr, function.verdict = address, Verdict(suspects, self.verdict.gap)
        function.module = self
        return function


def watch(cupy: ModuleType, undo: ExitStack) -> None:
    stand_in = SimpleNamespace(**{**vars(_function), "Module": Module})
    patches.set_attribute(cupy.cuda.compiler, "function", stand_in, undo)
    patches.wrap(cupy._core.raw, "_get_raw_module", _adopting, undo)
    _forget_unread(cupy)


def _adopting(get_module: Any) -> Callable[..., Any]:
    """A raw module may have state in its global variables, so one that was loaded unread is kept, and read now."""

    @uncompiled
    def get_audited(*args: Any) -> Any:
        module = get_module(*args)
        if isinstance(module, Module):
            return module
        with verdicts.fail_safe(CUPY):
            if id(module) not in _adopted:
                stand_in = Module()
                stand_in.loaded = module
                stand_in.verdict = images.attempt(lambda: read(*args))
                if module.mapping is not None:
                    stand_in._set_mapping(module.mapping)
                _adopted[id(module)] = stand_in
            return _adopted[id(module)]
        return module

    def read(code: str | None, path: str, *rest: Any) -> Verdict:
        if code is None:
            return verdicts.unknown(images.of_image(Path(path).read_bytes()))
        verdict: Verdict = get_module.__wrapped__(code, path, *rest).verdict  # A second copy, from CuPy's disk cache.
        return verdict

    return get_audited


def _forget_unread(cupy: ModuleType) -> None:
    """Take out of CuPy's caches the kernels that it loaded with no guard open, so that it asks for them again."""
    unread = {
        id(each): each
        for each in gc.get_objects()
        if type(each) is _function.Function and not isinstance(each.module, Module) and id(each) not in _retired
    }
    if not unread:
        return
    jit = getattr(sys.modules.get("cupyx.jit._interface"), "_JitRawKernel", None)
    caches: list[Any] = []
    for owner in gc.get_objects():
        kind = type(owner)  # `isinstance` would wake lazy objects.
        if issubclass(kind, cupy.ElementwiseKernel):
            caches.append(owner._elementwise_kernel_memo)
        elif issubclass(kind, cupy.ufunc):
            caches.append(owner._kernel_memo)
        elif issubclass(kind, cupy.RawKernel):
            caches += [each for each in gc.get_referents(owner) if type(each) is list]
        elif kind is jit:
            caches.append(owner._cache)
        elif kind is dict and _is_memo(owner):
            caches.append(owner)

    for cache in filter(None, caches):
        for key, value in list(cache.items() if isinstance(cache, dict) else enumerate(cache)):
            function = value[0] if type(value) is tuple and value else value
            if id(function) in unread:
                _retired[id(function)] = function
                if isinstance(cache, dict):
                    cache.pop(key, None)
                else:
                    cache[key] = None
    if unread.keys() - _retired.keys():
        report.unchecked(CUPY, "some were loaded before the guard opened, and are held outside CuPy's caches")


def _is_memo(table: dict[Any, Any]) -> bool:
    """`cupy.memoize` hides its tables, but their keys have one shape: a device, the arguments, and any keywords."""
    key = next(iter(table), None)
    return type(key) is tuple and tuple(map(type, key)) in ((int, tuple), (int, tuple, frozenset))
