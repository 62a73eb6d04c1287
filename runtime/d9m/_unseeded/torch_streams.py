"""Watch PyTorch's global streams.

Every random op ends in one of a few kernels. They are watched in the dispatcher, where TorchScript and compiled code
pass too, and no Python function has to change.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from d9m._adapters.torch.versions import is_recent
from d9m._core.patches import wrap
from d9m._core.uncompiled import uncompiled
from d9m._unseeded import blame, verdicts, watches

_STREAM = "PyTorch"
_LEAST_ENTROPY = 2**40  # PyTorch takes 64 bits, and 53 for CUDA.
_KEY = "BackendSelect"  # Every call passes it, on its way to any device.
_OPS = (
    *("_sample_dirichlet", "_standard_gamma", "bernoulli.out", "bernoulli_.Tensor", "bernoulli_.float", "binomial"),
    *("cauchy_", "exponential_", "geometric_", "log_normal_", "multinomial", "multinomial.out", "native_dropout"),
    *("normal_", "poisson", "random_", "random_.from", "random_.to", "randperm.generator_out", "uniform_"),
    *(f"normal.{kinds}{out}" for kinds in ("Tensor_Tensor", "Tensor_float", "float_Tensor") for out in ("", "_out")),
)

_retired: list[Any] = []  # Torch frees a kernel even if it is running, unless something else holds it.


class _Watch(watches.Watch):
    def __init__(self, torch: ModuleType) -> None:
        super().__init__(_STREAM)
        self._torch = torch
        self._seed = torch.initial_seed()
        self._below = torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, _KEY))
        self._library = torch.library.Library("aten", "IMPL")
        self._ops = []
        for name in _OPS:
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
            if op is not None and not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _KEY):
                self._library.impl(op, functools.partial(self._kernel, op), _KEY, with_keyset=True)
                self._ops.append(op)

    @uncompiled
    def _kernel(self, op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = op.redispatch(keys & self._below, *args, **kwargs)
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, self._torch.Generator)]
        device = (result[0] if isinstance(result, tuple) else result).device
        if self._torch.initial_seed() != self._seed:
            self.release()
        elif not self._is_unseeded(device, given):
            self.overlook()
        elif verdict := self.concern():
            self.release()
            verdicts.give(verdict)
        return result

    def _is_unseeded(self, device: Any, given: list[Any]) -> bool:
        cuda = self._torch.cuda
        if device.type == "cpu":
            return not given or given[0].initial_seed() == self._seed
        if device.type != "cuda" or given or not cuda.is_initialized() or cuda.is_current_stream_capturing():
            return False
        return bool(cuda.default_generators[device.index].initial_seed() >= _LEAST_ENTROPY)

    def _remove(self) -> None:
        _retired[:] = [self._torch.library.get_kernel(op, _KEY) for op in self._ops]
        self._library._destroy()


def install(torch: ModuleType, undo: ExitStack) -> None:
    for module in torch, torch.random:
        wrap(module, "seed", _around_seed, undo)
    if is_recent(torch) and torch.initial_seed() >= _LEAST_ENTROPY and not _may_have_been_seeded(torch):
        undo.callback(_Watch(torch).release)


def _may_have_been_seeded(torch: ModuleType) -> bool:
    """`torch.manual_seed` leaves a seed queued for each kind of device that has not started, in any build."""
    return all(
        backend.is_initialized() or backend._is_in_bad_fork() or backend._lazy_seed_tracker.manual_seed_all_cb
        for backend in (torch.cuda, torch.xpu)
        if hasattr(backend, "_lazy_seed_tracker")
    )


def _around_seed(original: Callable[[], int]) -> Callable[[], int]:
    def seed() -> int:
        _took_entropy()
        return original()

    return seed


@uncompiled
def _took_entropy() -> None:
    if cause := blame.cause():
        verdicts.give(verdicts.entropy_seed(_STREAM, cause))
