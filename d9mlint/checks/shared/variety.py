"""What must go on differing between runs: the names of their outputs, a server's responses, and added samples."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from d9mlint.analysis.effects import Call, Draw, Seed
from d9mlint.analysis.flow import SEEDED, UNKNOWN, Visit, entropy_in
from d9mlint.analysis.names import dotted
from d9mlint.analysis.program import Run
from d9mlint.checks.finding import Edit, Fix, Replace, code, texts_of
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.relevance import uses_of
from d9mlint.source.files import Located, Site, SourceFile

_SERVERS = {"aiohttp", "bottle", "chainlit", "dash", "discord", "django", "fastapi", "flask", "gradio", "sanic"}
_SERVERS |= {"socketserver", "starlette", "streamlit", "telegram", "tornado", "uvicorn"}
_SINGLE = re.compile(r"\.(randint|randrange|getrandbits|integers|random|rand|uniform|randbytes|bytes)$")
_OF_CHARACTERS = re.compile(r"ascii_|digits|ALPHABET|alphabet|letters|LETTERS|[\"']\w{8,}[\"']")
_PICK = re.compile(r"\bchoice\((\d|range\()")
_RUN_NAME = re.compile(
    r"(run|job|exp|experiment|log|save|out|output|checkpoint|ckpt|result|work)s?_?(id|name|dir|path|folder)$", re.I
)
_CREATES = re.compile(r"(^|\.)(\w*(make|mk|create)_?(dir|folder)\w*|save\w*|write_\w+|to_[a-z]+|imwrite|\w+Writer)$")
_PASSES_ON = re.compile(r"(^|\.)(int|abs|round|item|Path|zfill|lower|upper|strip|replace|resolve|abspath)$")
_SPELLS = re.compile(r"(^|\.)(str|hex|format|join)$")
_VARIES_ANYWAY = re.compile(r"time|now\(|uuid|stamp|date")
_WRITES = re.compile(r"save|dump|write|to_csv")
_INSERTS = re.compile(r"""\.execute(many)?\(\s*f?["']+\s*insert +into\b""", re.I)
_STEPS = 200
_APART = "Names, ids and pauses take their numbers from a generator of their own, so they go on varying."


def must_vary(facts: Facts, run: Run) -> str:
    """Why runs of this entry point should not come to repeat, or the empty string."""
    assert run.entry is not None
    draws = [draw for draw in facts.draws(run) if draw.status.kind not in (SEEDED, UNKNOWN)]
    files = list(dict.fromkeys((run.entry.file, *(draw.effect.site.file for draw in draws))))
    for node in facts.program.modules.outline(run.entry.file).imports:
        module = node.names[0].name if isinstance(node, ast.Import) else node.module or ""
        if module.partition(".")[0] in _SERVERS or module == "http.server":
            return f"the program serves requests with `{module}`, and would repeat its responses after each restart"
    for site, callers in dict(_origins(facts, run, draws)).items():
        if output := _Naming(facts, run).follow(site, callers, False):
            return f"`{site.text}` names what {output.place} writes, so each run would overwrite the last"
    trains = bool(run.trace.marks("gradient"))
    for file in files:
        if place := _tops_up(file, trains=trains):
            return f"{place} adds to the output of earlier runs, and would add the same again"
    return ""


def with_ids_set_apart(facts: Facts, run: Run, fix: Fix) -> Fix:
    """Ids and pauses that share a global stream with the results move to a generator of their own, in any file."""
    draws = [d for d in facts.draws(run) if d.effect.direct and d.stream and d.status.kind not in (SEEDED, UNKNOWN)]
    text = " ".join(text for edit in fix.edits for text in texts_of(edit))
    # A seed that becomes a number may wake a seed call that was skipped.
    seeds_any = re.search(r"seed\w*\0\(", text) or any(
        getattr(edit, "code", "").strip('"').isdigit() for edit in fix.edits
    )
    results = [draw for draw in draws if not facts.is_incidental(draw)]
    pinned = {draw.stream for draw in results if draw.stream and draw.stream.name}
    sites, edits = {draw.effect.site for draw in results}, dict[SourceFile, list[Edit]]()
    for draw in {draw.effect.site: draw for draw in draws if draw.effect.site not in sites}.values():
        site, stream = draw.effect.site, draw.effect.stream
        if draw.stream in pinned or (stream.name and seeds_any):
            module, _, method = draw.effect.name.rpartition(".")
            if not (stream.unseeded and isinstance(site.node, ast.Call) and module.endswith("random")):
                return replace(fix, risk=f"the id or pause drawn at {site.place} would repeat too")
            edits.setdefault(site.file, []).append(
                Replace(site.at(site.node.func), code(f"{stream.unseeded}.{method}"))
            )
    if not edits:
        return fix
    own = edits.pop(fix.edits[0].site.file, [])
    others = (Fix("Draw ids from a generator of their own", tuple(found)) for found in edits.values())
    return replace(fix, edits=(*fix.edits, *own), needs=(*fix.needs, *others), note=f"{fix.note}\n{_APART}")


def _origins(facts: Facts, run: Run, draws: list[Visit[Draw]]) -> Iterator[tuple[Site, tuple[Site, ...]]]:
    """The single numbers and strings that vary now, and that a fix would pin."""
    for draw in draws:
        site, name = draw.effect.site, draw.effect.name
        if draw.effect.direct and (_SINGLE.search(name) or _OF_CHARACTERS.search(site.text) or _PICK.search(site.text)):
            if not (draw.effect.stream.name and facts.is_incidental(draw)):
                yield site, tuple(frame.site for frame in draw.context.stack if isinstance(frame, Call))
    for seed in run.trace.of(Seed):
        if seed.effect.source and (entropy := entropy_in(seed.effect.source)):
            yield entropy.site, ()


class _Naming:
    """Follows a value to any one use that names an output."""

    def __init__(self, facts: Facts, run: Run) -> None:
        self._facts = facts
        self._run = run
        self._seen: set[tuple[ast.AST, bool]] = set()

    def follow(self, site: Site, callers: tuple[Site, ...], is_text: bool) -> Site | None:
        node, parent = site.node, site.parent
        if (node, is_text) in self._seen or len(self._seen) > _STEPS:
            return None
        self._seen.add((node, is_text))

        def onward(next_node: Located, spells: bool = False) -> Site | None:
            others = site.at(next_node).text.replace(site.text, "")
            if (spells or is_text) and _VARIES_ANYWAY.search(others):
                return None
            return self.follow(site.at(next_node), callers, is_text or spells)

        match parent:
            case ast.JoinedStr():
                return onward(parent, True)
            case ast.BinOp(left):
                return onward(parent, isinstance(getattr(left, "value", None), str))
            case ast.FormattedValue() | ast.Starred() | ast.Tuple() | ast.BoolOp() | ast.IfExp() | ast.UnaryOp():
                return onward(parent)
            case ast.Attribute() | ast.Subscript(_) | ast.ListComp() | ast.GeneratorExp() | ast.List():
                return None if node is getattr(parent, "slice", None) else onward(parent)
            case ast.keyword(name):
                call = site.file.parent(parent)
                callee = dotted(getattr(call, "func", parent))
                if isinstance(call, ast.Call) and callee.endswith(".format"):
                    return onward(call, True)
                is_named = _RUN_NAME.search(name or "") or (name in ("name", "id") and callee.endswith(".init"))
                return site if is_named else None
            case ast.Call(callee):
                name = dotted(callee)
                if is_text and (_CREATES.search(name) or _mode_of(parent).startswith(("w", "x", "a"))):
                    return site
                return (
                    onward(parent, bool(_SPELLS.search(name)))
                    if _SPELLS.search(name) or _PASSES_ON.search(name)
                    else None
                )
            case ast.Assign([target, *_]) | ast.AugAssign(target) | ast.AnnAssign(target):
                if is_text and _RUN_NAME.search(dotted(target)):
                    return site
                return next(
                    filter(None, (self.follow(use, callers, is_text) for use in self._uses(site.at(target)))), None
                )
            case ast.Return() if callers:
                return self.follow(callers[-1], callers[:-1], is_text)
        return None

    def _uses(self, target: Site) -> Iterator[Site]:
        if isinstance(target.node, ast.Name):
            yield from map(target.at, uses_of(target.file, target.node)[:_STEPS])
        elif isinstance(target.node, ast.Attribute):
            name = target.node.attr
            is_own, use = dotted(target.node).startswith("self."), re.compile(rf"\.{name}")
            for file in [target.file] if is_own else self._facts.files_with(self._run, use):
                nodes = (n for n in file.nodes_near(f".{name}") if isinstance(n, ast.Attribute) and n.attr == name)
                yield from (Site(file, node) for node in nodes if isinstance(node.ctx, ast.Load))
        elif isinstance(target.node, ast.Subscript):
            items = (n for n in target.file.nodes_near(target.text) if isinstance(n, ast.Subscript))
            yield from (use for use in map(target.at, items) if use.text == target.text)


def _mode_of(call: ast.Call) -> str:
    """The mode in which a call opens a file. Empty for any other call."""
    name = dotted(call.func)
    modes = [keyword.value for keyword in call.keywords if keyword.arg == "mode"]
    if name.rpartition(".")[2] == "open":
        modes += call.args[1:2] or (call.args if name != "open" else [])
    elif not name.endswith((".to_csv", ".to_json")):
        return ""
    text = getattr(modes[0], "value", "") if modes else ""
    return text if isinstance(text, str) and re.fullmatch(r"[rwxabt+]+", text) else "r" * name.endswith("open")


def _tops_up(file: SourceFile, *, trains: bool) -> str:
    """Where a file appends to earlier output, or reads it and writes it back. A log or a checkpoint is neither."""
    if not trains and (insert := _INSERTS.search(file.text)):
        return file.place(file.text.count("\n", 0, insert.start()) + 1)
    read: set[str] = set()
    calls = [node for node in file.nodes_near("open", "load", "save", "_csv", "_text") if isinstance(node, ast.Call)]
    for call in sorted(calls, key=lambda call: call.lineno):
        site, method, mode = Site(file, call), dotted(call.func).rpartition(".")[2], _mode_of(call)
        is_of_path = isinstance(call.func, ast.Attribute) and method in ("read_text", "write_text", "open")
        subjects = [getattr(call.func, "value", call)] if is_of_path and len(call.args) < 2 else call.args
        path = ast.unparse(subjects[0]) if subjects else ""
        in_loop = any(isinstance(node, ast.For | ast.While) for node in file.ancestors(call))
        if mode.startswith("a") and not re.search(r"log|hist", site.statement.text.partition("\n")[0], re.I):
            if not trains or (not in_loop and re.search(r"result|score", site.text, re.I)):
                return site.place
        elif trains or not path:
            continue
        elif mode.startswith("r") or method in ("load", "loadtxt", "read_csv", "read_text"):
            if _is_resumed(site):
                read.add(path)
        elif path in read and (mode.startswith("w") or method in ("save", "savetxt", "to_csv", "write_text")):
            return site.place
    return ""


def _is_resumed(read: Site) -> bool:
    """Whether a file is read only if it is there, and the program then goes on as it would without it."""
    for node in read.file.ancestors(read.node):
        is_tested = isinstance(node, ast.If) and re.search(r"exists|is_?file", ast.unparse(node.test))
        if is_tested or isinstance(node, ast.Try | ast.IfExp):
            inside = list(ast.walk(node))
            writes = any(isinstance(n, ast.Call) and _WRITES.search(dotted(n.func)) for n in inside)
            return not (writes or any(isinstance(n, ast.Return) for n in inside))
    return False
