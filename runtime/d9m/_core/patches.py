"""Change a library, put it back, and fail safe where its release is not as we knew it."""

import functools
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any, NamedTuple

from d9m._core import imports, report
from d9m._core.errors import NondeterminismError, NondeterminismWarning
from d9m._core.scopes import ForkSafeLock, Policy
from d9m._core.uncompiled import transparent

Function = Callable[..., Any]
Around = Callable[[Function], Function]
Install = Callable[[ModuleType, ExitStack], None]

_BUGS = (AttributeError, ImportError, LookupError, NameError, TypeError)  # What a library's change makes us raise.

# For patches, seeds and guards alike: changing one may import a module, and so change the others.
lock = ForkSafeLock()


class Patch(NamedTuple):
    """A change to a module, made once the program has imported it."""

    module: str
    install: Install | None  # It records how to undo the change. With none, the record only declares its needs.
    covers: str  # What goes unchecked without it.
    needs: str = ""  # The private names that it uses, parted by spaces. One that starts with a dot is in `module`.
    wanted: Callable[[Policy], bool] = lambda policy: True
    tried: str = ""  # The releases that it was tried on.
    optional: bool = False  # Some releases of the package have no such module.
    essential: bool = False  # What `install` raises reaches the program.


class _Undo(ExitStack):
    """How to undo one patch, and what to say if it fails."""

    def __init__(self, patch: Patch, tell: Callable[[str, str], None]) -> None:
        super().__init__()
        self._patch, self._tell = patch, tell

    def fail(self, problem: str) -> None:
        with lock, suppress(Exception):
            self.close()
        tried = f". It was tried on {self._patch.tried}" if self._patch.tried else ""
        self._tell(self._patch.covers, f"this release of `{self._patch.module.partition('.')[0]}` {problem}{tried}")


class Patcher:
    """Keeps patches in place from `start` to `stop`. `wanted` gives those to have now, and `tell` hears of a loss."""

    def __init__(
        self,
        patches: Iterable[Patch],
        wanted: Callable[[Callable[[Patch], bool]], Iterable[Patch]] | None = None,
        tell: Callable[[str, str], None] = report.unchecked,
    ) -> None:
        self.patches: list[Patch] = []
        self._wanted = wanted or (lambda is_due: filter(is_due, self.patches))
        self._tell = tell
        self._modules: dict[str, ModuleType] = {}
        self._installed: dict[Patch, _Undo] = {}
        self._watcher = imports.ImportWatcher((), self._on_import)
        self.start, self.stop = self._watcher.start, self._watcher.stop
        self.add(patches)

    def add(self, patches: Iterable[Patch]) -> None:
        for patch in patches:
            self.patches.append(patch)
            self._watcher.names = self._watcher.names | dict.fromkeys([patch.module.partition(".")[0], patch.module])

    def settle(self) -> None:
        with lock:
            wanted = dict.fromkeys(self._wanted(self._is_due))
            with ExitStack() as steps:
                for patch in [each for each in self._installed if each not in wanted]:
                    steps.push(self._installed.pop(patch))
            for patch in wanted:
                if patch not in self._installed:  # Installing one may import a module, and so install the others.
                    self._install(patch)

    def _on_import(self, name: str, module: ModuleType) -> None:
        if self._modules.get(name) is not module:
            self._modules[name] = module
            self.settle()

    def _is_due(self, patch: Patch) -> bool:
        """Its module is imported, or has moved."""
        if patch.module in self._modules:
            return True
        return (
            not patch.optional and patch.module.partition(".")[0] in self._modules and not imports.exists(patch.module)
        )

    def _install(self, patch: Patch) -> None:
        undo = self._installed[patch] = _Undo(patch, self._tell)
        if patch.module not in self._modules:
            undo.fail(f"has no module `{patch.module}`")
        elif name := lacking(patch.module, patch.needs):
            undo.fail(f"lacks `{name}`")
        elif patch.install is not None:
            with fail_safe(None if patch.essential else undo):
                patch.install(self._modules[patch.module], undo)


def lacking(module: str, needs: str) -> str | None:
    """The first of these names that does not resolve. A part that ends in `()` is called."""
    for name in needs.split():
        name = module + name if name.startswith(".") else name
        path, *parts = name.split(".")
        try:
            found: Any = sys.modules[path]
            for part in parts:
                path = f"{path}.{part}"
                is_package = isinstance(found, ModuleType) and "__path__" in vars(found)
                if path in sys.modules or (is_package and not hasattr(found, part.removesuffix("()"))):
                    found = sys.modules.get(path) or importlib.import_module(path)
                else:
                    found = getattr(found, part[:-2])() if part.endswith("()") else getattr(found, part)
        except Exception:  # A library's `__getattr__` may raise anything.
            return name
    return None


@contextmanager
def fail_safe(undo: ExitStack | None) -> Iterator[None]:
    """If the block raises, take out the patch that `undo` belongs to, and go on."""
    try:
        yield
    except Exception as error:
        if not isinstance(undo, _Undo) or isinstance(error, NondeterminismError | NondeterminismWarning):
            raise
        undo.fail(f"made a patch fail with {error!r}")


def set_attribute(owner: object, name: str, value: object, undo: ExitStack) -> None:
    previous = getattr(owner, name)
    setattr(owner, name, value)
    undo.callback(setattr, owner, name, previous)


def set_item(mapping: MutableMapping[Any, Any], key: object, value: object, undo: ExitStack) -> None:
    if key in mapping:
        undo.callback(mapping.__setitem__, key, mapping[key])
    else:
        undo.callback(mapping.pop, key, None)
    mapping[key] = value


def set_variable(name: str, value: str, undo: ExitStack) -> None:
    set_item(os.environ, name, value, undo)


def wrap(owner: object, name: str, around: Around, undo: ExitStack, *, innermost: bool = False) -> None:
    """Replace a function with `around(function)`. An `innermost` layer sees only the calls that reach the original.

    Layers may come off in any order. If one fails where the function does not, its patch is taken out and the call is
    made again. So work that follows a call with side effects belongs inside `fail_safe`.
    """
    name = sys.intern(name)  # The modules under `tf.compat.v1` cache an attribute by the address of its name.
    layer = around, undo
    with lock:
        found = getattr(owner, name)
        slot = _slots.get((id(owner), name))
        if slot is None or found not in (slot.original, slot.stand_in):
            slot = _slots[id(owner), name] = _Slot(found)
        slot.link([layer, *slot.layers] if innermost else [*slot.layers, layer])
        setattr(owner, name, slot.stand_in)

    @undo.callback
    def unwrap() -> None:
        with lock:
            slot.link([each for each in slot.layers if each is not layer])
            if not slot.layers and getattr(owner, name) is slot.stand_in:  # The program may have put its own there.
                setattr(owner, name, slot.original)


def intercept(owner: object, name: str, call: Function, undo: ExitStack) -> None:
    """Send calls to `call(original, *args, **kwargs)`."""
    wrap(owner, name, lambda original: functools.partial(call, original), undo)


def intercepting(calls: Mapping[str, Function]) -> Install:
    """What installs `intercept` on each of a module's functions that is named here, as `function` or `Class.method`."""

    def install(module: ModuleType, undo: ExitStack) -> None:
        for path, call in calls.items():
            *owners, name = path.split(".")
            intercept(functools.reduce(getattr, owners, module), name, call, undo)

    return install


class _Slot:
    """A function's place in its module or class. A reference to the stand-in follows the layers as they come and go."""

    def __init__(self, original: Function) -> None:
        self.original = self.chain = original
        self.layers: list[tuple[Around, ExitStack]] = []  # The innermost first.

        @functools.wraps(original)
        @transparent
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return self.chain(*args, **kwargs)

        vars(stand_in)["autograph_info__"] = None  # AutoGraph must not convert it, or what it calls.
        with suppress(TypeError, ValueError):  # Keras 2 does not follow `__wrapped__`.
            vars(stand_in)["__signature__"] = inspect.signature(original)
        self.stand_in = stand_in

    def link(self, layers: list[tuple[Around, ExitStack]]) -> None:
        chain = self.original
        for around, undo in layers:
            chain = self._protected(around(chain), chain, undo) if isinstance(undo, _Undo) else around(chain)
            vars(chain)["__wrapped__"] = self.original
        self.chain, self.layers = chain, layers

    def _protected(self, wrapper: Function, below: Function, undo: _Undo) -> Function:
        @transparent
        def protected(*args: Any, **kwargs: Any) -> Any:
            try:
                return wrapper(*args, **kwargs)
            except _BUGS as error:
                code = getattr(self.original, "__code__", None)
                if any(frame.f_code is code for frame, _ in traceback.walk_tb(error.__traceback__)):
                    raise
                problem = f"made a patch fail with {error!r}"
            result = below(*args, **kwargs)  # If the arguments were at fault, this raises the library's own error.
            undo.fail(problem)
            return result

        return protected


_slots: dict[tuple[int, str], _Slot] = {}
