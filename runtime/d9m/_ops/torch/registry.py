"""Our kernels, as torch's dispatcher sees them."""

import functools
import hashlib
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import torch

from d9m._core.uncompiled import uncompiled

Function = TypeVar("Function", bound=Callable[..., Any])


class Replacement(NamedTuple):
    op: str
    kernel: Callable[..., Any]
    layouts: tuple[str, ...]  # Prefixes of dispatch keys.
    cpu_too: bool


_FAMILIES = (
    "bags convolution ctc grid indexing losses padding pooling reductions regions resampling scans sparse statistics"
    " unpooling"
)
_replacements: list[Replacement] = []
_library = torch.library.Library("d9m", "FRAGMENT")


def replacements() -> list[Replacement]:
    """A family lists its kernels when it is imported."""
    for family in _FAMILIES.split():
        importlib.import_module(f"{__package__}.{family}")
    return _replacements


@functools.cache
def fingerprint() -> bytes:
    """Of the source of all our ops. What is kept on disk about them must not outlive it."""
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))).digest()


def replaces(*ops: str, layouts: tuple[str, ...] = ("",), cpu_too: bool = False) -> Callable[[Function], Function]:
    """Note that under the guard, a function takes the place of these ops' kernels, by default aten's.

    It takes an op's inputs and returns new tensors, also where the op works in place or has `out=` arguments. It
    returns `NotImplemented` to leave a call to torch's kernel.
    """

    def decorate(kernel: Function) -> Function:
        _replacements.extend(Replacement(op, kernel, layouts, cpu_too) for op in ops)
        return kernel

    return decorate


def opaque(schema: str, fake: Callable[..., Any], *, waits: bool = False) -> Callable[[Function], Function]:
    """Make a function an op, so that `torch.compile` calls it and does not turn it back into atomic additions.

    `fake` returns empty results with the right strides. `torch.library.custom_op` would import the compiler. An op that
    `waits` for the GPU is kept out of the compiler's CUDA graphs.
    """

    def decorate(kernel: Function) -> Function:
        @uncompiled
        def exact(*args: Any) -> Any:
            with torch._C._DisableAutocast():  # A backward pass that is started under autocast runs under it.
                return kernel(*args)

        name = kernel.__name__.lstrip("_")
        _library.define(name + schema, tags=[torch.Tag.cudagraph_unsafe] if waits else [])
        _library.impl(name, exact, "CompositeExplicitAutograd")
        torch.library.register_fake(f"d9m::{name}", fake, lib=_library)
        return cast(Function, getattr(torch.ops.d9m, name).default)

    return decorate
