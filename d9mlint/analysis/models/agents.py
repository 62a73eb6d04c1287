"""A reinforcement-learning library's agents, which seed and step the environments that they are given."""

from d9mlint.analysis.effects import Seed
from d9mlint.analysis.interpreter import attributes, calls, usage
from d9mlint.analysis.models.registry import ON_USE, Invocation, model
from d9mlint.analysis.values import UNKNOWN, Arguments, Instance, Thing, Value, is_none, spread


@model("agent")
def _agent(call: Invocation) -> Value:
    """Its seed also goes to its environment, and to the space of actions."""
    assert call.bound is not None
    agent = Thing(call.name, call.site, call.arguments)
    agent.name, agent.rows = call.name, call.vm.tables.rows(call.name)
    seed = call.get("seed")
    parts = (attributes.get(call.vm, call.get("env"), name, call.site) for name in ("np_random", "action_space"))
    streams = tuple(o.stream for part in parts for o in spread(part) if type(o) is Thing and o.stream)
    if streams and not is_none(seed):
        call.vm.emit(Seed(usage.keyword_site(agent, "seed"), call.name, call.bound.row, False, streams, seed))
    return agent


@model("run-episodes")
def _run_episodes(call: Invocation) -> Value:
    _step(call, call.get("env"))
    return call.receiver or UNKNOWN


@model("run-episodes-on-use", into=ON_USE)
def _evaluate(call: Invocation) -> Value:
    _step(call, call.get("eval_env"))
    return UNKNOWN


@model("explore")
def _explore(call: Invocation) -> Value:
    space = attributes.get(call.vm, call.get("env"), "action_space", call.site)
    if type(space) is Thing:
        calls.call_method(call.vm, space, "sample", Arguments(), call.site)
    return _run_episodes(call)


def _step(call: Invocation, environment: Value) -> None:
    with call.vm.repeatedly():
        for option in spread(environment):
            for method in ("reset", "step") if isinstance(option, Thing | Instance) else ():
                calls.call_method(call.vm, option, method, Arguments([UNKNOWN] * (method == "step")), call.site)
        if callback := call.arguments.keywords.get("callback"):
            usage.use(call.vm, callback, call.site)
