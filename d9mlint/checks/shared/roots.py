"""The one seed from which all of a program's streams follow: its own, else a new `--seed` option, else a constant."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from d9mlint.analysis.effects import Draw, Seed, SeedVariable
from d9mlint.analysis.flow import ENTROPY, SEEDED, UNKNOWN, is_fixed
from d9mlint.analysis.program import Run
from d9mlint.analysis.values import Const, Data
from d9mlint.checks.finding import Edit, Fix, Insert, SetArgument, texts_of
from d9mlint.checks.shared import options
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.placement import Place, Visits, after_imports, is_bound_once, is_readable, place_after
from d9mlint.source.files import Site, SourceFile

_CONSTANTS = ("SEED", "RANDOM_SEED", "GLOBAL_SEED")
_STRIDE = 10**6  # Where a library takes only a number, keys are so far apart that no sweep of seeds or ranks meets one.


@dataclass(frozen=True)
class Root:
    """`site` is the statement or function that binds it. A new one comes with the `setup` that adds it."""

    text: str
    value: int | None
    site: Site
    setup: tuple[Edit, ...] = ()
    note: str = ""


def roots_of(facts: Facts, run: Run) -> "Roots":
    return facts.once(Roots, run)


def free_number(facts: Facts, run: Run, owner: object = None) -> int:
    """A number for a default, which neither this script nor one that works with it has as a seed."""
    numbers = facts.once(_numbers_given, None)
    if (key := owner or run) not in numbers:
        peers = [other for other in facts.runs if other is run or _work_together(facts, run, other)]
        taken = {number for other in peers for number in roots_of(facts, other).numbers}
        numbers[key] = next(number for number in count(facts.settings.seed) if number not in taken)
    roots_of(facts, run).numbers.add(numbers[key])
    return numbers[key]


def keyed(seed: str, key: int, form: str, task: str = "") -> str:
    """A seed for the key's own stream, in the form that `numpy`, `random` or any other library takes."""
    if form == "numpy":
        return f"[{seed}, {key}{task and f', {task}'}]"
    if form == "random":
        quote = "'" if '"' in seed else '"'
        return f"f{quote}{{{seed}}}-{key}{task and f'-{{{task}}}'}{quote}"
    return f"{seed} + {key * _STRIDE:_}{task and f' + {task}'}"


def _numbers_given(facts: Facts, _: None) -> dict[object, int]:
    return {}


class Roots:
    """The seeds that one entry point has or could be given, and which of its streams have taken which key."""

    def __init__(self, facts: Facts, run: Run) -> None:
        self._facts = facts
        self._run = run
        self._keys: dict[object, int] = {}
        self._constant: Root | None = None
        self._plain: dict[str, object] = {}

    @cached_property
    def numbers(self) -> set[object]:
        sources = (seed.effect.source for seed in self._run.trace.of(Seed))
        written = {source.value for source in sources if type(source) is Const}
        return written | {visit.effect.value for visit in self._run.trace.of(SeedVariable)}

    @cached_property
    def own(self) -> list[Root]:
        """Options and settings before plain variables, and of each the innermost first."""
        visits = (visit for visit in reversed(self._run.trace.of(SeedVariable)) if not visit.context.loops)
        found = [Root(v.text, v.value, v.site) for v in dict.fromkeys(visit.effect for visit in visits)]
        if self._run.entry:
            found += (Root(*seed) for seed in options.declared_seeds(self._facts, self._run))
        # `model.random_state` is the seed of that model alone.
        found = [
            root for root in found if not re.fullmatch(r"(?!self\b|args\b|opt|c\w*fi?g)\w+\.random_state", root.text)
        ]
        bound = (root for root in found if is_bound_once(root.site, root.text))
        return sorted(bound, key=lambda root: root.text.isidentifier())

    @cached_property
    def is_turned_by_user(self) -> bool:
        """Whether the program already takes a seed from outside, which a second one would not follow."""
        seeds = (seed.effect for seed in self._run.trace.of(Seed) if seed.effect.row.seed and is_fixed(seed.effect))
        sources = [(seed.source, seed.made) for seed in seeds if seed.source and not seed.row.implicit]
        is_unread = any(type(source) is Data and not (made or source.taint) for source, made in sources)
        is_used = is_unread or any(type(source) is Const and source.option for source, _ in sources)
        written = {call.statement for call in self._trainer_calls}
        given = (root for root in self.own if not (root.text.isidentifier() or root.text.startswith("self.")))
        return is_used or any(root.site not in written for root in given)

    @cached_property
    def _trainer_calls(self) -> dict[Site, int | None]:
        return options.written_trainer_options(self._run.entry.file) if self._run.entry else {}

    @cached_property
    def has_seed(self) -> bool:
        seeds = (seed.effect for seed in self._run.trace.of(Seed) if not seed.effect.made)
        return bool(self.own) or any(is_fixed(seed) and seed.row.seed for seed in seeds)

    @cached_property
    def option(self) -> Root | None:
        """A new option, if the parser is done before anything that needs a seed."""
        if self._run.entry is None or self.own or self._needed_in_workers:
            return None
        for parsed in options.parsers_without_seed(self._facts, self._run):
            text = f"{parsed.name}.seed"
            if is_bound_once(parsed.site, text) and place_after(self._facts, parsed.site, self._waiting):
                number = free_number(self._facts, self._run)
                note = (
                    f"The {'' if parsed.dormant else 'new '}`--seed` option sets the seed, which is fixed by default."
                )
                return Root(text, number, parsed.site, (parsed.declare(number),), note)
        return None

    def constant(self, visits: Visits) -> Root | None:
        """A new constant. All fixes of a round get the same one, so that it is defined once."""
        assert self._run.entry is not None
        file = self._run.entry.file
        if self._constant is None:
            files = self._facts.files_of(self._run) if re.search(r"import +\*", file.text) else [file]
            free = (name for name in _CONSTANTS if not any(re.search(rf"\b{name}\b", f.text) for f in files))
            if name := next(free, None):
                place = after_imports(file, min([*self._waiting, *visits], key=lambda v: v.index, default=None))
                calls = self._trainer_calls if len(set(self._trainer_calls.values())) == 1 else {}
                number = next(iter(calls.values()), None)
                number = free_number(self._facts, self._run) if number is None else number
                definition = Insert(place.site, (f"{name} = {number}",), place.after, defines=True)
                passed = (SetArgument(call, "seed", None, name) for call in calls)  # A `Trainer` seeds again.
                self._constant = Root(name, number, place.site, (*passed, definition))
        return self._constant

    def for_start(self, start: Place, visits: Visits) -> tuple[Place, Root] | None:
        """The seed for the global streams, and the first place from `start` on where it can be read."""
        for root in (*self.own, *filter(None, [self.option])):
            if root.site.file is start.site.file:
                if is_readable(root.site, root.text, start, visits):
                    return start, root
                if place := place_after(self._facts, root.site, visits):
                    return place, root
        constant = self.constant(visits) if self._run.entry and start.site.file is self._run.entry.file else None
        return (start, constant) if constant else None

    def at(self, site: Site, visits: Visits) -> Root | None:
        """The seed that can be read at a site, if one can."""
        place = Place(site.statement)
        for root in (*self.own, *filter(None, [None if self.has_seed else self.option])):
            if root.site.file is site.file and is_readable(root.site, root.text, place, visits):
                return root
        is_first = not (self.has_seed or self.option) and self._run.entry and site.file is self._run.entry.file
        return self.constant(visits) if is_first else None

    def setup_for(self, text: str) -> Iterator[Root]:
        """The new seeds that some code reads."""
        made = (vars(self).get("option"), self._constant)
        return (root for root in made if root and re.search(rf"(?<![\w.]){re.escape(root.text)}\b", text))

    def is_second(self, fix: Fix) -> bool:
        """Whether a fix would give a new seed to a program that has one."""
        return self.has_seed and any(self.setup_for(" ".join(text for e in fix.edits for text in texts_of(e))))

    def claims_plain(self, kind: str, owner: object) -> bool:
        """Only one stream of each kind may have the seed as it is."""
        return self._plain.setdefault(kind, owner) == owner

    def key_for(self, owner: object) -> int:
        if owner not in self._keys:
            taken = self._written_keys | set(self._keys.values())
            self._keys[owner] = next(key for key in count(1) if key not in taken)
        return self._keys[owner]

    @cached_property
    def _written_keys(self) -> set[int]:
        calls = {seed.effect.site for seed in self._run.trace.of(Seed)}
        text = " ".join(site.statement.text if isinstance(site.node, ast.expr) else "" for site in calls)
        return {int("".join(key)) for key in re.findall(r"\[[^,]+, (\d+)[],]|\}-(\d+)|\+ (\d+)_000_000", text)}

    @cached_property
    def _waiting(self) -> Visits:
        """All that takes entropy in the main process."""
        draws = [d for d in self._facts.draws(self._run) if d.status.kind not in (SEEDED, UNKNOWN)]
        seeds = [draw.status.cause for draw in draws if draw.status.kind == ENTROPY and draw.status.cause]
        return sorted((v for v in {*draws, *seeds} if not v.context.process), key=lambda visit: visit.index)

    @cached_property
    def _needed_in_workers(self) -> bool:
        """Ranks that the script spawns would have to be handed an option, but can read a constant."""
        processes = (d.context.process for d in self._facts.draws(self._run) if d.status.kind != SEEDED)
        return any(process and process.spawn.kind == "rank" for process in processes)


def _work_together(facts: Facts, run: Run, other: Run) -> bool:
    """Whether two scripts that draw data share a folder or that code, or are close and one may feed the other."""
    if run.entry is None or other.entry is None:
        return run.entry is None
    mine, theirs = facts.once(_files_that_draw_data, run), facts.once(_files_that_draw_data, other)
    here, there = run.entry.file.path.parent, other.entry.file.path.parent
    is_near = not {here, here.parent}.isdisjoint({there, there.parent}) or facts.program.project.root in (here, there)
    is_pair = here == there or mine & theirs or (is_near and not (_trains(run) and _trains(other)))
    return bool(mine and theirs and is_pair)


def _files_that_draw_data(facts: Facts, run: Run) -> set[SourceFile]:
    """As against initial weights, dropout and the order of batches."""
    return {
        draw.effect.site.file
        for draw in run.trace.of(Draw)
        if not ((row := draw.effect.row).library.framework and (row.purpose or row.at == "use" or row.generator))
    }


def _trains(run: Run) -> bool:
    return bool(run.trace.marks("gradient"))
