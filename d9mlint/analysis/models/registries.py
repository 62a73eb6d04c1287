"""Code that is picked by a name which is not known: it may be any that the project offers there."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from d9mlint.analysis.effects import Mark, Scoped
from d9mlint.analysis.interpreter import attributes, calls, imports
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.models.registry import Invocation, model
from d9mlint.analysis.names import dotted
from d9mlint.analysis.values import (
    PICKED,
    STR,
    UNKNOWN,
    VALUE,
    Arguments,
    Class,
    Function,
    Items,
    Module,
    Value,
    join,
    text_of,
)
from d9mlint.source.files import Site

_TARGET = re.compile(r"""\b_target_: *["']?([\w.]+)""")
_ON_GPU = re.compile(r"""^ *(device|accelerator): *["']?(cuda|gpu)""", re.MULTILINE)
_SETTINGS = "<settings>"
_DEEPEST_FOLDER = 4


def offered_by(vm: Machine, module: Value) -> Value:
    """Any of a module's classes and own functions, or if it has no class, of all its functions."""
    if type(module) is not Module or module.scope is None:
        return UNKNOWN
    vm.escaped.update(module.scope.slots.values())
    if vm.now.summaries.leads:
        return UNKNOWN
    public = [value for name, value in module.scope.slots.items() if not name.startswith("_")]
    classes = [value for value in public if type(value) is Class]
    functions = [f for f in public if type(f) is Function and (not classes or f.scope is module.scope)]
    return join([*classes, *functions, UNKNOWN if classes or functions else PICKED])


def as_dict(vm: Machine, module: Module) -> Items:
    """`module.__dict__`, for a lookup by name."""
    made = Items("dict", STR)
    made.slots[VALUE] = offered_by(vm, module)
    return made


@model("settings-folder")
def _settings_folder(call: Invocation) -> Value:
    """`@hydra.main(config_path=...)` leaves the function as it is."""
    folder = call.site.file.path.parent / (text_of(call.get("config_path")) or "")
    if folder != call.site.file.path.parent:
        call.vm.heap.store(call.vm.flags, _SETTINGS, Module(folder))
    return UNKNOWN


@model("instantiate")
def _instantiate(call: Invocation) -> Value:
    """Hydra calls the `_target_` of some part of its settings, so when each target's turn comes is not known."""
    vm, folder = call.vm, call.vm.flags.slots.get(_SETTINGS)
    texts = dict(_settings_in(vm, folder.path)) if type(folder) is Module else {}
    if any(map(_ON_GPU.search, texts.values())):
        vm.emit(Mark("gpu", call.site, "torch"))
    node = call.site.node
    part = dotted(node.args[0]).rpartition(".")[2] if isinstance(node, ast.Call) and node.args else ""
    in_group = [text for path, text in texts.items() if path.parent.name == part]
    names = dict.fromkeys(name for text in in_group or texts.values() for name in _TARGET.findall(text))
    made: Value = UNKNOWN
    with vm.inside(Scoped([], "untimed")):
        # A library's class is known by its arguments, which are in the settings, so only a group's own are made.
        targets = [target for name in names if (target := _target(vm, name, call.site, or_library=bool(in_group)))]
        if targets:
            made = calls.call(vm, join(targets), Arguments([], call.arguments.keywords, open=True), call.site)
    return made


def _settings_in(vm: Machine, folder: Path, depth: int = 0) -> Iterator[tuple[Path, str]]:
    for name in vm.modules.disk.names(folder):
        if name.endswith((".yaml", ".yml")):
            yield folder / name, vm.modules.disk.text(folder / name) or ""
        elif "." not in name and depth < _DEEPEST_FOLDER:
            yield from _settings_in(vm, folder / name, depth + 1)


def _target(vm: Machine, name: str, site: Site, *, or_library: bool) -> Value | None:
    module, _, member = name.rpartition(".")
    if vm.modules.resolve(site.file.path, module):
        return attributes.get(vm, imports.load_chain(vm, module, 0, site)[-1], member, site)
    return vm.ref(name) if or_library and vm.tables.library_of(name) else None
