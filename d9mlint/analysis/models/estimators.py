"""TensorFlow's Estimator, which builds a new graph for each call and seeds it from its `RunConfig` alone."""

from d9mlint.analysis.effects import Doubt, Draw, Scoped, Seed, flatten
from d9mlint.analysis.interpreter import library, usage
from d9mlint.analysis.models.registry import Invocation, model
from d9mlint.analysis.values import UNKNOWN, Thing, Value, is_none, spread


@model("estimator-training")
def _train(call: Invocation) -> Value:
    vm, stream = call.vm, call.vm.tables.streams["tensorflow"]
    estimators = [thing for thing in spread(call.receiver or call.get("estimator")) if type(thing) is Thing]
    for estimator in estimators:
        graph = Scoped([], "detached")
        with vm.inside(graph):
            # A global seed would not reach this graph, so none must be asked for.
            vm.emit(Doubt(call.site, None, seeds=(stream,)))
            source = call.get("input_fn" if call.receiver else "train_spec")
            for part in (source, estimator.arguments.get(0, "model_fn") or UNKNOWN):
                usage.use(vm, part, call.site)
        effects = flatten(graph.body[1:])
        draws = any(type(effect) is Draw and effect.stream.base is stream for effect in effects)
        seeds = (e.streams if isinstance(e, Seed) else e.seeds for e in effects if isinstance(e, Seed | Doubt))
        if draws and not any(seeded is True or any(s.base is stream for s in seeded or ()) for seeded in seeds):
            config = estimator.arguments.get(2, "config")
            for owner in spread(estimator if config is None or is_none(config) else config):
                if type(owner) is Thing:
                    library.draw_from(vm, owner, call.site)
    return UNKNOWN
