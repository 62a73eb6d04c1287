"""Reinforcement-learning environments behind vectors and wrappers, each of which is taken as what it holds."""

from d9mlint.analysis.interpreter import calls, sequences, usage
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.models.registry import Invocation, model
from d9mlint.analysis.names import SEED
from d9mlint.analysis.values import Arguments, Function, Instance, Value
from d9mlint.source.files import Site

_WRAPPERS = {f"gymnasium.{kind}Wrapper" for kind in ("", "Observation", "Action", "Reward")}


@model("vector-environment")
def _vector(call: Invocation) -> Value:
    """A seed for the vector reaches each of its environments, and its spaces are made from the first one's."""
    with call.vm.repeatedly():
        factory, _ = sequences.iterate(call.vm, call.get("env_fns"), call.site)
        return calls.call(call.vm, factory, Arguments(), call.site)


def unwrapped(vm: Machine, instance: Instance, arguments: Arguments, site: Site) -> Value:
    """What a new object stands for: a wrapper that leaves seeding alone stands for its environment."""
    cls = instance.cls
    if _WRAPPERS.isdisjoint(cls.foreign) or not arguments.positional:
        return instance
    methods = (method for known in cls.lineage for method in known.slots.values() if type(method) is Function)
    if any(SEED.search(Site(method.scope.file, method.node).text) for method in methods):
        return instance
    usage.hand_over(vm, Arguments([instance]), site, objects=True)
    return arguments.first
