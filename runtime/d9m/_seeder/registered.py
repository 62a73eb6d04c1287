"""What the program has asked a Seeder to seed, besides the global streams."""

import functools
import inspect
import sys
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from d9m._adapters.torch.streams import TORCH
from d9m._core.generators import Held, generators_in, kind_of
from d9m._core.keys import Key, number


class Registered(NamedTuple):
    """A generator, an object that holds some, or a function that takes a seed. Pickled Seeders name this class."""

    target: Any
    shared: bool
    found: list[tuple[str, Any]] | None = None  # In a pickled copy, the generators by path stand in for their holder.

    @property
    def is_function(self) -> bool:
        return inspect.isroutine(self.target) or isinstance(self.target, functools.partial)

    def portable(self) -> "Registered":
        """What to pickle. A holder may be a whole dataset, or a loader with running workers.

        A generator that is in the same pickle by another way, as on a worker's dataset, stays one object with ours.
        """
        if self.is_function:
            # Pickle refuses a lambda or a nested function.
            is_local = inspect.isfunction(self.target) and "<" in self.target.__qualname__
            return Registered(None, self.shared) if is_local else self
        # A `torch.Generator` fails to load in a process that is being spawned, so nothing there can be using one.
        context = sys.modules.get("multiprocessing.context")
        is_spawning = context is not None and context.get_spawning_popen() is not None
        kept = [held[:2] for held in self.generators() if not (is_spawning and held.kind is TORCH)]
        return Registered(None, self.shared, kept)

    def generators(self) -> list[Held]:
        if self.found is not None:
            return [Held(path, generator, kind) for path, generator in self.found if (kind := kind_of(generator))]
        return [] if self.is_function else generators_in(self.target)

    def seed(self, key: Key, spared: Collection[int] = ()) -> None:
        """`spared` has the ids of generators to leave alone."""
        if self.is_function:
            self.target(number(key, 32))
        for path, generator, kind in self.generators():
            if id(generator) not in spared:
                kind.seed(generator, (key, path))

    def read(self) -> dict[str, Any]:
        return {path: kind.read(generator) for path, generator, kind in self.generators()}

    def write(self, states: Mapping[str, Any]) -> None:
        for path, generator, kind in self.generators():
            if path in states:
                kind.write(generator, states[path])
