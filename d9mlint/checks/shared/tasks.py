"""Fixes that give each task of a pool a stream of its own, whichever worker runs it."""

import ast
import re

from d9mlint.analysis.effects import Call, Draw
from d9mlint.analysis.flow import Visit, Worker
from d9mlint.analysis.modules import statements
from d9mlint.analysis.names import dotted
from d9mlint.analysis.program import Run
from d9mlint.checks.finding import REPEATS, Edit, Fix, Insert, Replace, SetArgument, Wrap, code, some
from d9mlint.checks.shared.facts import Facts, Gap
from d9mlint.checks.shared.generators import drawn_seed
from d9mlint.checks.shared.placement import Place
from d9mlint.checks.shared.roots import roots_of
from d9mlint.checks.shared.seed_fixes import at_start, before_shared_seed, beside_other_seeds, fewest, other_streams
from d9mlint.source.files import DEFINITIONS, Site, SourceFile
from d9mlint.tables.schema import Stream

_WHY = '"""Seed {what}, so that its numbers do not depend on which worker runs it."""'
_MAPS = ("map", "imap", "imap_unordered", "map_async")
_MAY_BE_SEVERAL = re.compile(r"DatasetDict|train_test_split|load_from_disk|load_dataset\((?![^\n]*split)")


def in_processes(facts: Facts, gaps: list[Gap]) -> list[Fix]:
    """A task that has a number seeds itself with that. Any other is handed a seed, drawn where it is given out."""
    process = gaps[0].first.context.process
    assert process is not None
    by_number = some(beside_other_seeds(facts, gaps), at_start(facts, gaps))
    if process.spawn.kind == "rank":
        return by_number or some(before_shared_seed(facts, gaps))
    handed = some(_handed_over(facts, gaps[0].run, process, gaps))
    # A number would have to be added to PyTorch's seed, and a constant would be the program's second seed.
    roots, streams = roots_of(facts, gaps[0].run), {gap.seeder.name for gap in gaps}
    is_apt = streams <= {"random", "numpy"} and not any(roots.is_second(fix) for fix in by_number)
    return sorted([*by_number, *handed] if is_apt else [*handed, *by_number], key=lambda fix: fix.unsafe)


def _handed_over(facts: Facts, run: Run, process: Worker, gaps: list[Gap]) -> Fix | None:
    site, streams = process.spawn.site, [gap.seeder for gap in gaps]
    source = facts.tables.streams["numpy" if [s.name for s in streams] == ["numpy"] else "random"]
    seed = drawn_seed(facts, run, process.parent, {}, source)
    if not (seed and isinstance(site.node, ast.Call)) or "initializer" in gaps[0].first.context.scopes:
        return None
    streams += other_streams(facts, run, Place(site.statement), streams, process)
    if any(keyword.arg == "num_proc" for keyword in site.node.keywords):
        return _per_row(site, streams, seed)
    seeding = [code(stream.seed_code, seed="seed") for stream in fewest(streams)]
    if edits := _as_tuples(site, seed):
        head, call = ["def run_task(task):", "seed, function, *args = task"], "function(*args)"
    elif edits := _as_arguments(site, seed):
        head, call = ["def run_seeded(seed, function, /, *args, **kwargs):"], "function(*args, **kwargs)"
    else:
        return None
    helper = _define(site, head[0], [_WHY.format(what="a task"), *head[1:], *seeding, f"return {call}"])
    return Fix("Hand each task a seed of its own", (*edits, *helper), REPEATS) if helper is not None else None


def _as_tuples(site: Site, seed: str) -> list[Edit]:
    """`pool.map(f, items)`, whose function takes one argument."""
    match site.node:
        case ast.Call(ast.Attribute(_, method), [function, items, *rest]) if _is_plain(function):
            is_star = method.startswith("starmap")
            if not (is_star or method in _MAPS) or isinstance(items, ast.Starred):
                return []
            if any(not isinstance(argument, ast.Constant) for argument in rest):
                return []  # An executor takes more iterables here.
            name = next(n for n in ("item", "each", "item_") if not re.search(rf"\b{n}\b", site.at(function).text))
            source = site.at(items).text
            source = f"({source})" if isinstance(items, ast.IfExp | ast.Lambda | ast.NamedExpr) else source
            task = f"({seed}, {site.at(function).text}, {'*' * is_star}{name})"
            edits: list[Edit] = [Replace(site.at(function), "run_task")]
            if is_star:
                edits.append(Replace(site.at(site.node.func), site.at(site.node.func).text.replace("starmap", "map")))
            return [*edits, Replace(site.at(items), f"[{task} for {name} in {source}]")]
    return []


def _as_arguments(site: Site, seed: str) -> list[Edit]:
    """`submit(f, x)`, `delayed(f)(x)`, and `Process` or `apply_async` with a tuple of arguments."""
    assert isinstance(site.node, ast.Call)
    call, method = site.node, dotted(site.node.func).rpartition(".")[2]
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    if method == "submit" and call.args and not isinstance(call.args[0], ast.Starred):
        return [Replace(site.at(call.args[0]), f"run_seeded, {seed}, {site.at(call.args[0]).text}")]
    if method in ("Process", "apply", "apply_async") and None not in keywords:
        given = [] if method == "Process" else call.args
        function, arguments = keywords.get("target") or next(iter(given), None), keywords.get("args")
        arguments = arguments or (given[1] if len(given) > 1 else None)
        if function is None or not _is_plain(function) or (method == "Process" and call.args):
            return []
        start = f"{seed}, {site.at(function).text}"
        if arguments is None:
            return [Replace(site.at(function), f"run_seeded, args=({start})")]
        if isinstance(arguments, ast.Tuple | ast.List) and arguments.elts:
            text = site.at(arguments).text
            packed = Replace(site.at(arguments), f"{text[0]}{start}, {text[1:]}".replace(f"{start}, \n", f"{start},\n"))
        else:
            packed = Replace(site.at(arguments), f"({start}, *{site.at(arguments).text})")
        return [Replace(site.at(function), "run_seeded"), packed]
    match call.args:
        case [ast.GeneratorExp(ast.Call() as task) | ast.ListComp(ast.Call() as task)]:
            if isinstance(task.func, ast.Call) and dotted(delay := task.func.func).endswith("delayed"):
                function = task.func.args[0]
                given_text = site.file.text[site.file.span(task.func)[1] : site.file.span(task)[1]].strip()[1:]
                arguments_text = f"{seed}, {site.at(function).text}{', ' * (given_text != ')')}{given_text}"
                return [Replace(site.at(task), f"{site.at(delay).text}(run_seeded)({arguments_text}")]
    return []


def _per_row(site: Site, streams: list[Stream], seed: str) -> Fix | None:
    """`Dataset.map` cannot hand a row a seed, but can tell it its index."""
    assert isinstance(site.node, ast.Call) and isinstance(site.node.func, ast.Attribute)
    keywords = {keyword.arg: keyword.value for keyword in site.node.keywords}
    function = keywords.get("function") or next(iter(site.node.args), None)
    batched = getattr(keywords.get("batched", ast.Constant(False)), "value", None)
    is_reshaped = keywords.keys() & {None, "with_indices", "with_rank", "input_columns"} or len(site.node.args) > 1
    if function is None or is_reshaped or type(batched) is not bool:
        return None
    what, index = ("batch", "indices[0]") if batched else ("row", "index")
    others = (stream for stream in fewest(streams) if stream.name != "random")
    seeding = [code("{random.seed}") + f'(f"{{seed}}-{{{index}}}")']
    seeding += (code(stream.seed_code, seed=code("{random.getrandbits}(32)")) for stream in others)
    body = [*seeding, f"return function({what}, **kwargs)"]
    inner = [f"def seeded({what}, {index.partition('[')[0]}, **kwargs):", *(f"\t{line}" for line in body)]
    name = f"seeded_per_{what}"
    helper = _define(
        site, f"def {name}(function, seed):", [_WHY.format(what=f"each {what}"), "", *inner, "", "return seeded"]
    )
    if helper is None:
        return None
    edits = (Wrap(site.at(function), name, seed), _after_last(site, "with_indices=True"), *helper)
    dataset = site.at(site.node.func.value)
    root = dotted(dataset.node).partition(".")[0]
    made = [s for s in statements(site.file.tree.body) if isinstance(s, ast.Assign) and dotted(s.targets[0]) == root]
    texts = [dataset.text, *(site.at(s.value).text for s in made if not isinstance(s.value, ast.Subscript))]
    is_several = not isinstance(dataset.node, ast.Subscript) and any(map(_MAY_BE_SEVERAL.search, texts))
    return Fix(f"Seed each {what} by its index", edits, REPEATS, "each split would get the same numbers" * is_several)


def _after_last(call: Site, text: str) -> Edit:
    """A keyword after `num_proc`, in an edit that leaves the rest of the call free."""
    assert isinstance(call.node, ast.Call)
    last = call.at(next(keyword.value for keyword in call.node.keywords if keyword.arg == "num_proc"))
    return Replace(last, f"{last.text}, {text}")


def per_batch(facts: Facts, run: Run, worker: Worker) -> list[Fix]:
    """For the threads of a Keras `PyDataset`: a generator for each batch, or else one worker."""
    draws = [d for d in facts.draws(run) if d.context.worker is worker and d.stream and facts.matters(d)]
    frame = next(iter(draws[0].context.stack[len(worker.parent.stack) :]), None) if draws else None
    if not (isinstance(frame, Call) and frame.function.name == "__getitem__" and frame.function.owner):
        return []
    method = Site(frame.function.scope.file, frame.function.node)
    return some(_own_generators(facts, run, worker, method, draws), _one_worker(facts, run, frame.function.owner.name))


def _own_generators(facts: Facts, run: Run, worker: Worker, method: Site, draws: list[Visit[Draw]]) -> Fix | None:
    cls, function = method.parent, method.node
    assert isinstance(cls, ast.ClassDef) and isinstance(function, ast.FunctionDef)
    constructor = next((n for n in cls.body if isinstance(n, ast.FunctionDef) and n.name == "__init__"), None)
    seed = drawn_seed(facts, run, worker.parent, {}, facts.tables.streams["numpy"])
    parameters = [parameter.arg for parameter in function.args.args]
    if constructor is None or not seed or len(parameters) != 2 or parameters[0] != "self":
        return None
    if re.search(r"\brngs?\b|self\.seed\b", method.at(cls).text) or "return" in method.at(constructor).text:
        return None
    edits: list[Edit] = []
    for effect in {draw.effect.site: draw.effect for draw in draws}.values():
        module, _, name = effect.name.rpartition(".")
        if not (
            effect.direct and module == "numpy.random" and function in effect.site.file.ancestors(effect.site.node)
        ):
            return None
        assert isinstance(effect.site.node, ast.Call)
        edits.append(Replace(effect.site.at(effect.site.node.func), f"rng.{name}"))
    made = code("rng = self.rngs.setdefault({i}, {numpy.random.RandomState}([self.seed, {i}]))", i=parameters[1])
    first = function.body[ast.get_docstring(function) is not None]
    state = Insert(method.at(constructor.body[-1]), (f"self.seed = {seed}", "self.rngs = {}"), after=True)
    return Fix("Give each batch a generator of its own", (Insert(method.at(first), (made,)), state, *edits), REPEATS)


def _one_worker(facts: Facts, run: Run, name: str) -> Fix | None:
    for file in facts.files_of(run):
        calls = [Site(file, node) for node in file.nodes_near("workers") if isinstance(node, ast.Call)]
        own = (call for call in calls if _makes(call, name) and re.search(r"\bworkers=", call.text))
        if edits := tuple(SetArgument(call, "workers", None, "1") for call in own):
            return Fix("Use `workers=1`", edits)
    return None


def _makes(call: Site, name: str) -> bool:
    callee = dotted(getattr(call.node, "func", call.node)).rpartition(".")[2]
    classes = (node.name for node in call.file.ancestors(call.node) if isinstance(node, ast.ClassDef))
    return callee == name or (callee == "__init__" and next(classes, "") == name)


def _is_plain(function: ast.expr) -> bool:
    """Whether an expression may be evaluated once for each task."""
    is_partial = isinstance(function, ast.Call) and dotted(function.func).endswith("partial")
    calls = [node for node in ast.walk(function) if isinstance(node, ast.Call | ast.Starred)]
    return len(calls) == is_partial


def _define(site: Site, header: str, body: list[str]) -> list[Edit] | None:
    """A function at the top level, where workers can import it. None if its name is taken by anything else."""
    file, name = site.file, header.split()[1].partition("(")[0]
    if re.search(rf"\b{name}\b", file.text):
        return [] if header in file.text and body[0] in file.text else None
    return [Insert(Site(file, _home(file)), ("\n\t".join([header, *body]).replace("\n\t\n", "\n\n"),), defines=True)]


def _home(file: SourceFile) -> ast.stmt:
    """The first statement, past the file's own definitions, that may start a pool."""
    body = file.tree.body
    starts = re.compile(r"Pool|Parallel|Process|num_proc|__main__")
    found = next(
        n
        for n in body
        if not isinstance(n, ast.Import | ast.ImportFrom) and (starts.search(file.segment(n)) or n is body[-1])
    )
    index = body.index(found)
    while (
        index
        and not isinstance(found, DEFINITIONS)
        and not isinstance(body[index - 1], (*DEFINITIONS, ast.Import, ast.ImportFrom))
    ):
        index -= 1
    return body[index]
