"""Setting each source of chance before a call, and seeing which of them the call touched."""

import pkgutil
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tools.derive.subjects import Subject

ENTROPY = "entropy"


class _Stream(NamedTuple):
    seed: Callable[[int], object]
    draw: Callable[[], object]


class Streams:
    """Entropy is one of them: a generator that asks the system for a seed gets a number that we choose."""

    def __init__(self, subject: Subject) -> None:
        self._entropy = 0
        self._shared = pkgutil.resolve_name(subject.shared) if subject.shared else np.random.RandomState(0)
        self._all = {
            subject.python_stream: _Stream(_seed_python, random.random),
            "numpy": _Stream(np.random.seed, np.random.random),
            ENTROPY: _Stream(self._seed_entropy, lambda: (self._entropy, self._shared.random())),
        }
        if torch := sys.modules.get("torch"):
            self._all["torch"] = _Stream(torch.default_generator.manual_seed, lambda: torch.rand(()).item())
        if subject.module == "keras":
            context = sys.modules["tensorflow.python.eager.context"]
            self._all["tensorflow"] = _Stream(
                sys.modules["tensorflow"].random.set_seed, context.internal_operation_seed
            )
        if subject.module == "polars":
            polars = sys.modules["polars"]
            self._all["polars"] = _Stream(polars.set_random_seed, lambda: polars.Series(range(99)).shuffle().to_list())
        self._untouched: dict[tuple[str, int], object] = {}
        self._seeds: dict[str, int] = {}
        self._take_over_entropy()

    def seed(self, seeds: Mapping[str, int], otherwise: int) -> None:
        self._seeds = {name: seeds.get(name, otherwise) for name in self._all}
        for name, number in self._seeds.items():
            stream = self._all[name]
            if (name, number) not in self._untouched:
                stream.seed(number)
                self._untouched[name, number] = stream.draw()
            stream.seed(number)

    def touched(self) -> dict[str, object]:
        """The streams that are not as `seed` left them, each with its next number."""
        drawn = {name: stream.draw() for name, stream in self._all.items()}
        return {name: value for name, value in drawn.items() if value != self._untouched[name, self._seeds[name]]}

    def _seed_entropy(self, number: int) -> None:
        self._entropy = number * 1_000_003
        self._shared.seed(number)

    def _next_entropy(self, bits: int = 0) -> int:
        self._entropy += 1
        return self._entropy

    def _take_over_entropy(self) -> None:
        seed = random.Random.seed

        def seed_from_us(generator: random.Random, a: Any = None, version: int = 2) -> None:
            seed(generator, self._next_entropy() if a is None else a, version)

        random.Random.seed = seed_from_us  # type: ignore[assignment,method-assign]
        np.random.bit_generator.randbits = self._next_entropy


def _seed_python(number: int) -> None:
    random.seed(number)
    if state := sys.modules.get("keras.src.backend.common.global_state"):  # Keras seeds this once from `random`.
        state.set_global_attribute("global_seed_generator", None)
