"""What a callable's source says that it draws, for one that could not be run."""

import ast
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from d9mlint.analysis.modules import statements
from d9mlint.source.files import first_row
from d9mlint.tables.index import Tables
from tools.derive.callables import SEED, USES, Public, belongs, unwrapped
from tools.derive.notes import MAKE, USE, Draw
from tools.derive.streams import ENTROPY
from tools.derive.subjects import Subject

UNCLEAR = "unclear"
_FOR_A_SEED = "seed"  # It only picks a generator, which shows a draw just in a callable that takes the seed.
_BRANCHES = (ast.If, ast.IfExp, ast.Try, ast.While, ast.Match, ast.BoolOp)
_OWN_GENERATORS = {"R": ENTROPY, "np_random": ENTROPY, "py_random": ENTROPY, "random_generator": ENTROPY}
_DRAWS = re.compile(r"rand[a-z]*|random_sample|uniform|normal|standard_normal|integers|choice|shuffle|permutation|rvs")
_DEEPEST = 6


class _Found(NamedTuple):
    stream: str
    is_later: bool  # It comes when the object that the call makes is used.
    purpose: str
    is_certain: bool


class Reader:
    """A call counts if the hand-written tables say that it draws, or if it is the library's own and its source does."""

    def __init__(self, subject: Subject, tables: Tables) -> None:
        self._subject, self._tables = subject, tables
        self._known: dict[tuple[FunctionType, type | None], set[_Found]] = {}

    def draws(self, public: Public, stages: list[str]) -> list[Draw]:
        owner = public.owner.target if public.owner and inspect.isclass(public.owner.target) else None
        found: dict[tuple[str, str], Draw] = {}
        for stream, is_later, purpose, is_certain in sorted(self._of(public.target, owner, _DEEPEST)):
            stage = USE if is_later else MAKE
            if purpose == _FOR_A_SEED and not public.seeds:
                continue
            if (stream, stage) == (ENTROPY, MAKE) and inspect.isclass(public.target) and not public.seeds:
                continue  # To make a generator is not to draw from it.
            purpose = purpose.removeprefix(_FOR_A_SEED)
            if stage in stages and (stage == MAKE or inspect.isclass(public.target)):
                name = self._subject.python_stream if stream == "random" else stream
                draw = found.setdefault((stage, name), Draw(name, stage, "source", purpose=purpose, is_certain=False))
                draw.is_certain |= is_certain
                draw.purpose = max(draw.purpose, purpose)
        return list(found.values())

    def _of(self, target: Any, owner: type | None, depth: int) -> set[_Found]:
        if not inspect.isclass(target):
            return self._of_function(unwrapped(target), owner, depth)
        way = next(
            (name for name in ("call", *USES) if callable(getattr(target, name, None)) and name in dir(target)), ""
        )
        made = self._of_function(unwrapped(target.__init__), target, depth)
        used = self._of_function(unwrapped(getattr(target, way, None)), target, depth)
        return made | {found._replace(is_later=True) for found in used if found.purpose != "weights"}

    def _of_function(self, function: Any, owner: type | None, depth: int) -> set[_Found]:
        if not (isinstance(function, FunctionType) and belongs(function, self._subject.module) and depth):
            return set()
        if (function, owner) not in self._known:
            found = self._known[function, owner] = set()
            seeded: set[str] = set()
            for call, is_certain in _calls(function):
                for draw in self._of_call(call, function, owner, depth, seeded):
                    if draw.stream not in seeded:
                        found.add(draw._replace(is_certain=draw.is_certain and is_certain))
        return self._known[function, owner]

    def _of_call(
        self, call: ast.Call, function: FunctionType, owner: type | None, depth: int, seeded: set[str]
    ) -> Iterator[_Found]:
        (root, *path), code = ast.unparse(call.func).split("."), function.__code__
        # A seed that is passed on is the caller's only if the caller takes one.
        is_open = (
            any(map(SEED.fullmatch, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])) or root == "super()"
        )
        given = (value for value in (*call.args, *(k.value for k in call.keywords)) if isinstance(value, ast.Attribute))
        is_open = is_open or any(SEED.fullmatch(value.attr) for value in given)
        is_seeded = any(SEED.fullmatch(keyword.arg or "") for keyword in call.keywords) and not is_open
        if owner and len(path) == 1 and root in ("self", "cls", "super()"):
            bases = list(owner.__mro__)
            while root == "super()" and bases and function not in map(unwrapped, vars(bases.pop(0)).values()):
                pass
            if base := next((base for base in bases if path[0] in vars(base)), None):
                if belongs(base, self._subject.module):
                    yield from self._of_function(unwrapped(vars(base)[path[0]]), owner, depth - 1)
                elif path[0] == "__init__":
                    yield from self._by_rows(_name_of(base), seeded)
            return
        callee = function.__globals__.get(root)
        name = ".".join((callee.__name__, *path)) if isinstance(callee, ModuleType) else ""
        for part in path:
            holder, callee = callee, None
            with suppress(Exception):  # A module may import the name only now, and fail.
                callee = getattr(holder, part) if isinstance(holder, ModuleType | type) else None
        if is_seeded:
            return
        name = name or (_name_of(callee) if callee is not None else f"?.{path[-1]}" if path else "")
        if name.endswith(("check_random_state", "create_py_random_state", "create_random_state", "get_random_state")):
            yield _Found("random" if "py_" in name else "numpy", False, _FOR_A_SEED, False)
        elif rows := list(self._by_rows(name, seeded, has_seed=bool(call.args) and not is_open)):
            yield from rows
        elif callee is not None:
            yield from self._of(callee, None, depth - 1)
        elif path and _DRAWS.fullmatch(path[-1]) and (kept_in := [root, *path][-2].lstrip("_")):
            if kept_in in _OWN_GENERATORS or (len(path) > 1 and SEED.fullmatch(kept_in)):
                yield _Found(_OWN_GENERATORS.get(kept_in, UNCLEAR), False, "", True)

    def _by_rows(self, name: str, seeded: set[str], has_seed: bool = False) -> Iterator[_Found]:
        for row in self._tables.rows(self._tables.canonical(name)):
            seeded.update(row.seeds)
            if row.generator is True and row.mistaken_for and not has_seed:
                yield _Found(ENTROPY, False, "", True)
            elif row.draws not in ("", "self") and row.purpose != "state" and not (row.when and name.startswith("?")):
                yield _Found(row.draws, row.at == "use", row.purpose, not row.when)


def _name_of(target: Any) -> str:
    holder = type(getattr(target, "__self__", None)).__module__
    module = holder if holder == "random" else getattr(target, "__module__", "")
    return f"{module}.{getattr(target, '__name__', '')}"


@cache
def _definitions(file: str) -> dict[int, ast.FunctionDef]:
    """By the row that each starts on, its decorators included."""
    nodes = (node for node in statements(ast.parse(Path(file).read_bytes()).body) if isinstance(node, ast.FunctionDef))
    return {first_row(node): node for node in nodes}


@cache
def _calls(function: FunctionType) -> list[tuple[ast.Call, bool]]:
    """Each call in a function, and whether every path makes it."""
    found: list[tuple[ast.Call, bool]] = []

    def visit(node: ast.AST, is_certain: bool) -> None:
        if isinstance(node, ast.Compare) and ast.unparse(node.comparators[0]) == "self.p":
            return  # Whether a transform applies at all is in doubt only for some `p`.
        if isinstance(node, ast.Call):
            found.append((node, is_certain))
        for child in ast.iter_child_nodes(node):
            visit(child, is_certain and not isinstance(node, _BRANCHES))

    with suppress(OSError, SyntaxError, KeyError):
        definition = _definitions(function.__code__.co_filename)[function.__code__.co_firstlineno]
        may_have_left = False
        for statement in definition.body:
            visit(statement, not may_have_left)
            may_have_left |= any(isinstance(node, ast.Return) for node in statements([statement]))
    return found
