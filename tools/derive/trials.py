"""Running one callable until it is known which sources of chance its result depends on, and with which arguments."""

import inspect
import itertools
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tools.derive import samples
from tools.derive.callables import USES, Public, belongs, is_layer, parameters_of
from tools.derive.digests import digest
from tools.derive.notes import MAKE, OWNER, USE, Draw, Note
from tools.derive.samples import Recipe
from tools.derive.sandbox import Interrupted, time_limit
from tools.derive.streams import ENTROPY, Streams
from tools.derive.subjects import Subject

Source = tuple[str, str]  # A stage, and a stream.

_SECONDS_A_RUN = 0.4
_SECONDS_A_STEP = 0.1  # For each search for arguments, and twice that for varying them.
_SECONDS_IN_ALL = 1.0
_OTHER_SEEDS = (11, 12, 13)
_CALLS = 12  # A transform may do nothing on most calls.
_MOST_WEIGHTS = 20_000  # A larger model is not built to its end.
_SEEDS = ("7", "np.random.default_rng(7)", "np.random.RandomState(7)", "load('torch').Generator()", "(7, 7)")


@dataclass(frozen=True)
class _Plan:
    make: Recipe
    use: Recipe | None = None
    owner: Recipe | None = None
    shape: tuple[int, int] = samples.SMALL
    evaluating: bool = False

    def but(self, **arguments: str) -> "_Plan":
        return replace(self, make=self.make | arguments)


@dataclass
class _Run:
    touched: dict[Source, object] = field(default_factory=dict)
    stages: int = 0  # How many ended well.
    made: Any = None
    digest: str = ""  # Empty if the run did not end well.
    is_cut: bool = False
    has_weights: bool = False
    has_convolutions: bool = False


class Trial:
    def __init__(self, subject: Subject, streams: Streams, public: Public) -> None:
        self._subject, self._streams, self._public = subject, streams, public
        self._parameters = public.parameters
        self._deadline = time.process_time() + _SECONDS_IN_ALL

    def fill(self, note: Note) -> None:
        plan, first = self._find_plan()
        if plan is None:
            return
        note.ran = [MAKE, USE][: max(first.stages, 1)]
        if first.made is not None and not inspect.isclass(self._public.target):
            note.returns = note.returns or names_of_class(type(first.made))
        if first.is_cut and first.has_weights and not inspect.isclass(self._public.target):
            note.returns = ["torch.nn.Module"]
        note.has_convolutions = first.has_convolutions
        is_model = first.has_weights or is_layer(type(first.made))
        found = self._sources(plan, first) or set()
        if not found and not self._public.seeds:  # As a transform whose default range is empty.
            note.is_idle = any(stage != OWNER for stage, _ in first.touched)
        draws = {source: Draw(source[1], source[0], "measured") for source in found}
        self._try_seed(plan, draws, note)
        if not (is_model and (MAKE, "torch") in found):
            self._vary(plan, draws)
        if not found and self._public.seeds and any("table()" in code for code in (plan.use or plan.make).values()):
            self._try_large(plan, draws)
        calm = self._sources(replace(plan, evaluating=True)) if is_model and plan.use is not None and found else None
        for source, draw in draws.items():
            if is_model and source == (MAKE, "torch"):
                draw.purpose = "weights"
            elif calm is not None and source not in calm and "drop" in note.names[0].lower() + str(first.made).lower():
                draw.purpose = "training"
        note.draws = [draws[source] for source in sorted(draws)]

    def _find_plan(self) -> tuple[_Plan | None, _Run]:
        """The first arguments that work to the end. Failing that, those that got furthest."""
        deadline = time.process_time() + 1.5 * _SECONDS_A_STEP
        best: tuple[_Plan | None, _Run] = None, _Run()
        for owner in self._owners():
            for make in samples.recipes(self._subject, self._parameters):
                plan = _Plan(make, owner=owner)
                run = self._run(plan)
                if run.is_cut and run.touched:
                    return plan, run
                if run.digest:
                    plan, run = self._find_use(plan, run)
                    if plan.use is not None or not self._way(run.made):
                        return plan, run
                    best = best if best[0] else (plan, run)
                if time.process_time() > deadline or (run.has_weights and best[0]):
                    break
        return best

    def _way(self, made: Any) -> str | None:
        return _way_to_use(made) if self._public.owner is None or self._subject.module == "keras" else None

    def _owners(self) -> Iterator[Recipe | None]:
        owner = self._public.owner
        if owner is None or "self" not in parameters_of(self._public.target):
            yield None
            return
        ready = [{"self": code} for code in samples.named(self._subject, "self")]
        deadline = time.process_time() + _SECONDS_A_STEP
        for recipe in (*ready, *samples.recipes(self._subject, owner.parameters)):
            if recipe not in ready and time.process_time() > deadline:
                return
            made = None
            with suppress(Exception, Interrupted), time_limit(_SECONDS_A_RUN):
                made = self._make_owner(recipe)
            if isinstance(made, owner.target):
                yield recipe
                return

    def _find_use(self, plan: _Plan, made: _Run) -> tuple[_Plan, _Run]:
        way, deadline = self._way(made.made), time.process_time() + _SECONDS_A_STEP
        for use in itertools.islice(self._uses(made.made, way), 5 if made.has_weights else None) if way else ():
            run = self._run(replace(plan, use=use))
            if run.stages == 2 or (run.is_cut and any(stage == USE for stage, _ in run.touched)):
                return replace(plan, use=use), run
            if time.process_time() > deadline:
                break
        return plan, made

    def _uses(self, made: Any, way: str) -> Iterator[Recipe]:
        if way in ("__iter__", "__getitem__"):
            yield {}
        elif self._subject.module == "albumentations":
            yield {"image": "pixels()", "mask": "pixels()[..., 0] // 64"}
            yield {"volume": "np.stack([pixels()] * 12)"}
        elif way in ("fit_resample", "fit", "split"):
            yield {"*": "(table(), labels())"}
            yield {"*": "(table(), labels(), np.arange(len(table())) // 5)"}
        else:
            function = getattr(made, "call" if hasattr(made, "compute_output_spec") else way)
            for recipe in samples.recipes(self._subject, parameters_of(function)):
                yield {"*": recipe.get("*") or f"({''.join(f'{code}, ' for code in recipe.values())})"}

    def _sources(self, plan: _Plan, first: _Run | None = None) -> set[Source] | None:
        """What the result depends on. None if it does not run so."""
        first = first or self._run(plan)
        if not first.digest:  # Many make a generator from entropy only to seed it at once.
            return {source for source in first.touched if source[1] != ENTROPY} or None if first.is_cut else None
        if first.has_weights and (MAKE, "torch") in first.touched:  # Its weights differ, so every result would.
            return {source for source in first.touched if source[1] != ENTROPY}
        found = {
            s
            for s in first.touched
            if _may_differ(first.digest, (self._run(plan, {s: n}).digest for n in _OTHER_SEEDS))
        }
        if any(stream == ENTROPY for _, stream in found) and self._run(plan).digest not in (
            "",
            first.digest,
        ):  # Some of them may only seem to matter.
            found = {source for source in found if source[1] != ENTROPY or self._public.seeds}
        # An object that cannot be used shows no result.
        is_hidden = plan.use is None and inspect.isclass(self._public.target) and bool(self._public.seeds)
        return found or set(first.touched) if is_hidden else found

    def _vary(self, plan: _Plan, draws: dict[Source, Draw]) -> None:
        """One option at a time: which values stop a draw, and which start one."""
        usual, deadline = set(draws), time.process_time() + 2 * _SECONDS_A_STEP
        for name, parameter in sorted(self._parameters.items(), key=lambda pair: type(pair[1].default) is not bool):
            if name in self._public.seeds:
                codes = ["None"] if type(parameter.default) is int else []
            else:
                codes = samples.variations(self._subject, self._public.target, parameter)
            for code in codes:
                found = self._sources(plan.but(**{name: code})) if time.process_time() < deadline else None
                for source in usual - found if found is not None else ():
                    draws[source].unless.append((name, code))
                for source in (found or set()) - usual:
                    draws.setdefault(source, Draw(source[1], source[0], "measured")).given.append((name, code))

    def _try_large(self, plan: _Plan, draws: dict[Source, Draw]) -> None:
        fewer = {"n_components": "2"} if "n_components" in self._parameters else {}
        self._deadline = time.process_time() + 2 * _SECONDS_IN_ALL
        if fewer and (found := self._sources(plan.but(**fewer))):  # It is not the size that matters.
            for stage, stream in found:
                draws.setdefault((stage, stream), Draw(stream, stage, "measured")).given += fewer.items()
            return
        for shape in samples.LARGE:
            large = replace(plan, shape=shape).but(**fewer)
            run = self._run(large)
            if not run.digest:
                continue
            if found := {
                s for s in run.touched if self._run(large, {s: _OTHER_SEEDS[0]}).digest not in ("", run.digest)
            }:
                self._note_large(large, found, draws)
                return

    def _note_large(self, plan: _Plan, found: set[Source], draws: dict[Source, Draw]) -> None:
        """It is an option left at `auto` that looks at the size of the input."""
        automatic = [name for name, p in self._parameters.items() if isinstance(p.default, str) and p.default == "auto"]
        deciding = []
        for name in automatic:
            codes = samples.variations(self._subject, self._public.target, self._parameters[name])
            if any(self._sources(plan.but(**{name: code})) == set() for code in ("False", *codes)):
                deciding.append((name, "'auto'"))
        if "n_components" in plan.make and self._sources(plan.but(n_components="None")) == set():
            unless = [("n_components", "None")]
        else:
            unless = []
        for stage, stream in found:
            draws[f"{stage} large", stream] = Draw(
                stream, stage, "measured", given=deciding[:1], unless=unless, large=True
            )

    def _try_seed(self, plan: _Plan, draws: dict[Source, Draw], note: Note) -> None:
        """Whether the seed parameter takes each stream's place, and whether it seeds a global one."""
        for name, code in itertools.product(self._public.seeds[:1], _SEEDS):
            seeded = plan.but(**{name: code})
            run = self._run(seeded)
            if not run.digest:
                continue
            other = self._run(seeded, dict.fromkeys(run.touched, _OTHER_SEEDS[0]))
            same = (source for source, drawn in run.touched.items() if other.touched.get(source) == drawn)
            note.seeds = sorted(stream for stage, stream in same if stage == MAKE and stream != ENTROPY)
            note.takes_number = code == _SEEDS[0]
            for source in (self._sources(seeded, run) or set()) & draws.keys():
                draws[source].ignores_seed = source[1] not in note.seeds and source[1] != ENTROPY
            return

    def _run(self, plan: _Plan, seeds: Mapping[Source, int] | None = None) -> _Run:
        run = _Run()
        if time.process_time() > self._deadline:
            return run
        try:
            with time_limit(_SECONDS_A_RUN):
                self._perform(plan, seeds or {}, run)
        except Interrupted:
            run.is_cut = True
        except (Exception, SystemExit):
            pass  # The made-up arguments do not suit it.
        return run

    def _perform(self, plan: _Plan, seeds: Mapping[Source, int], run: _Run) -> None:
        self._streams.seed({ENTROPY: seeds.get((OWNER, ENTROPY), 0)}, 0)
        target = self._public.target
        if plan.owner is not None:
            target = getattr(self._make_owner(plan.owner), self._public.names[0].rpartition(".")[2])
            if ENTROPY in self._streams.touched():
                run.touched[OWNER, ENTROPY] = None
            self._streams.seed({}, 0)
        inputs = samples.build(self._subject, plan.use or {}, plan.shape)
        arguments = samples.build(self._subject, plan.make, plan.shape)
        result = None
        for number, stage in enumerate((MAKE, USE)[: 1 if plan.use is None else 2], 1):
            self._streams.seed({stream: n for (at, stream), n in seeds.items() if at == stage}, number)
            try:
                if stage == MAKE:
                    run.made = result = self._make(target, arguments, self._parameters, run)
                    result = [result, arguments]  # It may work in place.
                else:
                    result = _use(run.made, inputs, plan.evaluating)
            finally:
                run.touched |= {(stage, stream): drawn for stream, drawn in self._streams.touched().items()}
            run.stages = number
        run.digest = digest([result, run.made] if run.has_weights else result)

    def _make(
        self, target: Any, arguments: dict[str, Any], parameters: Mapping[str, inspect.Parameter], run: _Run
    ) -> Any:
        torch = sys.modules.get("torch")
        if torch is None:
            return _settled(_call(target, arguments, parameters), self._subject)
        start, count = torch.get_rng_state(), 0

        def count_weights(module: Any, name: str, parameter: Any) -> None:
            nonlocal count
            run.has_weights = True
            run.has_convolutions |= isinstance(module, torch.nn.modules.conv._ConvNd)
            if count > _MOST_WEIGHTS and not torch.equal(start, torch.get_rng_state()):
                raise Interrupted
            count += 0 if parameter is None or torch.nn.parameter.is_lazy(parameter) else parameter.numel()

        with torch.nn.modules.module.register_module_parameter_registration_hook(count_weights):
            return _settled(_call(target, arguments, parameters), self._subject)

    def _make_owner(self, recipe: Recipe) -> Any:
        assert self._public.owner is not None
        arguments = samples.build(self._subject, recipe, samples.SMALL)
        if "self" in arguments:
            return arguments["self"]
        made = self._make(self._public.owner.target, arguments, self._public.owner.parameters, _Run())
        if hasattr(made, "fit") and hasattr(made, "get_params"):
            made.fit(*samples.build(self._subject, {"X": "table()", "y": "labels()"}, samples.SMALL).values())
        return made


def _may_differ(usual: str, digests: Iterator[str]) -> bool:
    """A run that fails shows nothing, and if all do, the touched stream is taken to matter."""
    is_shown = False
    for other in filter(None, digests):
        if other != usual:
            return True
        is_shown = True
    return not is_shown


def names_of_class(cls: type) -> list[str]:
    """The shortest name of the class, and of each of its bases."""
    names = []
    for base in cls.__mro__[:-1]:
        parts = base.__module__.split(".")
        modules = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
        holders = (name for name in modules if name in sys.modules and _holds(sys.modules[name], base))
        names.append(f"{next(holders, base.__module__)}.{base.__name__}".replace("keras.src.", "keras."))
    return names


def _holds(module: Any, cls: type) -> bool:
    with suppress(Exception):
        return getattr(module, cls.__name__) is cls
    return False


def _call(target: Any, arguments: dict[str, Any], parameters: Mapping[str, inspect.Parameter]) -> Any:
    keywords = dict(arguments)
    rest = keywords.pop("*", ())
    leading = itertools.takewhile(lambda p: p.name in keywords and p.kind < p.VAR_POSITIONAL, parameters.values())
    return target(*[keywords.pop(parameter.name) for parameter in leading], *rest, **keywords)


def _settled(result: Any, subject: Subject) -> Any:
    """A generator draws as it is read."""
    is_lazy = inspect.isgenerator(result) or (belongs(type(result), "tensorflow") and hasattr(result, "element_spec"))
    return list(itertools.islice(result, _CALLS)) if is_lazy else result


def _way_to_use(made: Any) -> str | None:
    kind = type(made)
    if inspect.isclass(made) or kind.__module__.partition(".")[0] in ("builtins", "numpy", "scipy", "networkx", "PIL"):
        return None
    is_data = hasattr(kind, "shape") or isinstance(made, Mapping | tuple)
    return None if is_data else next((name for name in USES if callable(getattr(kind, name, None))), None)


def _use(made: Any, inputs: dict[str, Any], evaluating: bool) -> Any:
    way, arguments = _way_to_use(made), inputs.get("*", ())
    if way == "__iter__":
        return list(itertools.islice(made, _CALLS))
    if way == "__getitem__":
        return [made[0] for _ in range(_CALLS)]
    if way in ("fit_resample", "fit", "split"):
        result = getattr(made, way)(*arguments)
        return list(result) if way == "split" else result
    keywords = {name: value for name, value in inputs.items() if name != "*"}
    if hasattr(made, "compute_output_spec"):
        keywords["training"] = not evaluating
    elif evaluating:
        made.eval()
    results, deadline = [], time.process_time() + _SECONDS_A_RUN / 3
    for _ in range(2 if next(iter(getattr(made, "parameters", tuple)()), None) is not None else _CALLS):
        results.append(digest(made(*arguments, **keywords)))
        if time.process_time() > deadline and len(results) < _CALLS:
            raise Interrupted
    return results
