"""Put layers around one of TensorFlow's functions, and take them off again in any order."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from d9m._core.locks import ForkSafeLock

Function = Callable[..., Any]
Around = Callable[[Function], Function]

_lock = ForkSafeLock()


class _Slot:
    """A function's place in its module or class. A reference to the stand-in follows the layers as they come and go."""

    def __init__(self, original: Function) -> None:
        self.original = self.chain = original
        self.layers: list[Around] = []  # The innermost first.

        @functools.wraps(self.original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return self.chain(*args, **kwargs)

        vars(stand_in)["autograph_info__"] = None  # AutoGraph must not convert it, or what it calls.
        with suppress(ValueError):  # Keras 2 does not follow `__wrapped__`. A built-in function has no signature.
            vars(stand_in)["__signature__"] = inspect.signature(original)
        self.stand_in = stand_in

    def rebuild(self) -> None:
        chain = self.original
        for around in self.layers:
            chain = around(chain)
            vars(chain)["__wrapped__"] = self.original
        self.chain = chain


_slots: dict[tuple[int, str], _Slot] = {}


def patch(owner: object, name: str, around: Around, undo: ExitStack, *, innermost: bool = False) -> None:
    """Replace a function with `around(function)`. An `innermost` layer sees only the calls that reach the original."""
    name = sys.intern(name)  # The modules under `compat.v1` cache an attribute by the address of its name.
    with _lock:
        slot = _slots.get((id(owner), name))
        if slot is None or not slot.layers:
            found = getattr(owner, name)
            if slot is None or found not in (slot.original, slot.stand_in):
                slot = _slots[id(owner), name] = _Slot(found)
            setattr(owner, name, slot.stand_in)
        slot.layers.insert(0 if innermost else len(slot.layers), around)
        slot.rebuild()

    @undo.callback
    def remove() -> None:
        with _lock:
            slot.layers.remove(around)
            slot.rebuild()
            if not slot.layers and getattr(owner, name) is slot.stand_in:  # The program may have put its own there.
                setattr(owner, name, slot.original)


def patch_exported(function: Function, around: Around, undo: ExitStack, *, innermost: bool = False) -> None:
    """Patch a function in each module that holds it, public or private."""
    for owner, name in _homes(function.__module__, function.__name__):
        patch(owner, name, around, undo, innermost=innermost)


def patch_op(op: str, around: Around, undo: ExitStack, *, innermost: bool = False) -> None:
    """Patch the generated function that runs an op, and its copy in `tf.raw_ops`."""
    raw = getattr(sys.modules["tensorflow"].raw_ops, op)
    patch_exported(raw, around, undo, innermost=innermost)
    for owner, name in _public_homes((f"raw_ops.{op}",), (f"raw_ops.{op}",)):
        patch(owner, name, around, undo, innermost=innermost)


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
    tf = sys.modules["tensorflow"]
    homes = {}
    for root, exported in (tf, paths), (tf.compat.v2, paths), (tf.compat.v1, v1_paths):
        for *modules, name in (path.split(".") for path in exported):
            owner: object = functools.reduce(getattr, modules, root)
            homes[id(owner), name] = owner, name
    return list(homes.values())
