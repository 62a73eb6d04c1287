"""Hydra: the settings that a program's main function gets, and the objects that they describe."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from os.path import normpath, split
from pathlib import Path

from d9mlint.analysis.doubts import Reason
from d9mlint.analysis.effects import Mark
from d9mlint.analysis.interpreter import mappings, variables
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.interpreter.mappings import Origin
from d9mlint.analysis.models.registry import Invocation, model
from d9mlint.analysis.names import dotted
from d9mlint.analysis.settings import candidates, interpolation, loaders, targets
from d9mlint.analysis.settings.defaults import Composition, Folder
from d9mlint.analysis.settings.nodes import Converter, Node
from d9mlint.analysis.values import (
    ABSENT,
    NONE,
    UNKNOWN,
    Arguments,
    Const,
    Items,
    Partial,
    Thing,
    Union,
    Value,
    join,
    spread,
    text_of,
)
from d9mlint.source.documents import Document
from d9mlint.source.errors import InputError
from d9mlint.source.files import Site

_FOLDER, _ROOT, _STORED = "<config-path>", "<config>", "<stored>"
_STORE = "hydra.core.config_store.ConfigStore"
_MOST_CHOICES, _MOST_VARIANTS = 200, 12
_DEVICE_KEYS = ("accelerator", "device", "gpus", "benchmark", "deterministic")


@model("hydra.main")
def _main(call: Invocation) -> Value:
    given = call.arguments
    settings = _compose(
        call.vm, given.get(0, "config_path") or NONE, given.get(1, "config_name") or NONE, {}, call.site
    )
    return Partial(call.vm.ref("<give-settings>"), Arguments([settings]))


@model("<give-settings>")
def _give_settings(call: Invocation) -> Value:
    settings, function = (*call.arguments.positional, UNKNOWN)[:2]
    return Partial(function, Arguments([settings]))


@model(*(f"hydra.{place}initialize{kind}" for place in ("", "experimental.") for kind in ("", "_config_dir")))
def _initialize(call: Invocation) -> Value:
    call.vm.heap.store(call.vm.flags, _FOLDER, call.arguments.get(0, "config_path") or UNKNOWN)
    return UNKNOWN


@model("hydra.compose", "hydra.experimental.compose")
def _compose_here(call: Invocation) -> Value:
    given = call.arguments.get(1, "overrides")
    texts = filter(None, map(text_of, given.literal or () if type(given) is Items else ()))
    choices = dict(text.lstrip("+").partition("=")[::2] for text in texts)
    name = call.arguments.get(0, "config_name") or NONE
    return _compose(call.vm, call.vm.flags.slots.get(_FOLDER, UNKNOWN), name, choices, call.site)


@model(f"{_STORE}.instance")
def _the_store(call: Invocation) -> Value:
    return Thing(_STORE, call.site)


@model(f"{_STORE}.store")
def _store(call: Invocation) -> Value:
    given = call.arguments
    name = "/".join(filter(None, (text_of(given.get(2, "group")), text_of(given.get(0, "name")))))
    call.vm.heap.store(call.vm.flags, f"{_STORED}{name}", given.get(1, "node") or UNKNOWN)
    return NONE


def _compose(vm: Machine, place: Value, named: Value, choices: Mapping[str, str], site: Site) -> Value:
    """With no name, the command line picks any file at the top of the folder."""
    name = text_of(named) or ""
    if (text := text_of(place) or "").endswith(".yaml") and not name:  # Before Hydra 1.0, the path named the file.
        folder_name, name = split(text)
        place = Const(folder_name)
    path = _folder_of(vm, text_of(place), name, site)
    files = [file for file in vm.modules.disk.documents(f"{path.as_posix()}/*") if file.suffix in (".yaml", ".yml")]
    folder = Folder(path, files, cache(partial(candidates.read, vm, site=site)))
    names = [name] if name else folder.options("")[:_MOST_CHOICES] if text_of(place) or place is not NONE else []
    composed = [Composition(folder, one, choices) for one in names]
    layers = [layer for one in composed[:1] for layer in _stored(vm, one, site)]
    if roots := [one.root for one in composed if one.root]:
        vm.out += [Mark("settings", site, str(file)) for file in files]
        quiet = Folder(path, files, partial(_quietly, vm))
        others = cache(lambda: [roots[0], *_other_choices(quiet, names[0], composed[0])])
        layers.append(Converter(vm, site, Origin(is_soft=True, others=others)).value(roots))
        if None in composed[0].groups.values():
            layers.insert(0, _optional_parts(vm, others(), site))
    if not layers:
        if not names:
            vm.doubt(site, Reason.SETTINGS)
        return UNKNOWN
    layers += [loaders.nested(key.split("."), UNKNOWN) for key in choices if key not in composed[0].groups]
    settings = loaders.merged(vm, layers, site)
    vm.heap.store(vm.flags, _ROOT, settings)
    if (way := variables.seed_in(settings)) and type(way[-1][1]) is Const:
        vm.emit(Mark("settings-seed", site, ".".join(key for key, _ in way)))
    return settings


def _optional_parts(vm: Machine, roots: list[Node], site: Site) -> Value:
    """What only a choice from an empty group adds, as `logger=csv` or `experiment=small` does."""
    plain, *others = roots
    added: dict[object, list[Node]] = {}
    for key, child in (pair for root in others for pair in root.children.items()):
        if child.is_mapping and key not in plain.children and key != "hydra":
            added.setdefault(key, []).append(child)
    made, converter = Items("dict"), Converter(vm, site, Origin(is_soft=True))
    made.slots.update({(key,): Union((converter.value(nodes, (key,)), ABSENT)) for key, nodes in added.items()})
    return made


def _folder_of(vm: Machine, place: str | None, name: str, site: Site) -> Path:
    """A folder that the program computes is found by the name of its primary file."""
    here = site.file.path.parent
    if place is not None:
        return Path(normpath(here / place))
    found = candidates.matching(vm, f"{name.removesuffix('.yaml')}.yaml", site) if name else []
    return found[0].parents[name.count("/")] if found else here


def _stored(vm: Machine, composition: Composition, site: Site) -> Iterator[Value]:
    """The parts that are dataclasses in Hydra's store. They hold the defaults, so the files go over them."""
    for name, package in composition.absent.items():
        if stored := vm.flags.slots.get(f"{_STORED}{name}"):
            yield loaders.nested(package, loaders.merged(vm, [stored], site))
        else:
            vm.doubt(site, Reason.SETTINGS, f"{name}.yaml")


def _quietly(vm: Machine, path: Path) -> Document | None:
    with suppress(InputError):
        document = vm.modules.disk.document(path)
        return document if document.root else None
    return None


def _other_choices(folder: Folder, name: str, plain: Composition) -> Iterator[Node]:
    choices = [(group, o) for group, chosen in plain.groups.items() for o in folder.options(group) if o != chosen]
    for group, option in choices[:_MOST_CHOICES]:
        if root := Composition(folder, name, {group: option}).root:
            yield root


@model("hydra.utils.instantiate", "hydra.utils.call")
def _instantiate(call: Invocation) -> Value:
    """What another choice from a group would make is made too, as one more branch."""
    vm, given = call.vm, call.arguments
    settings = given.get(0, "config") or UNKNOWN
    if not any(isinstance(option, Items | Const) or mappings.mapping_of(option) for option in spread(settings)):
        settings = _by_name(vm, call.site)
    extra = Arguments(given.positional[1:], {k: v for k, v in given.keywords.items() if k != "config"}, given.open)
    variants = [settings, *_variants(vm, settings, call.site)]
    actions = [partial(targets.build, vm, variant, extra, call.site) for variant in variants]
    return vm.either(actions) if len(actions) > 1 else actions[0]()


def _by_name(vm: Machine, site: Site) -> Value:
    """The settings were lost on the way here. `instantiate(self.cfg.agent)` still names its part of them."""
    arguments = getattr(site.node, "args", ())
    key = dotted(arguments[0]).rpartition(".")[2] if arguments else ""
    level = [vm.flags.slots.get(_ROOT, UNKNOWN)]
    for _ in range(4):
        if found := [entry for value in level if (entry := mappings.attribute(value, key))]:
            return join(found)
        level = [e for value in level if (mapping := mappings.mapping_of(value)) for e in mapping.entries.values()]
    return UNKNOWN


def _variants(vm: Machine, settings: Value, site: Site) -> Iterator[Value]:
    origin = mappings.origin_of(settings)
    if not (origin and origin.others):
        return
    plain, *others = (root.at(origin.path) for root in origin.others())
    seen = {frozenset(_gist_of(plain) if plain else ())}
    converter = Converter(vm, site, Origin(is_soft=True))
    for node in filter(None, others):
        if (gist := frozenset(_gist_of(node))) not in seen and gist:
            seen.add(gist)
            if len(seen) > _MOST_VARIANTS:
                vm.doubt(site, Reason.BUDGET, f"further choices for {'.'.join(map(str, origin.path))}")
                return
            yield interpolation.resolved(vm, converter.value([node], origin.path), vm.flags.slots.get(_ROOT))


def _gist_of(node: Node) -> Iterator[tuple[object, str]]:
    """What tells two choices apart here: the classes that they make, and their devices and switches."""
    for key, child in node.children.items():
        if child.is_mapping:
            yield from _gist_of(child)
        elif key in ("_target_", *_DEVICE_KEYS) or (
            type(child.entry.value) is list and "_target_" in str(child.entry.plain)
        ):
            yield key, str(child.entry.plain)


@model("hydra.utils.get_class", "hydra.utils.get_method", "hydra.utils.get_object")
def _locate(call: Invocation) -> Value:
    return targets.located(call.vm, call.arguments.first, call.site)
