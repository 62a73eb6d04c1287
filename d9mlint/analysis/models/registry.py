"""Where models register."""

from collections.abc import Callable
from typing import NamedTuple

from d9mlint.analysis.conditions import Bound
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.values import NONE, Arguments, Value
from d9mlint.source.files import Site


class Invocation(NamedTuple):
    vm: Machine
    name: str
    arguments: Arguments
    site: Site
    receiver: Value | None
    bound: Bound | None

    def get(self, parameter: str) -> Value:
        """An argument by the name that the row gives it."""
        return self.bound.get(parameter) if self.bound else self.arguments.keywords.get(parameter, NONE)


Model = Callable[[Invocation], Value]

MODELS: dict[str, Model] = {}
ON_USE: dict[str, Model] = {}  # These run when the object that the call made is used.


def model(*names: str, into: dict[str, Model] = MODELS) -> Callable[[Model], Model]:
    def register(function: Model) -> Model:
        into.update(dict.fromkeys(names, function))
        return function

    return register
