"""Keep the compiler from making a kernel that varies."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from d9m._adapters.torch import checks
from d9m._core import report
from d9m._core.errors import Offence
from d9m._core.patches import intercept, set_item
from d9m._ops.torch import routes, scans
from d9m._ops.torch.dropin import Op
from d9m._ops.torch.registry import fingerprint, opaque

_GENERATION = 2  # Raise it with any change to what the compiler makes under a guard.
_MULTIPROCESSORS = 132  # An H100's. Inductor splits a scan when there are too few rows to keep them busy.


def key_cache(codecache: ModuleType, undo: ExitStack) -> None:
    """Otherwise code that was cached without the guard, with other options or with other ops would be loaded."""

    def keyed(initialise: Op, self: Any, /, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        policy = checks.policy()
        self.d9m = policy and (_GENERATION, policy.substitute, policy.preview, fingerprint())

    intercept(codecache.FxGraphHashDetails, "__init__", keyed, undo)


def lower_scans(lowering: ModuleType, undo: ExitStack) -> None:
    """Make Inductor call torch's scans, which the guard covers. Its own split a long scan in a way that varies."""
    for name in ("cumsum", "cumprod", "logcumsumexp"):
        op, fallback = getattr(torch.ops.aten, name).default, getattr(lowering, f"fallback_{name}")
        if op in lowering.lowerings:
            set_item(lowering.lowerings, op, _lowering(lowering, name, lowering.lowerings[op], fallback), undo)


def _lowering(lowering: ModuleType, name: str, original: Op, fallback: Op) -> Callable[..., Any]:
    def lower(input: Any, dim: int, **options: Any) -> Any:
        policy, dtype = checks.policy(), options.get("dtype") or input.get_dtype()
        on_gpu = input.get_device().type in routes.DEVICES
        if policy is None or not dtype.is_floating_point:
            return original(input, dim, **options)
        if not policy.substitute and (on_gpu or policy.preview) and _would_split(_sizes(lowering, input), dim):
            checked = lowering.fallback_handler(_split_scan, add_to_fallback_set=False)
            return checked(name, lowering.to_dtype(input, dtype), dim)
        return (fallback if on_gpu else original)(input, dim, **options)

    return lower


def _sizes(lowering: ModuleType, input: Any) -> list[int]:
    known = lowering.V.graph.sizevars
    if hasattr(known, "optimization_hint"):
        return [known.optimization_hint(size) for size in input.get_size()]
    return [known.size_hint(size, fallback=1) for size in input.get_size()]


def _would_split(sizes: list[int], dim: int) -> bool:
    """Inductor's rule, for a contiguous input."""
    if not sizes or not all(sizes):
        return False
    rows = math.prod(sizes) // sizes[dim]
    if math.prod(sizes[dim % len(sizes) + 1 :]) == 1:
        return rows < 2 * _MULTIPROCESSORS and sizes[dim] > 8192
    return rows < 64 * _MULTIPROCESSORS and sizes[dim] > 128


@opaque("(str name, Tensor input, int dim) -> Tensor", lambda name, input, dim: input.new_empty(input.shape))
def _split_scan(name: str, input: Tensor, dim: int) -> Tensor:
    """Judged when it runs, since compiled code outlives the guard that it was compiled under."""
    policy = checks.policy()
    if policy and not policy.substitute and (input.device.type in routes.DEVICES or checks.is_previewed(policy)):
        why = "Inductor splits a long scan among blocks of threads, which take their carry in no fixed order."
        remedy = f"Use `d9m.torch.{name}`, or leave the guard's `substitute` on."
        report.offend(Offence(name, "may give another result on each run when compiled", why, remedy, (name,)))
    result: Tensor = scans.opaque_scan(name, input, dim)
    return result
