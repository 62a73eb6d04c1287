"""Set the statements of two replays side by side, and follow a difference back to the one that made it.

A digest that differs between the replays stands for one value, so the statement that first wrote that pair of digests
is where a later statement got it from. Other differences, such as a time or a run's name, are on no such path.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from d9mlint.verify.logs import Details
from d9mlint.verify.sources import line
from d9mlint.verify.traces import Event

Place = tuple[str, int]
_Pair = tuple[str, str]

# The first letter of a digest, as the recorder writes it.
_DATA, _GENERATOR, _CONTAINER, _SET, _NUMBER, _TEXT = "d", "g", "c", "s", "n", "t"
_SEEDS = re.compile(r"(?i)seed|^PRNGKey$|^key$")
_MAKES_GENERATOR = re.compile(r"^(default_rng|(System)?Random(State)?|(get_global_g|G)enerator|from_non_det\w+)$")
_DRAWS = re.compile(r"(?i)rand|shuffle|choice|sample|perm|normal|uniform|gauss|dropout|nomial|integers")
_ORDERS = re.compile(r"shuffle|perm|^sample$|^choices?$|random_split|train_test_split|Sampler$")
_POOLED = re.compile(r"(PoolWorker|Process)-[\d:]+ \(no steps\)")
_IDLE = {"import", "sleep"}
_CLOCKS = re.compile(r"^((time|perf_counter|monotonic|process_time)(_ns)?|(utc)?now|today|default_timer)$")
_IDENTIFIERS = re.compile(r"^(uuid\d|getpid)$")
_TEMPORARY = re.compile(r"^(mk[ds]temp|\w*Temporary\w+)$")
_UNFILLED = re.compile(r"^((new_)?empty(_like|_strided)?|(Float|Double|Long|Half)?Tensor|ndarray|where=)$")
_RECEIVES = {"get", "get_nowait", "recv"}
_PRINTS = {"dump", "info", "pprint", "print", "save", "to_csv", "warning", "write", "write_text", "writerow"}
_BY_CALL = {
    "unordered-iteration": {"frozenset", "hash", "id", "set"},
    "unsorted-listing": {"glob", "iglob", "iterdir", "listdir", "rglob", "scandir", "walk"},
    "completion-order": {"as_completed", "imap_unordered"},
    "unseeded-generator": {"randbelow", "token_bytes", "urandom"},
}
_HAZARDS = {
    "unseeded-op": "unseeded-rng",
    "xla-draw": "ineffective-seed",
    "unordered-map": "completion-order",
    "parallel-draws": "worker-rng",
}
_MOST_STARTS = 100
DRAWN = {"entropy-seed", "ineffective-seed", "late-seed", "unseeded-generator", "unseeded-rng", "worker-rng"}
_LONGEST_PATH = 200


@dataclass
class Origin:
    site: Place
    rule: str | None  # None where the replays show the line and not the reason.
    stream: str | None = None
    hazard: str | None = None
    rank: int | None = None
    orders: bool = False  # Whether it picks or arranges samples.
    is_drawn: bool = False  # Whether the user's code calls the draw, and not a library that may also time itself.
    loading: bool = False  # Whether it runs while a batch is being made.
    cause: str | None = None  # Where the line itself shows it, and no rule has it.
    library: str | None = None
    keyword: str = ""  # The parameter through which that takes a seed.
    sets: dict[str, bool] = field(default_factory=dict)  # The sets that it reads, and whether each holds only strings.
    position: int = 0  # Among the statements of the replays.
    seeded_at: Place | None = None  # For a seed that comes too late.
    path: list[Place] = field(default_factory=list)  # The lines through which the difference then travels.

    @property
    def is_clock(self) -> bool:
        """Such a value differs in every run, and mostly reaches no result."""
        return self.cause in ("clock", "identifier")


@dataclass(eq=False)
class _Statement:
    """One pass over a statement, in both replays."""

    process: str
    one: Event
    other: Event
    position: int

    def __post_init__(self) -> None:
        self.site: Place = self.one["site"][0], self.one["site"][1]
        self.calls: list[str] = self.one["calls"]
        self.reads = self._unequal("reads")
        self.writes = self._unequal("writes")
        ours, theirs = self.one["draws"], self.other["draws"]
        both = [stream for stream in ours if stream in theirs]
        self.draws = [stream for stream in both if ours[stream]["to"] != theirs[stream]["to"]]
        self.levels = [stream for stream in both if stream not in self.draws]  # It leaves these equal.
        moved = zip(self.one["moved"], self.other["moved"], strict=False)
        self.library = next((ours[0] for ours, theirs in moved if ours[0] == theirs[0] and ours != theirs), None)
        self.forks = self.one.get("then") != self.other.get("then")  # A test that goes one way in each.
        if self.one["printed"] != self.other["printed"] and not (self.reads or self.writes or self.draws):
            self.writes = [(f"{_TEXT}{self.one['printed']}", f"{_TEXT}{self.other['printed']}")]
        self.splits = [stream for stream in self.draws if ours[stream]["from"] == theirs[stream]["from"]]

    def calls_any(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.search, self.calls))

    def writes_any(self, *kinds: str) -> bool:
        return any(digest.startswith(kinds) for digest, _ in self.writes)

    def line_of(self, stream: str) -> Place:
        return self.site[0], self.one["draws"][stream]["line"]

    @property
    def is_suspect(self) -> bool:
        """A lone number that differs is mostly a time, unless the line draws it."""
        is_drawn = self.writes_any(_NUMBER) and (self.calls_any(_DRAWS) or self.calls_any(_MAKES_GENERATOR))
        return bool(self.draws or self.library) or is_drawn or self.writes_any(_DATA, _GENERATOR, _CONTAINER)

    @property
    def is_idle(self) -> bool:
        """Whether a draw here is a library's own on import, a retry's jitter, or a run's name."""
        names_a_run = self.writes and all(digest[0] == _TEXT for digest, _ in self.writes)
        return bool(names_a_run) or not _IDLE.isdisjoint(self.calls)

    def _unequal(self, part: str) -> list[_Pair]:
        theirs = self.other[part]
        return [(ours, theirs[name]) for name, ours in self.one[part].items() if theirs.get(name, ours) != ours]


class Replays:
    def __init__(self, first: Details, second: Details, step: int | None = None) -> None:
        """A line such as `fit` spans many steps. What is written after `step` cannot be the cause."""
        self._ranks = first.ranks
        self._hazards = first.hazards
        self._entropy = first.entropy
        self._statements: list[_Statement] = []
        for process, ours in first.statements.items():
            theirs = {_key(event): event for event in second.statements.get(process, ())}
            for each in ours:
                if _key(each) in theirs:
                    self._statements.append(_Statement(process, each, theirs[_key(each)], len(self._statements)))
        self._forgive_pools(second)
        self._writers: dict[tuple[str, _Pair], _Statement] = {}
        self._movers: dict[tuple[str, str], list[_Statement]] = {}
        for statement in self._statements:
            for stream in statement.draws + statement.levels:
                self._movers.setdefault((statement.process, stream), []).append(statement)
            for pair in statement.writes if step is None or statement.one["step"] <= step else ():
                self._writers.setdefault((statement.process, pair), statement)

    def of_training(self, step: int, stage: str, sites: Iterable[Place], process: str) -> Origin | None:
        """The origin of what differs at `sites`, the lines at which one step's stages were recorded."""
        so_far = [each for each in self._statements if each.one["step"] <= step and self._is_near(each, process)]
        sinks = []
        for file, row in sites:
            there = [each for each in so_far if each.site[0] == file and each.site[1] <= row <= each.one["last"]]
            sinks += [each for each in there if each.one["step"] == there[-1].one["step"]]
        hazards = [each for each in self._hazards if each["step"] <= step]
        if stage == "batch":  # No statement shows what goes on inside a `tf.data` pipeline.
            hazards.sort(key=lambda each: "shuffle" not in each["calls"] and each["hazard"] == "unseeded-op")
        else:
            hazards = [each for each in hazards if each["hazard"] in ("unseeded-op", "xla-draw")]
        return self._best(sinks, so_far, hazards, step)

    def of_output(self, writer: Place | None) -> Origin | None:
        """`writer` is the line that opened the file which differs."""
        sinks = [each for each in self._statements if each.site == writer] + self._printing()
        return self._best(sinks, self._statements, self._hazards, 0)

    def of_word(self, word: str) -> Origin | None:
        """The draw from which a line that spells `word` in a string gets its value, unless it also has the time.

        An estimator hides the path from its draws to its predictions, so where no step was taken any draw may be it.
        """
        spelled = re.compile(rf"""["'](?:[^"']*[^\w"'{{%\\])?{re.escape(word)}\b[^"']*["']""")
        differing = _one_per_line(self._statements)
        draws = [each for start in differing for each, is_sure in self._roots(start) if is_sure and each.rule in DRAWN]
        hidden = None
        for sink in {each.site: each for each in [*self._statements, *differing]}.values():
            rows = range(sink.site[1], sink.one["last"] + 1)
            if any(spelled.search(line((sink.site[0], row)).text) for row in rows):
                roots = list(self._roots(sink))
                if roots and all(is_sure and each.rule in DRAWN for each, is_sure in roots):
                    return roots[0][0]
                if sink.calls_any(_CLOCKS) or any(each.is_clock for each, _ in roots):
                    draws = []
                elif sink.one["step"] == 1:
                    hidden = sink
        return replace(draws[0], is_drawn=False) if hidden and draws else None

    def _forgive_pools(self, second: Details) -> None:
        """A pool may give a task to another worker. A value that the same line met in both replays is no difference."""
        met = {
            (*event["site"], digest)
            for events in second.statements.values()
            for event in events
            for digest in (*event["reads"].values(), *event["writes"].values())
        }
        for each in self._statements:
            if each.one["thread"] or _POOLED.search(each.process):
                each.reads = [pair for pair in each.reads if (*each.site, pair[0]) not in met]
                each.writes = [pair for pair in each.writes if (*each.site, pair[0]) not in met]

    def _printing(self) -> list[_Statement]:
        return [each for each in self._statements if not _PRINTS.isdisjoint(each.calls)]

    def _is_near(self, statement: _Statement, process: str) -> bool:
        """Leave out the other ranks and their workers. The launcher's process may have made the data."""
        return self._ranks.get(statement.process) in (None, self._ranks.get(process))

    def _best(self, sinks: list[_Statement], rest: list[_Statement], hazards: list[Event], step: int) -> Origin | None:
        linked = [root for sink in _one_per_line(sinks) for root in self._roots(sink)]
        for origin, is_sure in linked:
            if origin.rule and is_sure:
                return origin

        # The path is broken, by a worker, a library's object or a branch. A line that differed in earlier steps and
        # did no harm is the least likely.
        suspects = [each for each in rest if each.is_suspect]
        harmless = {each.site for each in suspects if each.one["step"] < step and not each.one["loading"]}
        suspects.sort(key=lambda each: (each.site in harmless, "(no steps)" in each.process))
        unlinked = [root for start in _one_per_line(suspects) for root in self._roots(start)]
        ruled = [origin for origin, is_sure in unlinked if origin.rule and is_sure]
        ruled += map(_hazard, hazards)
        # Once a test has gone two ways, the passes that follow have no twins, and no path leads through them.
        forked = [root for each in rest if each.forks for root in self._of_fork(each)]
        ruled += forked if not any(is_sure and not origin.is_clock for origin, is_sure in linked) else []
        ruled += [origin for origin, _ in linked + unlinked if origin.rule]
        if ruled:
            return ruled[0]
        # A library's object carries a difference out of sight, so later lines seem to make it anew.
        ranked = sorted(linked + unlinked, key=lambda each: each[0].position)
        ranked.sort(key=lambda each: (each[0].is_clock, not each[1], not each[0].loading))
        return ranked[0][0] if ranked else None

    def _of_fork(self, test: _Statement) -> list[Origin]:
        if test.calls_any(_CLOCKS) or any(origin.cause == "clock" for origin, _ in self._roots(test)):
            return [replace(self._origin(test, None, None), cause="clock")]
        return []

    def _roots(self, start: _Statement) -> Iterator[tuple[Origin, bool]]:
        """Each statement at which a path back from `start` ends, and whether it clearly made the difference."""
        came_from: dict[_Statement, _Statement | None] = {start: None}
        pending = [start]
        while pending and len(came_from) < _LONGEST_PATH:
            statement = pending.pop()
            sources = [self._writers.get((statement.process, pair)) for pair in statement.reads]
            for stream in statement.draws if _IDLE.isdisjoint(statement.calls) else ():
                split = self._split(statement, stream)
                if split and not split.calls_any(_SEEDS) and not self._is_shared(statement, stream):
                    sources.append(split)  # It drew more in one replay than in the other.
                else:
                    is_sure = bool(statement.writes or statement.calls_any(_DRAWS) or statement.calls_any(_SEEDS))
                    is_sure |= stream != "random"  # Progress bars and loggers draw from Python's.
                    origin = self._of_stream(statement, stream, split)
                    yield self._with_path(origin, statement, came_from), is_sure and not statement.is_idle
            known = [each for each in sources if each is not None and each is not statement]
            if statement.library:
                yield self._with_path(self._of_library(statement, statement.library), statement, came_from), True
            elif statement.calls_any(_TEMPORARY):
                pass  # Such a name says where a result goes, and is masked in it.
            elif not known and not statement.draws and (statement.writes or statement.reads):
                is_sure = not statement.reads or any(digest[0] == _GENERATOR for digest, _ in statement.reads)
                yield self._with_path(self._of_value(statement, came_from), statement, came_from), is_sure
            for source in known:
                if source not in came_from:
                    came_from[source] = statement
                    pending.append(source)

    def _history(self, statement: _Statement, stream: str) -> tuple[list[_Statement], list[_Statement]]:
        """The statements of its process that moved a generator: up to this one, and after it."""
        moved = self._movers[statement.process, stream]
        index = moved.index(statement) + 1
        return moved[:index], moved[index:]

    def _since_equal(self, statement: _Statement, stream: str) -> list[_Statement]:
        before = self._history(statement, stream)[0]
        return before[max((index + 1 for index, each in enumerate(before) if stream in each.levels), default=0) :]

    def _split(self, statement: _Statement, stream: str) -> _Statement | None:
        """The statement that made a generator differ, unless it differed from the start."""
        since = self._since_equal(statement, stream)
        seeds = [each for each in since if each.calls_any(_SEEDS)]
        return seeds[-1] if seeds else next((each for each in since if stream in each.splits), None)

    def _is_shared(self, statement: _Statement, stream: str) -> bool:
        before, after = self._history(statement, stream)
        threads = {each.one["thread"] for each in before + after if not each.calls_any(_SEEDS)}
        return len(threads) > 1 and any(stream in each.levels for each in before)

    def _of_stream(self, statement: _Statement, stream: str, split: _Statement | None) -> Origin:
        if self._is_shared(statement, stream) and not (split and split.calls_any(_SEEDS)):
            before, after = self._history(statement, stream)
            drawer = next(each for each in [statement, *before, *after] if each.one["thread"])
            return self._origin(drawer, "worker-rng", stream)
        if split is not None:
            return replace(self._origin(statement, "entropy-seed", stream), site=split.line_of(stream))
        since = self._since_equal(statement, stream)
        first = next(
            (each for each in since if each.one["step"] == statement.one["step"] and not each.is_idle), statement
        )
        late = next((each for each in self._history(statement, stream)[1] if stream in each.levels), None)
        origin = self._origin(statement, "late-seed" if late else "unseeded-rng", stream)
        if _POOLED.search(statement.process):
            origin.rule, origin.hazard = "worker-rng", "unseeded-worker"
        return replace(origin, site=first.line_of(stream), seeded_at=late.line_of(stream) if late else None)

    def _of_value(self, root: _Statement, came_from: dict[_Statement, _Statement | None]) -> Origin:
        path = list(_chain(root, came_from))
        origin = self._origin(root, None, None)
        origin.cause = "clock" if root.calls_any(_CLOCKS) else "identifier" if root.calls_any(_IDENTIFIERS) else None
        makers = [each for each in path if each.calls_any(_MAKES_GENERATOR) or each.calls_any(_SEEDS)]
        uses_generator = any(digest[0] == _GENERATOR for digest, _ in root.reads + root.writes)
        if not origin.is_clock and (made := self._made_on(root)):
            return self._of_library(root, made["library"])
        if makers and (makers[0] is not root or origin.is_clock or not root.calls_any(_MAKES_GENERATOR)):
            return replace(origin, site=makers[0].site, rule="entropy-seed", cause=None)
        if makers or uses_generator:
            return replace(origin, rule="unseeded-generator")
        if not root.reads and not origin.is_clock:
            origin.rule = next((rule for rule, calls in _BY_CALL.items() if not calls.isdisjoint(root.calls)), None)
            if origin.sets:
                origin.rule = "unordered-iteration"
            elif root.calls_any(_UNFILLED):
                origin.cause = "memory"
            elif origin.rule == "completion-order" or self._receives(root):
                is_pooled = any(_POOLED.search(each) for each in self._ranks)
                origin.rule, origin.cause = "completion-order", "workers" if is_pooled else "threads"
            elif origin.rule is None:
                origin.cause = root.one.get("starts")
        return origin

    def _receives(self, statement: _Statement) -> bool:
        """Whether it takes from a queue an item that the other replay took at another turn."""
        passes = [each for each in self._statements if each.site == statement.site]
        theirs = {digest for each in passes for digest in each.other["writes"].values()}
        others = (each for each in self._statements if "put" in each.calls or "send" in each.calls)
        is_reordered = all(ours in theirs for ours, _ in statement.writes)
        return (
            not _RECEIVES.isdisjoint(statement.calls)
            and is_reordered
            and any(
                (each.process, each.one["thread"]) != (statement.process, statement.one["thread"]) for each in others
            )
        )

    def _made_on(self, statement: _Statement) -> Event | None:
        file, first = statement.site
        there = (each for each in self._entropy if each["site"][0] == file)
        return next((each for each in there if first <= each["site"][1] <= statement.one["last"]), None)

    def _of_library(self, statement: _Statement, library: str) -> Origin:
        """The line that makes a library's generator is where its seed goes, so that is named if it is known."""
        origin = replace(
            self._origin(statement, "unseeded-generator", None), cause="library-generator", library=library
        )
        package = library.partition(".")[0]
        kin = [each for each in self._entropy if each["library"].partition(".")[0] == package]
        made = [each for each in kin if each["library"] == library] or kin
        keyed = [each for each in kin if each["keyword"]]
        event = self._made_on(statement) or (keyed[0] if len(keyed) == 1 else made[0] if len(made) == 1 else None)
        if event is None:
            return origin
        return replace(origin, site=tuple(event["site"]), library=event["library"], keyword=event["keyword"])

    def _origin(self, statement: _Statement, rule: str | None, stream: str | None) -> Origin:
        site = statement.line_of(stream) if stream else statement.site
        origin = Origin(site, rule, stream, rank=self._ranks.get(statement.process), position=statement.position)
        origin.sets = {name: each[1] == _TEXT for name, each in statement.one["reads"].items() if each[0] == _SET}
        return origin

    def _with_path(self, origin: Origin, root: _Statement, came_from: dict[_Statement, _Statement | None]) -> Origin:
        path = list(_chain(root, came_from))
        origin.orders = any(each.calls_any(_ORDERS) for each in path)
        origin.is_drawn = any(call.islower() and _DRAWS.search(call) for each in path for call in each.calls)
        origin.loading = any(each.one["loading"] for each in path)
        origin.path = [site for site in dict.fromkeys(each.site for each in path) if site != origin.site]
        return origin


def _one_per_line(statements: list[_Statement]) -> list[_Statement]:
    """The first pass over each line that differs."""
    firsts: dict[tuple[str, Place], _Statement] = {}
    for each in statements:
        if each.reads or each.writes or each.draws or each.library:
            firsts.setdefault((each.process, each.site), each)
    return list(firsts.values())[:_MOST_STARTS]


def _chain(root: _Statement | None, came_from: dict[_Statement, _Statement | None]) -> Iterator[_Statement]:
    while root is not None:
        yield root
        root = came_from[root]


def _hazard(event: Event) -> Origin:
    hazard = event["hazard"]
    orders = hazard == "unordered-map" or "shuffle" in event["calls"]
    site = event["site"][0], event["site"][1]
    return Origin(site, _HAZARDS[hazard], "tensorflow", hazard, orders=orders, loading="map" in event["calls"])


def _key(event: Event) -> tuple[object, ...]:
    return *event["site"], event["function"], event["thread"], event["period"], event["pass"]
