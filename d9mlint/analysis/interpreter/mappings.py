"""Dicts that hold settings, and the objects that stand for them.

Every dict gives its entries as attributes too, which is all that `EasyDict` and its many kin add. A loop that copies
settings is followed key by key, so that home-made wrappers and merges need no model.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.names import A_SEED, SEED, SEEDING, dotted
from d9mlint.analysis.values import (
    ABSENT,
    BASE,
    ITEM,
    NONE,
    OPEN,
    UNKNOWN,
    VALUE,
    Class,
    Const,
    Data,
    Function,
    Instance,
    Items,
    Option,
    Ref,
    Union,
    Value,
    is_none,
    is_setting,
    join,
    kind_of,
    present,
    spread,
)
from d9mlint.source.entries import KeyPath
from d9mlint.source.files import Site

if TYPE_CHECKING:
    from d9mlint.analysis.settings.nodes import Node

ORIGIN, OWNER, ROWS = "<origin>", "<owner>", "<rows>"
# In the slot `OPEN` of parsed options: a library may have added some, but they override nothing.
UNDECLARED = Data(pattern="<undeclared>")
MOST_STEPS = 3000  # For one entry point.
DOTTED = (
    *("addict.Dict", "attrdict.AttrDict", "box.Box", "dotmap.DotMap", "easydict.EasyDict", "munch.Munch"),
    *("ml_collections.ConfigDict", "ml_collections.config_dict.ConfigDict", "ml_collections.FrozenConfigDict"),
    *("omegaconf.DictConfig", "yacs.config.CfgNode", "fvcore.common.config.CfgNode", "detectron2.config.CfgNode"),
)
_DICTS = ("builtins.dict", "collections.OrderedDict", "collections.UserDict", *DOTTED)
_MAPPING = re.compile(r"dict|mapping|cfgnode|munch|box$", re.IGNORECASE)
_STORES = ("setattr", "__setattr__", "__setitem__", "setdefault", "update", "add_argument", "set_defaults")
_SWITCH = re.compile(f"{SEEDING.pattern}|benchmark", re.IGNORECASE)
_INCLUDES = re.compile(r"base|default|extend|import|include|inherit|parent", re.IGNORECASE)
_DEEPEST, _LONGEST_HELPER = 8, 30


@dataclass(eq=False, slots=True)
class Origin(Value):
    """Where a mapping is written, unless it stands for those of several files.

    `others` gives the whole settings as a plain run has them, and under each choice that a command line can make.
    """

    site: Site | None = None
    path: KeyPath = ()
    is_soft: bool = False  # Its values can be overridden.
    others: Callable[[], Sequence[Node]] | None = None
    nodes: Sequence[Node] = ()  # The mapping in each of those files.


def setting(key: str, value: object, site: Site | None, *, soft: bool) -> Const:
    """A value that a command line may override is an option. A switch counts as it is set all the same."""
    if type(value) is bool and _SWITCH.search(key):
        return Const(value, site)
    if site is None:
        return Const(value, None, soft)
    if _names_file(Const(value)):
        return Const(value, site)  # An include is followed as it is written.
    return Const(value, site, soft, _option(key, site) if soft or SEED.search(key) else None)


@lru_cache(maxsize=4096)
def _option(key: str, site: Site) -> Option:
    """One for each place, so that two loads of a file give the same values."""
    return Option(key, site)


def mapping_of(value: Value | None) -> Items | None:
    """The dict that a value is, or that an object of a subclass holds."""
    value = value.slots.get(BASE) if type(value) is Instance else value
    return value if type(value) is Items and value.kind == "dict" else None


def origin_of(value: Value) -> Origin | None:
    mapping = mapping_of(value)
    found = spread(mapping.slots.get(ORIGIN, NONE)) if mapping else ()
    return next((origin for origin in found if type(origin) is Origin), None)


def holds_settings(value: Value) -> bool:
    return any(origin_of(option) for option in spread(value))


def is_dict_class(cls: Class) -> bool:
    return any(base in _DICTS for base in cls.foreign)


def takes_attributes(value: Value) -> Items | None:
    """The dict in which an assignment to one of the value's attributes ends up."""
    if type(value) is Instance and not (value.cls.find("__setattr__") or value.slots.get("__dict__") is value):
        return mapping_of(value) if any(base in DOTTED for base in value.cls.foreign) else None
    return mapping_of(value)


def attribute(value: Value, name: str) -> Value | None:
    mapping = mapping_of(value)
    found = present(mapping.slots.get((name,), ABSENT)) if mapping else None
    return found if found and spread(found) else None


def view_of(owner: Instance) -> Items:
    """`vars(owner)`, whose changes reach the object."""
    made = Items("dict")
    made.slots.update({(name,): value for name, value in owner.slots.items() if type(name) is str and name[:1] != "<"})
    made.slots[OWNER] = owner
    if OPEN in owner.slots:
        made.slots.update({OPEN: owner.slots[OPEN], ITEM: UNKNOWN, VALUE: UNKNOWN})
    if owner.slots.get(OPEN) is UNDECLARED or any(map(is_setting, owner.slots.values())):
        made.slots[ORIGIN] = Origin()
    return made


def is_open(mapping: Items) -> bool:
    """Whether it may hold keys that override known ones."""
    return (OPEN in mapping.slots or ITEM in mapping.slots) and mapping.slots.get(OPEN) is not UNDECLARED


def missing_seed(vm: Machine, value: Value, key: Value) -> Const | None:
    """The None that stands for a seed which the file leaves out. A fix adds it there."""
    mapping, origin = mapping_of(value), origin_of(value)
    if not (mapping and origin and type(key) is Const and A_SEED.search(str(key.value))) or is_open(mapping):
        return None
    found = spread(mapping.slots.get((key.value,), ABSENT))
    if ABSENT not in found or any(map(is_none, found)):  # A null seed is reported first.
        return None
    sites = [origin.site] if origin.site and len(found) == 1 else _lacking(origin.nodes, key.value)
    if not sites:
        return None
    vm.alike[sites[0].node] = sites[1:]
    return Const(None, None, True, Option(key.value, sites[0], key.value))


def _lacking(nodes: Sequence[Node], key: object) -> list[Site]:
    """The files without a key. One that shares little with those that have it is for something else."""
    having = [node.children.keys() - {key} for node in nodes if key in node.children]
    without = [node for node in nodes if key not in node.children]
    return [node.site for node in without if any(2 * len(keys & node.children.keys()) >= len(keys) for keys in having)]


def contains(vm: Machine, value: Value, key: Value) -> Const | None:
    """`key in value`, where settings decide it."""
    mapping = mapping_of(value)
    if mapping is None or type(key) is not Const or not (vm.now.unrolling or origin_of(value)):
        return None
    found = mapping.slots.get((key.value,), ABSENT)
    if ABSENT not in spread(found):
        return Const(True)
    if missing := missing_seed(vm, value, key):
        return missing.derive(False)
    return Const(False, soft=_may_be_added(vm, value, key)) if found is ABSENT and not is_open(mapping) else None


def default_for(vm: Machine, value: Value, key: Value, default: Value) -> Value:
    """What `get` gives where the key is missing."""
    if type(default) is Const and type(key) is Const and _may_be_added(vm, value, key):
        return setting(str(key.value), default.value, default.site, soft=True)
    return default


def _may_be_added(vm: Machine, value: Value, key: Const) -> bool:
    """By a command line, or by a file of the user's own. One that includes others is taken as it is."""
    origin = origin_of(value)
    return bool(origin and origin.is_soft) and not (vm.now.unrolling or _INCLUDES.search(str(key.value)))


def is_instance(vm: Machine, value: Value, classes: Sequence[Value]) -> bool | None:
    """What a walk over settings asks of each value."""
    if not (vm.now.unrolling or is_setting(value) or holds_settings(value)):
        return None
    answers = {_is_one_of(vm, option, classes) for option in spread(value)}
    return answers.pop() if len(answers) == 1 else None


def type_of(vm: Machine, value: Value) -> Value:
    """For a walk over settings that asks `type(value) is dict`."""
    kind = kind_of(value) if vm.now.unrolling else ""
    return (
        vm.ref(f"builtins.{kind}") if kind in ("dict", "list", "str", "int", "float", "bool", "NoneType") else UNKNOWN
    )


def _is_one_of(vm: Machine, value: Value, classes: Sequence[Value]) -> bool | None:
    if not all(isinstance(cls, Ref | Class) for cls in classes):
        return None
    names = [cls.name.rpartition(".")[2] for cls in classes if type(cls) is Ref]
    if type(value) is Instance and any(cls in value.cls.lineage for cls in classes):
        return True
    if mapping_of(value):
        return any(map(_MAPPING.search, names))
    if type(value) is Items:
        return any(name in (value.kind, "Sequence", "Iterable", "ListConfig") for name in names)
    kind = type(value.value).__name__ if type(value) is Const else value.kind if type(value) is Data else ""
    plain = ("list", "tuple", "set", "ListConfig", *(["str"] if vm.now.unrolling else []))
    is_plain = all(_MAPPING.search(name) or name in plain for name in names)
    return True if kind in names else False if kind and is_plain else None


def with_rows(mapping: Items, view: str, made: Items) -> Items:
    """The result of `keys()` or `items()`, with each entry kept apart for a loop that may follow them."""
    if view in ("keys", "items") and not is_open(mapping) and _has_settings(mapping):
        made.slots[ROWS] = Rows(mapping.entries, has_values=view == "items")
    return made


def _has_settings(mapping: Items) -> bool:
    """Also true of a dict into which some were copied, such as `**kwargs`."""
    return ORIGIN in mapping.slots or any(
        is_setting(value) or holds_settings(value) for value in mapping.slots.values()
    )


@dataclass(eq=False, slots=True)
class Rows(Value):
    entries: dict[object, Value]
    has_values: bool


def steps_of(vm: Machine, source: Value, body: Sequence[ast.AST] = ()) -> list[tuple[Value, bool]] | None:
    """Each item of a loop over settings, and whether it is surely there. None if the body copies nothing."""
    found = [_rows_of(option) for option in spread(source) if not (is_none(option) or _is_empty(option))]
    tables = [rows for rows in found if rows]
    if not tables or len(tables) < len(found) or (body and not _copies(vm, body)):
        return None
    keys = dict.fromkeys(key for rows in tables for key, value in rows.entries.items() if value is not ABSENT)
    if vm.now.steps + len(keys) > MOST_STEPS:
        return None
    vm.now.steps += len(keys)
    steps: list[tuple[Value, bool]] = []
    for key in keys:
        value = tables[0].entries[key] if len(tables) == 1 else join(rows.entries.get(key, ABSENT) for rows in tables)
        item = Items.of("tuple", (Const(key), present(value))) if tables[0].has_values else Const(key)
        steps.append((item, ABSENT not in spread(value) or not _SWITCH.search(str(key))))
    return steps


def _rows_of(value: Value) -> Rows | None:
    if mapping := mapping_of(value):
        value = with_rows(mapping, "keys", Items("list"))
    rows = value.slots.get(ROWS) if type(value) is Items else None
    return rows if type(rows) is Rows else None


def _is_empty(value: Value) -> bool:
    return type(value) is Items and not (value.slots or value.literal)


def _copies(vm: Machine, body: Sequence[ast.AST]) -> bool:
    own = vm.frame.function.name if vm.frame.function else None
    for node in (node for statement in body for node in ast.walk(statement)):
        if type(node) is ast.Subscript and type(node.ctx) is ast.Store:
            return True
        if type(node) is ast.Call and dotted(node.func).rpartition(".")[2] in (*_STORES, own):
            return True
    return False


def walks_settings(vm: Machine, function: Function, given: Sequence[Value]) -> bool:
    """Whether a call must be read for these very arguments: it goes down a tree of settings, or to an included file."""
    now, node = vm.now, function.node
    if not (now.unrolling or function in vm.active) or now.steps >= MOST_STEPS:
        return False
    descends = any(map(holds_settings, given)) or (
        now.unrolling and any(map(is_setting, given)) and function.owner is not None
    )
    descends = descends or any(_names_file(o) for value in given for o in spread(value))
    is_helper = now.unrolling and (node.end_lineno or 0) - node.lineno < _LONGEST_HELPER
    if vm.active.count(function) >= (_DEEPEST if descends else is_helper):
        return False
    now.steps += 1 if now.unrolling else MOST_STEPS // 50
    return True


def _names_file(value: Value) -> bool:
    if type(value) is Data:
        return value.path is not None and not value.path.pattern.endswith("*")
    return type(value) is Const and str(value.value).endswith((".yaml", ".yml", ".json", ".toml"))


def copied(value: Value, depth: int = 0) -> Value:
    """With each dict in it made anew, as settings."""
    if type(value) is Union:
        return Union(tuple(copied(option, depth) for option in value.options))
    if type(value) is not Items or value.kind != "dict" or depth > _DEEPEST:
        return value
    made = Items("dict")
    made.slots = {key: copied(slot, depth + 1) for key, slot in value.slots.items()}
    made.slots.pop(OWNER, None)
    made.slots.setdefault(ORIGIN, Origin())
    return made
