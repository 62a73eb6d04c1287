"""A script's command line, as its text shows it: the seeds that libraries declare there, and room for a new one."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from d9mlint.analysis.effects import Call
from d9mlint.analysis.modules import statements, targets
from d9mlint.analysis.names import dotted
from d9mlint.analysis.program import Run
from d9mlint.checks.finding import Edit, Insert, SetArgument
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.ranks import is_distributed
from d9mlint.source.files import Site, SourceFile

_FLAG = re.compile(r"""DEFINE_integer\(\s*(?:name=)?["']((?:random_)?seed)["'],\s*(?:default=)?(\d+)""")
_TRAINER_OPTIONS = re.compile(r"TrainingArguments$|^(SFT|DPO|GRPO|PPO|KTO|ORPO|Reward)Config$")
_TRAINER_SEED = 42
# Code that takes all of a namespace's options, and so would get one more than it expects.
_VIEWS = re.compile(r"vars\(|__dict__|seed")
_WHOLE = re.compile(r"\*\* *(vars\(|[\w.]+\.__dict__)|\._get_(kw)?args\(")
_SEEDS_ONCE = re.compile(r"print|([\w.]*random\.(set_)?|torch\.(cuda\.)?manual_|set_)seed\w*")
_ONLY_SHOWS = re.compile(r"print|log|info|debug|dump|write|format|str$|sorted|\.init$|config\.update|hyperparam|hparam")


@dataclass(frozen=True)
class Parsed:
    """`site` binds the options to `name`. A new one is declared on `parser`, before the statement `parsing`."""

    site: Site
    name: str
    parser: str
    parsing: Site
    dormant: Site | None  # The parser's own `--seed`, which lacks only a default.

    def declare(self, number: int) -> Edit:
        """After the parser's last option, and in its manner."""
        if self.dormant:
            return SetArgument(self.dormant, "default", None, str(number))
        block: list[ast.stmt] = getattr(self.parsing.parent, "body", [])
        earlier = map(self.parsing.at, block[: block.index(self.parsing.node)] if self.parsing.node in block else [])
        declared = [site for site in earlier if site.text.startswith(f"{self.parser}.add_argument(")]
        text = "".join(site.text for site in declared)
        described = ', help="random seed"' if "help" in text else ""
        line = f'{self.parser}.add_argument("--seed", type=int, default={number}{described})'
        line = line.replace('"', "'") if text.count("'-") > text.count('"-') else line
        return Insert(declared[-1] if declared else self.parsing, (line,), after=bool(declared), defines=True)


def declared_seeds(facts: Facts, run: Run) -> Iterator[tuple[str, int, Site]]:
    """The code, default and binding of each seed that is an absl flag or one of a `Trainer`'s options."""
    assert run.entry is not None
    file = run.entry.file
    flags = (
        found
        for other in facts.files_of(run)
        if other in facts.program.modules.matching(_FLAG)
        for found in _FLAG.findall(other.text)
    )
    if (flag := next(flags, None)) and re.search(r"(?<![\w.])FLAGS\b", file.text):
        functions = (call.effect.function.node for call in run.trace.of(Call) if not call.context.stack)
        main = next(
            (node for node in functions if getattr(node, "name", "") == "main" and node in file.tree.body), None
        )
        if main:  # The flags are parsed by then.
            yield f"FLAGS.{flag[0]}", int(flag[1]), Site(file, main)
    if re.search(r"HfArgumentParser|TrlParser|TrainingArguments\(|Config\(", file.text):
        yield from _trainer_seeds(file)


def written_trainer_options(file: SourceFile) -> dict[Site, int | None]:
    """The calls that make a `Trainer`'s options with no seed from outside, and the number that each spells out."""
    found: dict[Site, int | None] = {}
    for node in file.nodes_near("TrainingArguments(", "Config("):
        if isinstance(node, ast.Call) and _TRAINER_OPTIONS.search(dotted(node.func).rpartition(".")[2]):
            seeds = [keyword.value for keyword in node.keywords if keyword.arg in (None, "seed")]
            if all(isinstance(seed, ast.Constant) and type(seed.value) is int for seed in seeds):
                found[Site(file, node)] = ast.literal_eval(seeds[0]) if seeds else None
    return found


def _trainer_seeds(file: SourceFile) -> Iterator[tuple[str, int, Site]]:
    classes: list[ast.expr] = []
    for node in statements(file.tree.body):
        if not (isinstance(node, ast.Assign) and isinstance(call := node.value, ast.Call)):
            continue
        callee, site = dotted(call.func), Site(file, node)
        for maker in (call, getattr(call.func, "value", None)):
            if isinstance(maker, ast.Call) and dotted(maker.func).endswith(("HfArgumentParser", "TrlParser")):
                classes = getattr(maker.args[0], "elts", maker.args[:1]) if maker.args else []
        if _TRAINER_OPTIONS.search(callee.rpartition(".")[2]):
            pairs = [(node.targets[0], call.func)]
        elif re.search(r"\.parse_(args_|\w+_file|dict)", callee):
            pairs = list(zip(getattr(node.targets[0], "elts", []), classes, strict=False))
        else:
            continue
        while (
            isinstance(choice := site.parent, ast.If) and choice.orelse and "parse_" in file.segment(choice.orelse[-1])
        ):
            site = site.at(choice)  # The options come from a file or from the command line.
        for target, cls in pairs:
            if isinstance(target, ast.Name) and _TRAINER_OPTIONS.search(dotted(cls).rpartition(".")[2]):
                yield f"{target.id}.seed", _TRAINER_SEED, site


def parsers_without_seed(facts: Facts, run: Run) -> Iterator[Parsed]:
    """Where the script parses its own command line, if one more option can do no harm."""
    assert run.entry is not None
    file = run.entry.file
    if file.path.suffix == ".ipynb" or "parse_args()" not in file.text or "ArgumentParser(" not in file.text:
        return
    dormant = _dormant_seed(facts, run)
    if not dormant and re.search(r"""["']--(se|see|seed[\w-]*)["']|(?<![\w.])(args|opts?|config)\.seed\b""", file.text):
        return
    everything = list(statements(file.tree.body))
    for statement in everything:
        match statement:
            case ast.Assign(_, value) | ast.Return(value):
                pass
            case _:
                continue
        match value:
            case ast.Call(ast.Attribute(ast.Name(parser), "parse_args"), [], []) if _is_plain(everything, parser):
                parsing = Site(file, statement)
                for site in _bindings(parsing, everything):
                    name = dotted(next(targets(site.node)))  # type: ignore[arg-type]
                    if name.isidentifier() and (dormant or not _is_passed_whole(facts, run, name)):
                        yield Parsed(site, name, parser, parsing, dormant)


def _dormant_seed(facts: Facts, run: Run) -> Site | None:
    """A `--seed` that is None by default, and that at most seeds global streams once if it is given."""
    assert run.entry is not None
    file = run.entry.file
    calls = [Site(file, node) for node in file.nodes_near("--seed") if isinstance(node, ast.Call)]
    declared = [call for call in calls if re.match(r"""\w+\.add_argument\(\s*["']--seed["']""", call.text)]
    if len(declared) != 1 or not re.search(r"type=int\b", text := declared[0].text):
        return None
    if re.search(r"default=(?!None)|nargs|dest|required", text) or is_distributed(facts, run):
        return None
    for other in facts.files_of(run):
        if _WHOLE.search(other.text):
            return None
        for node in other.nodes_near("seed"):
            if _may_read_seed(other, node):
                around = list(other.ancestors(node))
                is_repeated = not all(facts.is_once(n) and not isinstance(n, ast.For | ast.While) for n in around)
                call = next((n for n in around if isinstance(n, ast.Call | ast.stmt)), None)
                is_known = (
                    _SEEDS_ONCE.fullmatch(dotted(call.func)) if isinstance(call, ast.Call) else isinstance(call, ast.If)
                )
                if is_repeated or not is_known:
                    return None
    return declared[0]


def _may_read_seed(file: SourceFile, node: ast.AST) -> bool:
    """As an attribute or by its key. The options may go by any name."""
    match node:
        case ast.Attribute(_, "seed"):
            return getattr(file.parent(node), "func", None) is not node
        case ast.Constant("seed"):
            return isinstance(file.parent(node), ast.Subscript | ast.Call)
    return False


def _is_plain(everything: list[ast.stmt], parser: str) -> bool:
    """The script makes the parser itself, so all of its options are in sight."""
    made = [n.value for n in everything if isinstance(n, ast.Assign) and dotted(n.targets[0]) == parser]
    calls = (
        call
        for node in everything
        if not hasattr(node, "body")
        for call in ast.walk(node)
        if isinstance(call, ast.Call)
    )
    is_lent = any(dotted(argument) == parser for call in calls for argument in call.args)
    is_own = all(
        isinstance(call, ast.Call) and dotted(call.func).rpartition(".")[2] == "ArgumentParser" for call in made
    )
    return bool(made) and is_own and not is_lent


def _bindings(parsing: Site, everything: list[ast.stmt]) -> Iterator[Site]:
    """The statement itself, and those that take the options from the function which holds it."""
    if isinstance(parsing.node, ast.Assign):
        yield parsing
    function = parsing.parent
    if isinstance(function, ast.FunctionDef) and isinstance(last := function.body[-1], ast.Return) and last.value:
        if last is parsing.node or dotted(last.value) == dotted(next(targets(parsing.node))):  # type: ignore[arg-type]
            for node in everything:
                if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
                    if dotted(node.value.func) == function.name:
                        yield parsing.at(node)


def _is_passed_whole(facts: Facts, run: Run, name: str) -> bool:
    """Whether the options become keywords, or a mapping that does more than get shown. A file may test for a seed."""
    for file in facts.files_with(run, _VIEWS):
        if _WHOLE.search(file.text) or re.search(rf"\b({name}|args|opts?)\.seed\b|attr\([\w.]+, *.seed", file.text):
            return True
        for node in file.nodes_near("vars(", "__dict__"):
            is_view = isinstance(node, ast.Call) and dotted(node.func) == "vars" and node.args
            subject = node.args[0] if is_view else node.value if dotted(node).endswith(".__dict__") else None  # type: ignore[attr-defined]
            if subject and dotted(subject).rpartition(".")[2] in (name, "args", "opt"):
                statement = Site(file, subject).statement
                if not _ONLY_SHOWS.search(statement.text.partition("vars(")[0] if is_view else statement.text):
                    if not (isinstance(statement.node, ast.For) and _ONLY_SHOWS.search(statement.text)):
                        return True
    return False
