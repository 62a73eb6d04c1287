"""Reinforcement-learning environments behind vectors and wrappers, and the way of a seed through them."""

import ast

from d9mlint.analysis.effects import DropsSeed
from d9mlint.analysis.interpreter import attributes, calls, sequences, usage
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.models.registry import Invocation, model
from d9mlint.analysis.names import SEED, dotted
from d9mlint.analysis.values import BASE, Arguments, Function, Instance, Thing, Value
from d9mlint.source.files import Site

_WRAPPERS = {f"gymnasium.{kind}Wrapper" for kind in ("", "Observation", "Action", "Reward")}
_TRANSFORMS = ("observation", "action", "reward")
_PASSIVE = ("__init__", "step", "render", "close", *_TRANSFORMS)


@model("vector-environment")
def _vector(call: Invocation) -> Value:
    """A seed for the vector reaches each of its environments, and its spaces are made from the first one's."""
    with call.vm.repeatedly():
        factory, _ = sequences.iterate(call.vm, call.get("env_fns"), call.site)
        return calls.call(call.vm, factory, Arguments(), call.site)


def wrapped(instance: Instance) -> Value | None:
    """The environment to which a wrapper passes on whatever it does not define."""
    if _WRAPPERS.isdisjoint(instance.cls.foreign):
        return None
    base = instance.slots.get(BASE)
    return instance.slots.get("env") or (base.arguments.get(0, "env") if type(base) is Thing else None)


def unwrapped(vm: Machine, instance: Instance, arguments: Arguments, site: Site) -> Value:
    """What a new object stands for: a wrapper that only transforms steps stands for its environment."""
    cls, inner = instance.cls, arguments.get(0, "env")
    is_wrapper = inner is not None and not _WRAPPERS.isdisjoint(cls.foreign)
    if inner and is_wrapper:
        instance.slots.setdefault("env", wrapped(instance) or inner)
        methods = [method for known in cls.lineage for method in known.slots.values() if type(method) is Function]
        if all(m.name in _PASSIVE and not SEED.search(Site(m.scope.file, m.node).text) for m in methods):
            usage.hand_over(vm, Arguments([instance]), site, objects=True)
            return inner
        hooks = (attributes.get(vm, instance, name, site) for name in _TRANSFORMS if cls.find(name))
        usage.hand_over(vm, Arguments(list(hooks)), site)
    if is_wrapper or "gymnasium.Env" in cls.foreign:
        reset, generator = cls.find("reset"), attributes.get(vm, instance, "np_random", site)
        if type(reset) is Function and type(generator) is Thing and generator.stream and not cls.find("seed"):
            if not any(map(_hands_seed_on, ast.walk(reset.node))):
                vm.emit(DropsSeed(Site(reset.scope.file, reset.node), generator.stream, is_wrapper))
    return instance


def _hands_seed_on(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and dotted(node.func).endswith(("reset", "self.seed", "env.seed")):
        return bool(node.args) or any(keyword.arg in ("seed", None) for keyword in node.keywords)
    return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr.endswith("np_random")
