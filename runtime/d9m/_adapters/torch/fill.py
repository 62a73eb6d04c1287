"""Fill `torch.empty` with NaN only while a model is being built, and name a parameter that keeps it.

The fill is part of PyTorch's deterministic mode. In a training step it doubles the writes of most kernels.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from d9m._core.errors import NondeterminismError
from d9m._core.patches import wrap

_watches: list["_Watch"] = []


class _Watch:
    """The fill is on from the guard's start, or the making of a program's own module, until the next backward pass."""

    def __init__(self, torch: ModuleType) -> None:
        self._torch = torch
        self._filling = True
        self._new: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def fill(self, on: bool) -> None:
        self._filling = self._torch.utils.deterministic.fill_uninitialized_memory = on

    def built(self, module: Any) -> None:
        self._new[id(module)] = module
        # Torch's own layers set their parameters, and a forward pass often makes one: a loss, or a slice of a list.
        if not type(module).__module__.startswith("torch.") or type(module) is self._torch.nn.Module:
            self.fill(True)

    def backward_begins(self, outputs: Any) -> None:
        if not self._filling:
            return
        losses = [output for output in outputs if self._is_readable(output)]
        if not losses or (losses[0].is_cuda and self._torch.cuda.is_current_stream_capturing()):
            return
        self.fill(False)
        parameters = [
            (f"{type(module).__name__}.{name}", parameter)
            for module in list(self._new.values())
            for name, parameter in vars(module).get("_parameters", {}).items()
            if self._is_readable(parameter)
        ]
        self._new.clear()
        # A parameter that nothing reads may stay as it is.
        if parameters and any(loss.isnan().any() for loss in losses):
            names = dict.fromkeys(f"`{name}`" for name, parameter in parameters if parameter.isnan().any())
            if names:
                raise NondeterminismError(_message(list(names)))

    def _is_readable(self, tensor: Any) -> bool:
        torch = self._torch
        return (
            type(tensor) in (torch.Tensor, torch.nn.Parameter)
            and tensor.layout == torch.strided
            and tensor.is_floating_point()
            and not (tensor.is_meta or tensor.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(tensor))
        )


def _message(names: list[str]) -> str:
    return (
        f"the first loss is NaN, and {', '.join(names)} may never have been initialised\n\n"
        "  why:  `torch.empty` and `torch.Tensor(size)` return whatever the memory held. The guard puts NaN\n"
        "        there, and some is left.\n"
        "  help: Give the parameter its values with `torch.nn.init`, or make it with `torch.zeros`."
    )


def limit_to_building(torch: ModuleType, undo: ExitStack) -> None:
    if not torch.utils.deterministic.fill_uninitialized_memory:
        return
    watch = _Watch(torch)
    undo.callback(watch.fill, True)
    _watches.append(watch)
    undo.callback(_watches.remove, watch)

    def around(initialise: Callable[..., None]) -> Callable[..., None]:
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            initialise(self, *args, **kwargs)
            if not torch.compiler.is_dynamo_compiling():
                for each in _watches:
                    each.built(self)

        return __init__

    wrap(torch.nn.Module, "__init__", around, undo)


def announcing(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the function under `backward` and `grad`."""

    def wrapper(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        for watch in _watches:
            watch.backward_begins(outputs)
        return run_backward(outputs, *args, **kwargs)

    return wrapper
