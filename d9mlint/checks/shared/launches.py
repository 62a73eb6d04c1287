"""The ways in which one script runs several times in one experiment: as ranks, array jobs or repeated launches."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from d9mlint.analysis.effects import Call
from d9mlint.analysis.names import SEED, dotted
from d9mlint.analysis.program import Run
from d9mlint.checks.shared.facts import Facts
from d9mlint.source.files import Site, SourceFile, display

_LAUNCHERS = re.compile(r"subprocess|runpy|os\.system|os\.popen|os\.spawn|os\.exec")
_STARTS = re.compile(r"(^|\.)(run(_path|_module)?|call|check_(call|output)|[Pp]open|system|(spawn|exec)[lv]\w*)$")
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp)
_UNSEEN_RANKS = re.compile(r"(launch(er)?|spawn|launch_job)$")
_FORKS = re.compile(r"\bos\.fork\(")
_SHELL = (".sh", ".bash", ".slurm", ".sbatch", ".mk", "Makefile", "makefile")
_SHELL_FOLDERS = ("scripts", "slurm", "jobs")
_SHELL_LOOP = re.compile(
    r"^[ \t@]*(for|while|until)\b[^\n]*[;\n]\s*do\b.*?[;&\n]\s*done\b"
    r"|(^|[|;&])[ \t@]*(xargs|parallel|\$\(foreach) [^\n]*"
    r"|^[^\n]*\.py\b[^\n]* (-m|--multirun) [^\n]*=[^\n]*"  # A sweep of Hydra's.
    r"|^(function +)?(?P<name>\w+) *\(\)\s*\{[^\n]*(\n(?!\})[^\n]*)*\n\}"  # A function, if it is called again.
    r"(?=.*?\b(?P=name)\b.*?\b((?P=name)|done)\b)"
    r"|^[^\s#=]*%[^\s=]*:[^\n]*(\n\t[^\n]*)+",  # A pattern rule of Make's.
    re.M | re.S,
)
_ARRAY = re.compile(r"^#\s*(SBATCH\s+(--array|-a)|PBS\s+-[Jt]|\$\s+-t)\b", re.M)
_INDEX = r"[-_](id|idx|index|num|number|no)"
_MEMBER = re.compile(
    rf"(task|worker|array|repeat){_INDEX}|(job|run|rep|repetition|shard|trial|member|replica)({_INDEX})?"
)


def launched_alike(facts: Facts, run: Run) -> str:
    """Why launches that must differ would get one seed, or the empty string."""
    assert run.entry is not None
    file = run.entry.file
    places = (*_launches_in_python(facts, file), *_launches_in_shell(facts, file.path))
    if place := next(iter(places), "the command" * (file.path in facts.program.project.relaunched)):
        return f"{place} starts `{file.path.name}` more than once, with no seed for each"
    for visit in (visit for visit in run.trace.of(Call) if not visit.context.worker):
        launcher = dotted(getattr(visit.effect.site.node, "func", visit.effect.site.node))
        if _UNSEEN_RANKS.search(launcher) and not launcher.endswith(visit.effect.function.name):
            return f"`{launcher}()` may run `{visit.effect.function.name}` once for each rank"
    if not SEED.search(file.text) and (number := next(_job_numbers(file), "")):
        return f"jobs that differ only in `{number}` would share their random numbers"
    for other in (other for other in facts.program.modules.matching(_FORKS) if other in facts.files_of(run)):
        for node in other.nodes_near("fork("):
            if isinstance(node, ast.Call) and dotted(node.func) == "os.fork":
                return f"the process that {other.place(node.lineno)} forks would get its parent's seed"
    return ""


def _job_numbers(file: SourceFile) -> Iterator[str]:
    """The options and arguments that number a script's launches. A number may be declared as text."""
    for node in file.nodes_near("add_argument", "option(", "argv["):
        match node:
            case ast.Call(_, arguments, keywords):
                given = {keyword.arg: file.segment(keyword.value) for keyword in keywords}
                if given.get("type") == "int" or given.get("default", "").strip("'\"").isdigit():
                    flags = (a.value for a in arguments if isinstance(a, ast.Constant) and isinstance(a.value, str))
                    yield from (flag for flag in flags if _MEMBER.fullmatch(flag.lstrip("-")))
            case ast.Assign([ast.Name(name)], value) if _MEMBER.fullmatch(name.lower()):
                if re.search(r"\bint\((sys\.)?argv\[", file.segment(value)):
                    yield name


def _launches_in_python(facts: Facts, script: SourceFile) -> Iterator[str]:
    name, stem = re.escape(script.path.name), re.escape(script.path.stem)
    named = re.compile(rf"(?<![\w-]){name}\b|(-m|run_module)\W+(\w+\.)*{stem}\b")
    for file in facts.program.modules.matching(_LAUNCHERS):
        itself = file is script and re.search(r"__file__|argv\[0\]", file.text)
        if file not in facts.program.modules.sources or not (itself or named.search(file.text)):
            continue
        starts = []
        for node in file.nodes:
            if isinstance(node, ast.Call) and _STARTS.search(dotted(node.func)) and node.args:
                command = _spelled_out(Site(file, node))
                is_own = itself and re.search(r"executable\b.*(__file__|argv\[0\])", command, re.S)
                if (is_own or named.search(command)) and not SEED.search(command):
                    starts += [file.place(node.lineno)] * (2 if is_own or _repeats(facts, file, node) else 1)
        yield from starts[1:]


def _repeats(facts: Facts, file: SourceFile, node: ast.AST, seen: tuple[ast.AST, ...] = ()) -> bool:
    """Whether code may run again. A launcher that draws nothing is not traced, so its calls are counted as written."""
    for outer in file.ancestors(node):
        if isinstance(outer, (*_LOOPS, ast.Lambda)) or outer in seen:
            return True
        if isinstance(outer, ast.FunctionDef | ast.AsyncFunctionDef):
            names = (near for near in file.nodes_near(outer.name) if isinstance(near, ast.Name | ast.Attribute))
            uses = [name for name in names if dotted(name) in (outer.name, f"self.{outer.name}")]
            is_passed_on = any(getattr(file.parent(use), "func", None) is not use for use in uses)
            if len(uses) > 1 or is_passed_on or not facts.is_once(outer):
                return True
            return any(_repeats(facts, file, use, (*seen, outer)) for use in uses)
    return False


def _spelled_out(call: Site) -> str:
    """A call's text, with that of the statements which build the variables in it."""
    names = {node.id for node in ast.walk(call.node) if isinstance(node, ast.Name)}
    texts = [call.text]
    for _ in range(2):
        for node in call.file.nodes:
            match node:
                case (
                    ast.Assign([ast.Name(name)], value)
                    | ast.AugAssign(ast.Name(name), _, value)
                    | ast.For(ast.Name(name), value)
                    | ast.Call(ast.Attribute(ast.Name(name), "append" | "extend"), [value])
                ) if name in names:
                    texts.append(call.at(value).text)
        names |= set(re.findall(r"\w+", " ".join(texts)))
    return " ".join(texts)


def _launches_in_shell(facts: Facts, script: Path) -> Iterator[str]:
    disk, root = facts.program.modules.disk, facts.program.project.root
    command = re.compile(rf"^[^#\n]*(?<![\w-]){re.escape(script.name)}\b.*", re.M)
    for top in dict.fromkeys((script.parent, root)):
        for folder in (top, *(top / name for name in _SHELL_FOLDERS if name in disk.names(top))):
            for path in (folder / name for name in disk.names(folder) if name.endswith(_SHELL)):
                text = (disk.text(path) or "").replace("\\\n", " ")
                repeated = [text] if _ARRAY.search(text) else [loop[0] for loop in _SHELL_LOOP.finditer(text)]
                # From above, the script is meant only where its folder is named too.
                parts = (part for part in repeated if top == script.parent or script.parent.name in part)
                if any(not SEED.search(line) for part in parts for line in command.findall(part)):
                    yield display(path)
