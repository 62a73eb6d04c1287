"""Make a public function that stands in for one of torch's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from d9m._ops.torch import routes
from d9m._ops.torch.torchscript import script_as

Op = Callable[..., Any]

TYPED_BY_OUT = ("cumsum", "cumprod")  # Given `out` and no `dtype`, these compute in the type of `out`.

PLAIN = (Tensor, torch.nn.Parameter)
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def equivalent(original: Op, module: str = "d9m.torch.nn.functional", *, cpu_too: bool = False) -> Callable[[Op], Op]:
    """Decorate our version of `original`, which `module` exports.

    Our version runs for plain tensors on a device that needs it. It returns `NotImplemented` to leave a call to the
    original: one that is already deterministic, or one whose arguments the original will reject.
    """
    native = not hasattr(original, "__code__")  # Functions written in C take `out=` and NumPy's argument names.
    name, method = original.__name__.removeprefix("_sparse_"), module == "d9m.torch.Tensor"

    def decorate(ours: Op) -> Op:
        def function(*args: Any, **kwargs: Any) -> Any:
            result = NotImplemented
            if _is_ours([*args, *kwargs.values()], cpu_too) and (not method or isinstance(args[0], Tensor)):
                result = _call_like_native(name, ours, args, kwargs) if native else ours(*args, **kwargs)
            if result is not NotImplemented:
                return result
            # A subclass may override a method, and the value need not be a tensor at all.
            return getattr(args[0], name)(*args[1:], **kwargs) if method and args else original(*args, **kwargs)

        # The compiler keeps a limited number of variants for each code object, so each op has its own.
        function.__code__ = function.__code__.replace(co_name=name)
        functools.update_wrapper(function, original if _has_signature(original) else ours)
        function.__module__ = module
        function.__name__ = function.__qualname__ = name
        function.__doc__ = f"Like `{module.removeprefix('d9m.')}.{name}`, and the same on every run."
        script_as(function, original)
        return function

    return decorate


def function_and_method(name: str, ours: Op, *, cpu_too: bool = False) -> tuple[Op, Op]:
    """The equivalents of `torch.name` and `torch.Tensor.name`."""
    function = equivalent(getattr(torch, name), "d9m.torch", cpu_too=cpu_too)(ours)
    return function, equivalent(getattr(Tensor, name), "d9m.torch.Tensor", cpu_too=cpu_too)(ours)


def in_place(name: str, ours: Op) -> Op:
    """The equivalent of an in-place method, given our version of the one that returns a new tensor."""

    def method(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        # The backward pass may need the old values.
        result = ours(input.clone() if torch.is_grad_enabled() else input, *args, **kwargs)
        return result if result is NotImplemented else input.copy_(result)

    return equivalent(getattr(Tensor, name), "d9m.torch.Tensor")(method)


def _has_signature(function: Op) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and code.co_argcount > 0


def _is_ours(arguments: list[Any], cpu_too: bool) -> bool:
    served = False
    for argument in arguments:
        if isinstance(argument, Tensor):
            if type(argument) not in PLAIN or argument.is_nested:
                return False
            served = served or argument.device.type in routes.DEVICES or (cpu_too and argument.is_cpu)
    return served and not is_transformed()


def is_transformed() -> bool:
    """An exported program must hold torch's own ops, and we have no rules for `vmap` or forward-mode derivatives."""
    return bool(
        torch.jit.is_tracing()
        or torch.compiler.is_exporting()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def _call_like_native(op: str, ours: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    named = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
    out = named.pop("out", None)
    if out is None:
        return ours(*args, **named)
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in [*args, *kwargs.values()]):
        return NotImplemented
    if op in TYPED_BY_OUT and named.get("dtype") is None:
        named["dtype"] = out.dtype
    result = ours(*args, **named)
    if result is NotImplemented:
        return result
    if isinstance(result, Tensor):
        return write(out, result)
    return type(result)([write(target, each) for target, each in zip(out, result, strict=True)])


def write(out: Tensor, result: Tensor) -> Tensor:
    """Store `result` in an `out=` argument."""
    if not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {out.dtype}")
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def per_axis(value: Any, axes: int) -> list[Any]:
    """Expand an argument that may be given once for all axes."""
    if not isinstance(value, int | float | list | tuple) and hasattr(value, "tolist"):
        value = value.tolist()
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * axes if len(values) == 1 else values


def autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor
