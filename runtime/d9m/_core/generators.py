"""Tell generators by their kind, and find those that an object holds: a dataset, its transforms, what it wraps."""

import functools
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from d9m._core.frames import users_modules
from d9m._core.streams import STREAMS, Kind

_DEEPEST = 32
_MOST_BARREN = 256  # Items in a row with no generator. Reading millions of samples would copy them into each fork.
_MOST_OBJECTS = 200  # To look at in one variable, which may hold a dataset.
_OPAQUE = (str, bytes, int, float, type(None), type, ModuleType)
_NOT_DATA = frozenset({"d9m", "logging", "multiprocessing", "threading"})  # These lead to the rest of the process.

KINDS: dict[tuple[str, str], Kind] = {}  # By package and class, so that no library has to be imported to rule it out.


class Held(NamedTuple):
    path: str
    generator: Any
    kind: Kind


def kind_of(value: object) -> Kind | None:
    if issubclass(type(value), random.SystemRandom):
        return None
    names = ((str(base.__module__).partition(".")[0], base.__name__) for base in type(value).__mro__)
    return next((KINDS[name] for name in names if name in KINDS), None)


def global_generators() -> dict[str, Any]:
    """The objects behind the global streams, by title."""
    found = {each.title: each.generator(sys.modules[name]) for name, each in STREAMS.items() if sys.modules.get(name)}
    return {title: generator for title, generator in found.items() if generator is not None}


def occurs(needle: bytes, outputs: Callable[[int], bytes], reach: int) -> bool:
    """Whether `needle` is among about the first `reach` outputs of a generator."""
    seen, count = b"", 2048
    while reach > 0:
        if needle in (seen := seen[-len(needle) :] + outputs(count)):
            return True
        reach, count = reach - count, min(2 * count, 2**16)
    return False


def generators_in(holder: object, most_objects: int = sys.maxsize) -> list[Held]:
    """Each generator once, named by the way to it, so that adding one does not change the others' streams."""
    found: list[Held] = []
    # A global stream is no object's own, though `self.pick = random.choice` leads to one.
    seen = {id(each): each for each in global_generators().values()}

    def visit(value: Any, path: str, depth: int) -> None:
        cls = type(value)
        if issubclass(cls, _OPAQUE) or id(value) in seen or depth > _DEEPEST or len(seen) > most_objects:
            return
        seen[id(value)] = value
        if kind := kind_of(value):
            found.append(Held(path, value, kind))
        elif str(cls.__module__).partition(".")[0] not in _NOT_DATA:
            for name, attribute in _attributes(value):
                visit(attribute, f"{path}.{name}", depth + 1)
            barren = 0
            for label, item in _items(value):
                before = len(found)
                visit(item, f"{path}[{label!r}]", depth + 1)
                barren = barren + 1 if len(found) == before else 0
                if barren == _MOST_BARREN:
                    break

    visit(holder, "", 0)
    seen.clear()  # `visit` is in a cycle with itself, and would keep a loader, and so its workers, alive.
    return found


def within_reach(function: object, given: Iterable[tuple[str, object]] = ()) -> Iterator[Held]:
    """Those on the CPU that the `given` objects hold, or the variables of the function's module or of the user's."""
    for name, value in *given, *_variables(function):
        with suppress(Exception):  # Another thread may change a container.
            for path, generator, kind in generators_in(value, _MOST_OBJECTS):
                if is_on_cpu(generator):
                    yield Held(f"`{name}{path}`", generator, kind)


def is_on_cpu(generator: object) -> bool:
    return str(getattr(generator, "device", "cpu")) == "cpu"


def _variables(function: object) -> Iterator[tuple[str, object]]:
    """With those of the modules' classes and functions."""
    for variables in *users_modules().values(), getattr(function, "__globals__", {}):
        module = variables.get("__name__")
        prefix = "" if module in ("__main__", "__mp_main__") else f"{module}."
        for name, value in list(variables.items()):
            if type(value) not in (type, FunctionType):
                yield from [] if name.startswith("__") else [(prefix + name, value)]
            elif value.__module__ == module:
                members = [pair for pair in list(vars(value).items()) if not callable(pair[1])]
                yield from ((f"{prefix}{name}.{member}", each) for member, each in members if member[:2] != "__")


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """Stored attributes only: a property or `__getattr__` may do anything."""
    cls = type(value)
    if cls is MethodType or cls is BuiltinMethodType:
        return [("__self__", value.__self__)]
    if cls is FunctionType:
        return list(_closure(value))
    if cls is functools.partial:
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    try:
        stored = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        stored = {}
    for base in cls.__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if type(member) is MemberDescriptorType:
                stored[name] = getattr(value, name, None)
    if "_get_iterator" in dir(cls):
        stored.pop("_iterator", None)  # A DataLoader's running workers, which it has only after the first epoch.
    return sorted(stored.items(), key=lambda pair: str(pair[0]))


def _closure(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not assigned yet.
            yield name, cell.cell_contents


def _items(value: Any) -> Iterable[tuple[int | str, Any]]:
    """The built-in's own iterator, since a dataset may be a list whose `__iter__` loads or draws."""
    if issubclass(type(value), dict):
        pairs = enumerate(dict.items(value))
        return ((name if type(name) is str else place, item) for place, (name, item) in pairs)
    if issubclass(type(value), list):
        return enumerate(list.__iter__(value))
    return enumerate(tuple.__iter__(value)) if issubclass(type(value), tuple) else ()
