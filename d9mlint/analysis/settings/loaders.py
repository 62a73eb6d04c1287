"""The loaders of YAML, JSON and TOML, and the libraries that wrap and merge what they give."""

import re
from collections.abc import Iterable, Sequence

from d9mlint.analysis.doubts import Reason
from d9mlint.analysis.effects import Doubt
from d9mlint.analysis.interpreter import attributes, calls, mappings, sequences
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.interpreter.mappings import ORIGIN, Origin
from d9mlint.analysis.models.registry import Invocation, model
from d9mlint.analysis.settings import candidates, interpolation, paths
from d9mlint.analysis.settings.nodes import Converter, Node
from d9mlint.analysis.values import (
    ABSENT,
    NONE,
    NOTHING,
    OPEN,
    UNKNOWN,
    VALUE,
    Arguments,
    Class,
    Const,
    Instance,
    Items,
    Spelling,
    Union,
    Value,
    is_none,
    join,
    present,
    spread,
    text_of,
)
from d9mlint.source.files import Site

YAML = ("yaml", "json")
_YAML_MODULES = ("yaml", "oyaml", "ruamel.yaml", "ruamel_yaml")
_JSON_AND_TOML = ("json", "ujson", "orjson", "simplejson", "json5", "tomllib", "tomli", "toml", "tomlkit")
_LIMITS = re.compile(r"larger than|more than")  # JSON that is past these is data.
_DEEPEST = 12


def load(vm: Machine, path: Value, formats: Sequence[str], site: Site, words: Iterable[str] = ()) -> Value:
    """What the file at a path holds. With several candidates, that is what any of them holds.

    A run for each candidate would multiply the time, so they become one dict of unions, in which the worst seed or
    switch stands for all.
    """
    if vm.now.summaries.leads:
        return UNKNOWN
    wanted = paths.spellings(path) or [Spelling("*")]
    if formats[0] == "json":  # Most JSON is data.
        wanted = [spelling for spelling in wanted if candidates.is_exact(spelling) or _is_for_settings(spelling, site)]
    elif len(wanted) > 1:
        wanted = [spelling for spelling in wanted if spelling != Spelling("*")]
    start = len(vm.out)
    files = dict.fromkeys(file for one in wanted for file in candidates.chosen(vm, one, formats, site, words))
    if files:
        is_fixed = all(candidates.is_exact(one) and not one.is_chosen for one in wanted)
        is_soft = not is_fixed or "dump" in site.file.text  # The program may write the file too.
        return Converter(vm, site, Origin(is_soft=is_soft)).value([Node(file, file.root) for file in files])
    if wanted and all(one.is_optional for one in wanted):
        return _not_given()
    if formats[0] == "json" and not any(_is_for_settings(one, site) for one in wanted):
        vm.out[start:] = [e for e in vm.out[start:] if type(e) is not Doubt or not _LIMITS.search(e.subject)]
    elif len(vm.out) == start:
        names = (one.pattern.lstrip("*/") for one in wanted if candidates.is_exact(one))
        vm.doubt(site, Reason.SETTINGS, next(names, ""))
    return UNKNOWN


def _not_given() -> Items:
    """A file that a plain run has not, and the project neither. It overrides nothing, and its values are unknown."""
    made = Items("dict")
    made.slots[VALUE] = UNKNOWN
    return made


def _is_for_settings(spelling: Spelling, site: Site) -> bool:
    name = spelling.pattern.rpartition("/")[2]
    return spelling.is_settings or bool(paths.NAMES_SETTINGS.search(f"{name} {site.statement.text.partition('=')[0]}"))


def _formats_of(name: str) -> Sequence[str]:
    return ("toml",) if "toml" in name else ("json",) if "json" in name else YAML


@model(*(f"{module}.{name}" for module in _JSON_AND_TOML for name in ("load", "loads")), "tomlkit.parse")
@model(*(f"{module}.{kind}load" for module in _YAML_MODULES for kind in ("", "safe_", "full_", "unsafe_")))
def _load(call: Invocation) -> Value:
    """These take a file or its text. Only `toml.load` takes a path too."""
    source = call.arguments.first
    if call.name != "toml.load" and text_of(source) is not None:
        return UNKNOWN
    if call.name != "toml.load" and all(s.is_settings and not s.is_open for s in paths.spellings(source)):
        return UNKNOWN if "json" in call.name else NOTHING  # The option may be the text itself, but is a path here.
    loaded = load(call.vm, source, _formats_of(call.name), call.site)
    hook = call.arguments.keywords.get("object_hook")
    return _hooked(call, hook, loaded) if hook else loaded


def _hooked(call: Invocation, hook: Value, value: Value) -> Value:
    if not (mapping := mappings.mapping_of(value)):
        return value
    mapping.slots.update({(key,): _hooked(call, hook, entry) for key, entry in mapping.entries.items()})
    with call.vm.unrolled():
        return calls.call(call.vm, hook, Arguments([mapping]), call.site)


@model("ruamel.yaml.YAML", "ruamel_yaml.YAML")
def _ruamel(call: Invocation) -> Value:
    made = Instance(Class())
    made.slots.update({"load": call.vm.ref("<load-yaml>"), OPEN: UNKNOWN})
    return made


@model("omegaconf.OmegaConf.load", "<load-yaml>", "munch.Munch.fromYAML", "box.Box.from_yaml", "box.Box.from_json")
def _load_dotted(call: Invocation) -> Value:
    """`OmegaConf.load` and the like, which take a path or a file."""
    loaded = load(call.vm, call.arguments.first, _formats_of(call.name), call.site)
    return interpolation.resolved(call.vm, loaded)


@model(*mappings.DOTTED, "munch.munchify", "munch.Munch.fromDict", "munch.DefaultMunch.fromDict")
@model(*(f"omegaconf.OmegaConf.{name}" for name in ("create", "structured", "to_container", "to_object")))
def _dotted_dict(call: Invocation) -> Value:
    """`EasyDict(settings)`, `OmegaConf.create(settings)` and the like."""
    source = _as_settings(call.vm, call.arguments.get(0) or NONE, call.site)
    if type(source) is Items and source.kind != "dict":
        return source
    made = Items("dict")
    sequences.update(call.vm, made, source)
    if not call.name.startswith(("omegaconf", "yacs")):  # Theirs are options, and no entries.
        made.slots.update({(key,): value for key, value in call.arguments.keywords.items()})
    if call.arguments.open:
        sequences.update(call.vm, made, UNKNOWN)
    result = mappings.copied(made)
    if call.name.endswith("to_object") and type(result) is Items:
        del result.slots[ORIGIN]  # It may be a dataclass, on which a fix can use no subscript.
    return interpolation.resolved(call.vm, result) if call.name.startswith("omegaconf") else result


def _as_settings(vm: Machine, value: Value, site: Site, depth: int = 0) -> Value:
    """A dataclass, or an object of one, as a dict of its fields."""
    if type(value) is Class and value.record:
        value = calls.call(vm, value, Arguments(), site)
    if type(value) is not Instance or not value.cls.record or depth > _DEEPEST:
        return value
    made = mappings.view_of(value)
    made.slots.update({(key,): _as_settings(vm, entry, site, depth + 1) for key, entry in made.entries.items()})
    return mappings.copied(made)


def merged(vm: Machine, layers: Iterable[Value], site: Site) -> Value:
    made = Items("dict")
    for layer in layers:
        merge(vm, made, _as_settings(vm, layer, site))
    soften(vm, made)
    return interpolation.resolved(vm, mappings.copied(made))


def merge(vm: Machine, target: Items, other: Value, depth: int = 0) -> None:
    """Lay one tree of settings over another, in place."""
    source = sequences.as_mapping(other)
    if mappings.is_open(source) or depth > _DEEPEST:
        _forget(vm, target)
    origin, own = mappings.origin_of(source), mappings.origin_of(target)
    if origin and (origin.site or origin.is_soft or not own):
        vm.heap.store(target, ORIGIN, origin)
    for key, value in source.entries.items() if depth <= _DEEPEST else ():
        old, new = target.slots.get((key,), ABSENT), present(value)
        inner = [mapping for option in spread(old) if (mapping := mappings.mapping_of(option))]
        if inner and any(map(mappings.mapping_of, spread(new))):
            for mapping in inner:
                merge(vm, mapping, join(filter(mappings.mapping_of, spread(new))), depth + 1)
        elif new is not interpolation.MISSING or old is ABSENT:
            vm.heap.store(target, (key,), present(mappings.copied(value), old))
            interpolation.carry(vm, source, target, key)


def _forget(vm: Machine, mapping: Items, depth: int = 0) -> None:
    for value in mapping.entries.values() if depth < _DEEPEST else ():
        if inner := mappings.mapping_of(value):
            _forget(vm, inner, depth + 1)
    attributes.forget(vm, mapping)


def soften(vm: Machine, mapping: Items, depth: int = 0) -> None:
    """Its values become defaults, which a command line may override."""
    for key, value in mapping.entries.items():
        if type(value) is Const and not value.soft:
            vm.heap.store(mapping, (key,), mappings.setting(str(key), value.value, value.site, soft=True))
        elif (inner := mappings.mapping_of(value)) and depth < _DEEPEST:
            soften(vm, inner, depth + 1)


@model("omegaconf.OmegaConf.merge", "omegaconf.OmegaConf.unsafe_merge")
def _merge(call: Invocation) -> Value:
    layers = list(call.arguments.positional)
    if type(starred := call.arguments.keywords.get("*")) is Items:
        layers.append(starred.item)  # What follows it is not known here, and is mostly the command line.
    return merged(call.vm, layers, call.site)


@model("omegaconf.OmegaConf.from_cli", "omegaconf.OmegaConf.from_dotlist")
def _no_overrides(call: Invocation) -> Value:
    """A plain run has none on its command line."""
    made, given = Items("dict"), call.arguments.first
    for text in map(text_of, given.literal or () if type(given) is Items else ()):
        if text:
            _assign(call.vm, made, text.partition("=")[0], UNKNOWN)
    return mappings.copied(made)


@model("omegaconf.OmegaConf.select")
def _select(call: Invocation) -> Value:
    root, key = call.arguments.first, text_of(call.arguments.get(1, "key"))
    if key is None:
        return UNKNOWN
    *outer, last = key.split(".")
    owner = interpolation.lookup(root, outer)
    default = call.arguments.keywords.get("default", NONE)
    return calls.call_method(call.vm, owner, "get", Arguments([Const(last), default]), call.site)


@model("omegaconf.OmegaConf.update")
def _update(call: Invocation) -> Value:
    if (root := mappings.mapping_of(call.arguments.first)) and (key := text_of(call.arguments.get(1, "key"))):
        _assign(call.vm, root, key, call.arguments.get(2, "value") or NONE)
    return NONE


def _assign(vm: Machine, mapping: Items, dotted_key: str, value: Value) -> None:
    merge(vm, mapping, nested(dotted_key.split("."), value))


def nested(keys: Sequence[str], value: Value) -> Value:
    for key in reversed(keys):
        layer = Items("dict")
        layer.slots[(key,)] = value
        value = layer
    return value


def call_method(vm: Machine, mapping: Items, name: str, arguments: Arguments, site: Site) -> Value | None:
    """What yacs, OmegaConf and their kin add to a dict."""
    if name in ("clone", "to_dict", "toDict", "to_container", "copy_and_resolve_references"):
        return mappings.copied(mapping)
    if name == "merge_from_file":
        merge(vm, mapping, _with_bases(vm, load(vm, arguments.first, YAML, site, map(str, mapping.entries)), site))
    elif name in ("merge_from_other_cfg", "merge_with", "merge_update"):
        merge(vm, mapping, arguments.first)
    elif name in ("merge_from_list", "merge_with_dotlist", "merge_with_cli", "merge_from_dict"):
        given = arguments.first.literal or () if type(arguments.first) is Items else ()
        for key, value in zip(given[::2], given[1::2], strict=False) if name == "merge_from_list" else ():
            _assign(vm, mapping, text_of(key) or "", value)
    elif name not in ("freeze", "defrost", "set_new_allowed", "lock", "unlock"):
        return None
    if name.startswith("merge"):
        soften(vm, mapping)
    return mapping


def _with_bases(vm: Machine, loaded: Value, site: Site, depth: int = 0) -> Value:
    """fvcore's and detectron2's files include another by the key `_BASE_`."""
    base = mappings.attribute(loaded, "_BASE_")
    if base is None or depth > _DEEPEST:
        return loaded
    names = Union(tuple(option for option in spread(base) if not is_none(option)))
    return merged(vm, [_with_bases(vm, load(vm, names, YAML, site), site, depth + 1), loaded], site)
