"""Numba, whose compiled functions draw from generators of their own when they call `random` or `numpy.random`."""

from dataclasses import replace

from d9mlint.analysis.effects import Arm, Block, Branch, Draw, Effect, Effects, Loop, Seed, Spawn
from d9mlint.analysis.interpreter import calls
from d9mlint.analysis.models.registry import Invocation, model
from d9mlint.analysis.values import Arguments, Const, Function, Partial, Value
from d9mlint.source.files import Site
from d9mlint.tables.schema import Stream

_OWN_STREAMS = {"numpy": "numba", "random": "numba.random"}


@model("numba-jit")
def _jit(call: Invocation) -> Value:
    """`@njit`, with or without options."""
    function, options = call.arguments.get(0), call.arguments.keywords
    if type(function) is not Function:
        return Partial(call.vm.ref(call.name), Arguments([], options))
    if getattr(options.get("forceobj"), "value", False):
        return function
    is_parallel = getattr(options.get("parallel"), "value", False)
    has_threads = bool(is_parallel) and "prange(" in Site(function.scope.file, function.node).text
    return Partial(call.vm.ref("<compiled>"), Arguments([function, Const(has_threads)]))


@model("<compiled>")
def _compiled(call: Invocation) -> Value:
    vm, given = call.vm, call.arguments
    function, has_threads, *positional = given.positional
    start = len(vm.out)
    result = calls.call(vm, function, Arguments(positional, given.keywords, given.open), call.site)
    streams = {vm.tables.streams[name]: vm.tables.streams[own] for name, own in _OWN_STREAMS.items()}
    threads = call.site if getattr(has_threads, "value", False) else None
    vm.out[start:] = _moved(vm.out[start:], streams, threads)
    return result


def _moved(effects: Effects, streams: dict[Stream, Stream], threads: Site | None) -> Effects:
    """The same effects on other streams. With `threads`, the outermost loops are shared out among threads."""

    def move(effect: Effect) -> Effect:
        if type(effect) is Draw:
            return replace(effect, stream=streams.get(effect.stream, effect.stream))
        if type(effect) is Seed:
            return replace(effect, streams=tuple(streams.get(stream, stream) for stream in effect.streams))
        if type(effect) is Loop and threads:
            return Spawn([Loop(_moved(effect.body, streams, None))], threads, "prange", many=True, inline=True)
        if isinstance(effect, Block):
            return replace(effect, body=_moved(effect.body, streams, threads))
        if type(effect) is Branch:
            arms = [Arm(_moved(arm.body, streams, threads), arm.condition, arm.ends) for arm in effect.arms]
            return replace(effect, arms=arms)
        return effect

    return list(map(move, effects))
