"""Matching a call's arguments to a table's row, and deciding the row's `when`."""

import ast
import itertools
import operator
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache
from typing import Any

from d9mlint.analysis.names import SEED
from d9mlint.analysis.values import (
    ABSENT,
    ITEM,
    NONE,
    OPEN,
    TENSORS,
    UNKNOWN,
    Arguments,
    Const,
    Data,
    Items,
    Method,
    Ref,
    Thing,
    Value,
    is_none,
    kind_of,
    present,
    rank_of,
    spread,
)
from d9mlint.tables.schema import Row

COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, group: item in group,
    ast.NotIn: lambda item, group: item not in group,
}
CONFIGURED = "<configured>"


class Verdict(Enum):
    NEVER = 0
    UNKNOWN = 1
    SOMETIMES = 2
    ALWAYS = 3

    @property
    def possible(self) -> bool:
        """Known to hold on some path."""
        return self.value >= 2


class Bound:
    """The arguments of one call, by the names that a row gives them."""

    __slots__ = ("arguments", "receiver", "row")

    def __init__(self, row: Row, arguments: Arguments, receiver: Value | None) -> None:
        self.row = row
        self.arguments = arguments
        self.receiver = receiver

    def given(self, name: str) -> Value | None:
        """The argument as passed. One that may hide in an unknown `**kwargs` is unknown."""
        row, arguments = self.row, self.arguments
        value = arguments.get(row.positional.index(name) if name in row.positional else None, name)
        if value is None and row.signature.vararg and row.signature.vararg.arg == name:
            rest = arguments.positional[len(row.positional) :]
            value = UNKNOWN if arguments.open else rest[0] if len(rest) == 1 else Items.of("tuple", rest)
        if value is None and arguments.open:
            only_starred = arguments.node is not None and all(keyword.arg for keyword in arguments.node.keywords)
            return None if only_starred and name not in row.positional else UNKNOWN
        return value

    def get(self, name: str) -> Value:
        if name == "self":
            return self.receiver or UNKNOWN
        value = self.given(name)
        if value is not None and ABSENT not in spread(value):
            return value
        return present(value or ABSENT, self._default(name))

    def seed(self) -> Value | None:
        passed = [value for name in self.row.seed if (value := self.given(name)) is not None]
        given = min(passed, key=is_none, default=None)
        if given is None and self.row.draws and type(self.receiver) is Thing:
            return self.receiver.slots.get("random_state")  # SciPy's frozen distributions keep theirs there.
        return given

    def deciding(self) -> list[Value]:
        """The arguments that the row's `when` reads."""
        return [self.get(name) for name in _names(self.row.condition)]

    def unread(self) -> list[str]:
        """The options in the row's `when` of which nothing is known."""
        return [name for name in _option_names(self.row.condition) if any(map(_is_unread, spread(self.get(name))))]

    def is_spelled(self, name: str) -> bool:
        """Whether the call is seen to pass a parameter, as against possibly in an unknown `**kwargs`."""
        position = self.row.positional.index(name) if name in self.row.positional else None
        return self.arguments.get(position, name) is not None

    def likely_verdict(self) -> Verdict:
        """With each option but a seed at its default. What is passed in place of a None is taken not to be one."""
        defaults = {name: self._default(name) for name in self.unread() if name in self.row.defaults}
        defaults = {name: value for name, value in defaults.items() if not SEED.search(name)}
        return self.verdict({k: v for k, v in defaults.items() if not (is_none(v) and self.is_spelled(k))})

    def verdict(self, assumed: Mapping[str, Value] = {}) -> Verdict:
        if not self.row.when:
            return Verdict.ALWAYS
        names = _names(self.row.condition)
        options = (map(self._spelled_out, _options(assumed.get(name) or self.get(name))) for name in names)
        choices = itertools.islice(itertools.product(*options), 64)
        results = {_truth(_evaluate(self.row.condition, dict(zip(names, c, strict=True)))) for c in choices}
        if True in results:
            return Verdict.ALWAYS if len(results) == 1 else Verdict.SOMETIMES
        return Verdict.UNKNOWN if None in results else Verdict.NEVER

    def _spelled_out(self, value: Value) -> Value:
        constants = self.row.library.constants
        return Const(constants[value.name]) if type(value) is Ref and value.name in constants else value

    def _default(self, name: str) -> Value:
        if name in self.row.defaults:
            try:
                return Const(ast.literal_eval(self.row.defaults[name]))
            except ValueError:
                return UNKNOWN
        if name in self.row.positional:
            return UNKNOWN
        if isinstance(self.receiver, Thing) and self.receiver.rows:
            made_by = max(self.receiver.rows, key=lambda row: name in row.positional or name in row.defaults)
            return Bound(made_by, constructor_arguments(self.receiver), None).get(name)
        return NONE


def constructor_arguments(thing: Thing) -> Arguments:
    """What the object was made with, and any `set_params` since."""
    later = thing.slots.get(CONFIGURED)
    if later is None:
        return thing.arguments
    first = thing.arguments
    if not isinstance(later, Items):
        return Arguments(first.positional, {}, True)
    return Arguments(first.positional, first.keywords | later.entries, first.open)


@cache
def _names(condition: ast.expr) -> tuple[str, ...]:
    found = (node.id for node in ast.walk(condition) if isinstance(node, ast.Name))
    return tuple(name for name in dict.fromkeys(found) if name not in ("rank", "sparse", "tracked", "type"))


@cache
def _option_names(condition: ast.expr) -> tuple[str, ...]:
    """Those that are compared or tested, as against the tensors whose rank or kind is asked."""
    calls = (node for node in ast.walk(condition) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name))
    tensors = {argument.id for call in calls for argument in call.args if isinstance(argument, ast.Name)}
    return tuple(name for name in _names(condition) if name not in tensors)


def _is_unread(value: Value) -> bool:
    return type(value) is Method or (type(value) is Data and value.kind in ("", "str", "bool"))


def _options(value: Value) -> tuple[Value, ...]:
    """A tensor's rank counts only if every path agrees on it: code that reshapes by rank has a path for each."""
    options = spread(value)
    if len(options) > 1 and any(rank_of(option) for option in options):
        return (Data(kind_of(value), rank_of(value)),)
    return options or (UNKNOWN,)


def _concrete(value: Value) -> Any:
    """The Python value where it is known, else the abstract one."""
    if isinstance(value, Const):
        return value.value
    if isinstance(value, Items) and value.kind in ("list", "tuple") and value.exact is not None:
        items = tuple(map(_concrete, value.exact[:8]))
        return value if any(isinstance(item, Value) for item in items) else items
    return value


def _entry(mapping: Value, key: object) -> Any:
    """A dict's value under a key, as `get` gives it."""
    if type(mapping) is not Items or mapping.kind != "dict":
        return UNKNOWN
    found = mapping.entries.get(key, UNKNOWN if OPEN in mapping.slots or ITEM in mapping.slots else NONE)
    return found.value if type(found) is Const else UNKNOWN


def _truth(value: Any) -> bool | None:
    if isinstance(value, Value):
        return None if isinstance(value, Data | Items | Method) else True
    return bool(value)


def _evaluate(node: ast.expr, names: dict[str, Value]) -> Any:
    match node:
        case ast.Name(name):
            return _concrete(names.get(name, UNKNOWN))
        case ast.UnaryOp(ast.Not(), operand):
            truth = _truth(_evaluate(operand, names))
            return UNKNOWN if truth is None else not truth
        case ast.BoolOp(op, operands):
            truths = [_truth(_evaluate(operand, names)) for operand in operands]
            decisive = isinstance(op, ast.Or)
            return decisive if decisive in truths else UNKNOWN if None in truths else not decisive
        case ast.Compare(left, [op], [right]):
            return _compare(op, _evaluate(left, names), _evaluate(right, names))
        case ast.Call(ast.Name("rank"), [ast.Name(name)]):
            rank = rank_of(names[name])
            return UNKNOWN if rank is None else rank
        case ast.Call(ast.Name("sparse"), [ast.Name(name)]):
            return kind_of(names[name]) == "sparse" or UNKNOWN
        case ast.Call(ast.Name("tracked"), [ast.Name(name)]):
            return kind_of(names[name]) in ("activation", "parameter") or UNKNOWN
        case ast.Call(ast.Name("type"), [ast.Name(name)]):
            value = names[name]
            if type(value) is Const:
                return type(value.value).__name__
            return value.type if type(value) is Thing else kind_of(value) or UNKNOWN
        case ast.Call(ast.Attribute(subject, "startswith"), [prefix]):
            text = _evaluate(subject, names)
            return text.startswith(_evaluate(prefix, names)) if isinstance(text, str) else UNKNOWN
        case ast.Subscript(ast.Name(name), ast.Constant(key)):
            return _entry(names[name], key)
        case ast.Tuple(items) | ast.List(items):
            return tuple(_evaluate(item, names) for item in items)
    try:
        return ast.literal_eval(node)
    except ValueError:
        return UNKNOWN


def _compare(op: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(right, Value) or (isinstance(left, Value) and not _cannot_equal(left, right, op)):
        return UNKNOWN
    try:
        return COMPARISONS[type(op)](left, right)
    except TypeError:
        return False


def _cannot_equal(left: Value, right: Any, op: ast.cmpop) -> bool:
    if isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE) or isinstance(left, Method):
        return False
    if isinstance(left, Data):
        return left.kind in TENSORS or (bool(left.kind) and right is None)
    return not isinstance(left, Items) or right is None
