"""The two ways to replace one of TensorFlow's kernels: its forward pass, or only its gradient.

TensorFlow's public functions check and arrange their arguments in Python, then call a generated function that runs one
op. They look that function up in its module on each call, so that is where a replacement goes, and everything above it
(signature, errors, ragged and sparse dispatch) stays TensorFlow's own.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.framework import op_def_registry, ops
from tensorflow.python.util import tf_decorator

from d9m._core.patches import Around, lock, set_item, wrap
from d9m._core.patches import Function as Function


class _Thread(threading.local):
    kernels: tuple["Kernel", ...] = ()


_thread = _Thread()


class Kernel:
    """`forward(native, *args, **kwargs)` stands in for the generated function `name` in each module of `owners`."""

    def __init__(self, name: str, owners: Sequence[object], forward: Function) -> None:
        self._name = name
        self._owners = owners
        self._forward = forward
        self._users = 0
        self._everywhere = 0
        self._undo = ExitStack()

    def run(self, native: Function, *args: Any, **kwargs: Any) -> Any:
        if any(map(is_dispatched, (*args, *kwargs.values()))):
            return native(*args, **kwargs)
        return self._forward(native, *args, **kwargs)

    def substitute(self, undo: ExitStack) -> None:
        """Replace the op in every thread, until `undo` closes."""
        undo.enter_context(self._installed(everywhere=True))

    @contextmanager
    def replaced(self) -> Iterator[None]:
        """Replace the op in this thread."""
        outer = _thread.kernels
        _thread.kernels = (*outer, self)
        try:
            with self._installed(everywhere=False):
                yield
        finally:
            _thread.kernels = outer

    @contextmanager
    def _installed(self, everywhere: bool) -> Iterator[None]:
        with lock:
            if not self._users:
                for owner in self._owners:
                    wrap(owner, self._name, self._around, self._undo)
            self._users += 1
            self._everywhere += everywhere
        try:
            yield
        finally:
            with lock:
                self._users -= 1
                self._everywhere -= everywhere
                if not self._users:
                    self._undo.close()

    def _around(self, native: Function) -> Function:
        def generated(*args: Any, **kwargs: Any) -> Any:
            if self._everywhere or self in _thread.kernels:
                return self.run(native, *args, **kwargs)
            return native(*args, **kwargs)

        return generated


class Call(NamedTuple):
    """What a gradient may read of the forward pass. In eager mode, a tensor that TensorFlow's does not read is gone."""

    inputs: Sequence[Any]
    outputs: Sequence[Any]
    attribute: Callable[[str], Any]
    unwanted: Sequence[int] = ()  # The inputs that need no gradient.
    op: Any = None


Backward = Callable[[Call, Any], list[Any]]


class Gradient(Kernel):
    """An op whose forward kernel stays. `backward(call, gradient)` gives one gradient for each of its inputs."""

    def __init__(
        self,
        op: str,
        name: str,
        owners: Sequence[object],
        backward: Backward,
        when: Callable[[Call], bool] = lambda call: True,
    ) -> None:
        super().__init__(name, owners, self._with_custom_gradient)
        self._op = op
        self._backward = backward
        self._when = when

    def substitute(self, undo: ExitStack) -> None:
        replace_gradient(self._op, self._backward, self._when, undo)

    def _with_custom_gradient(self, native: Function, *args: Any, **kwargs: Any) -> Any:
        attributes = _arguments(native, args, kwargs)
        inputs = _take_inputs(self._op, attributes)
        attribute = reader(self._op, attributes.__getitem__)
        if not (inputs[0].dtype.is_floating or inputs[0].dtype.is_complex) or not self._when(
            Call(inputs, (), attribute)
        ):
            return native(*inputs, **attributes)
        results = []

        def forward(*tensors: Any) -> tuple[Any, Function]:
            results.append(result := native(*tensors, **attributes))
            outputs = result if isinstance(result, tuple) else (result,)
            call = Call(tensors, outputs, attribute)
            return outputs[0], lambda gradient: self._backward(call, tf.convert_to_tensor(gradient))

        first = tf.custom_gradient(forward)(*inputs)
        if isinstance(result := results[0], tuple):
            return type(result)(first, *map(tf.stop_gradient, result[1:]))
        return first


def replace_gradient(op_type: str, backward: Backward, when: Callable[[Call], bool], undo: ExitStack) -> None:
    """Go through the registry, which also serves ops that no Python function made, such as those of a loaded model."""
    entry = ops._gradient_registry._registry[op_type]
    native = entry["type"]

    def gradient(op: Any, first: Any, *others: Any) -> Any:
        unwanted = getattr(op, "skip_input_indices", None) or ()
        call = Call(op.inputs, op.outputs, reader(op_type, op.get_attr), unwanted, op)
        if first is None or not when(call):
            return native(op, first, *others)
        return backward(call, tf.convert_to_tensor(first))

    set_item(entry, "type", gradient, undo)


def equivalent(original: Function, *kernels: Kernel, generated: bool = False) -> Function:
    """`original` with `kernels` replaced while it runs. If it is `generated`, it is itself the first one's function."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as replacements:
            for kernel in kernels:
                replacements.enter_context(kernel.replaced())
            return kernels[0].run(original, *args, **kwargs) if generated else original(*args, **kwargs)

    # Keras 2 finds a signature only through TensorFlow's own kind of decorator.
    decorated: Function = tf_decorator.make_decorator(original, wrapper)
    vars(decorated)["autograph_info__"] = None  # AutoGraph leaves it as it is, as it does the original.
    return decorated


def is_dispatched(value: object) -> bool:
    """Whether a generated function hands this argument on to a function for its type."""
    return isinstance(value, tf.RaggedTensor) or type(value).__name__.endswith("KerasTensor")


def call_of(op: str, generated: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    attributes = _arguments(generated, args, kwargs)
    return Call(_take_inputs(op, attributes), (), reader(op, attributes.__getitem__))


def _arguments(generated: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = _signature(inspect.unwrap(generated)).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _take_inputs(op: str, arguments: dict[str, Any]) -> list[Any]:
    """Remove the op's inputs from `arguments`, and convert each as the generated function would."""
    declared = [(entry, arguments.pop(entry.name)) for entry in op_def_registry.get(op).input_arg]
    shared = {entry.type_attr: value.dtype for entry, value in reversed(declared) if tf.is_tensor(value)}
    inputs = []
    for entry, value in declared:
        dtype = entry.type or shared.get(entry.type_attr)
        inputs.append(tf.convert_to_tensor(value, dtype=None if tf.is_tensor(value) else dtype))
        shared.setdefault(entry.type_attr, inputs[-1].dtype)
    return inputs


def reader(op: str, given: Callable[[str], Any]) -> Callable[[str], Any]:
    """Read attributes as Python values. Eager mode hands on what the caller gave, which is `None` for a default."""

    def read(name: str) -> Any:
        if (value := given(name)) is None:
            default = next(entry.default_value for entry in op_def_registry.get(op).attr if entry.name == name)
            value = getattr(default, default.WhichOneof("value"))
        return value.decode() if isinstance(value, bytes) else value

    return read


_signature = functools.cache(inspect.signature)


def patch_exported(function: Function, around: Around, undo: ExitStack, *, innermost: bool = False) -> None:
    """Patch a function in each module that holds it, public or private."""
    for owner, name in _homes(function.__module__, function.__name__):
        wrap(owner, name, around, undo, innermost=innermost)


def patch_op(op: str, around: Around, undo: ExitStack, *, innermost: bool = False) -> None:
    """Patch the generated function that runs an op, and its copy in `tf.raw_ops`."""
    raw = getattr(tf.raw_ops, op)
    patch_exported(raw, around, undo, innermost=innermost)
    for owner, name in _public_homes((f"raw_ops.{op}",), (f"raw_ops.{op}",)):
        wrap(owner, name, around, undo, innermost=innermost)


@functools.cache
def _homes(module: str, name: str) -> list[tuple[object, str]]:
    """TensorFlow's modules of ops import each other with `*`."""
    function = inspect.unwrap(getattr(sys.modules[module], name))
    holders = {module, *(each for each in list(sys.modules) if each.startswith("tensorflow.python.ops."))}
    private = [
        sys.modules[each] for each in holders if inspect.unwrap(vars(sys.modules[each]).get(name, id)) is function
    ]
    exported = (tuple(getattr(function, each, ())) for each in ("_tf_api_names", "_tf_api_names_v1"))
    return [*((owner, name) for owner in private), *_public_homes(*exported)]


@functools.cache
def _public_homes(paths: tuple[str, ...], v1_paths: tuple[str, ...]) -> list[tuple[object, str]]:
    homes = {}
    for root, exported in (tf, paths), (tf.compat.v2, paths), (tf.compat.v1, v1_paths):
        for *modules, name in (path.split(".") for path in exported):
            owner: object = functools.reduce(getattr, modules, root)
            homes[id(owner), name] = owner, name
    return list(homes.values())
