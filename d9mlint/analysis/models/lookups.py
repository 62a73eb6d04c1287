"""Code that is picked by its name. Where the name is not known, it may be any that the project offers there."""

import ast
import os
import re
import shlex
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from d9mlint.analysis.doubts import Reason
from d9mlint.analysis.interpreter import attributes, imports, variables
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.models import options
from d9mlint.analysis.models.registry import Invocation, model
from d9mlint.analysis.values import PICKED, STR, UNKNOWN, Const, Data, Module, Value, join, spread, text_of
from d9mlint.source.files import Site

_DOTTED = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")
_MOST_NAMESAKES = 8
_ENV = re.compile(r"\s*%?(?:set_)?env\s+(\w+)[\s=]*(\S*)")
_RUN = re.compile(r"\s*%?run\s+(.*)")


def defined_anywhere(vm: Machine, name: str, site: Site) -> Value:
    """A member of a module that is not known: whichever of the project's classes and functions has that name."""
    files = vm.modules.matching(re.compile(rf"^class {re.escape(name)}\b|^def {re.escape(name)}\b", re.MULTILINE))
    paths = [file.path for file in files if file.path.suffix == ".py"]
    if not 0 < len(paths) <= _MOST_NAMESAKES:
        return PICKED
    return vm.either([partial(_member_of, vm, path, name, site) for path in paths])


def loaded_module(vm: Machine, name: Value, site: Site) -> Value:
    """`sys.modules[name]`."""
    own = vm.frame.scope.module
    if name is own.slots.get("__name__"):
        return Module(own.file.path, own, loading=False)
    chain = vm.modules.resolve(site.file.path, text_of(name) or "")
    return imports.load(vm, chain[-1], site) if chain else UNKNOWN


def run_magic(vm: Machine, site: Site) -> bool:
    """`%env` sets a variable. `%run` runs a script, and takes over its names. False if it is not followed."""
    line = site.file.line(site.node.lineno).text
    if env := _ENV.match(line):
        if env[2]:
            options.set_variable(vm, env[1], STR if set(env[2]) & set("${") else Const(env[2]), site)
        return True
    found = _RUN.match(line)
    try:
        words = [word for word in shlex.split(found[1], comments=True) if word[:1] != "-"] if found else []
    except ValueError:
        return False
    module = _script(vm, words[0], site) if words else None
    scope = imports.run_script(vm, module, site) if module else None
    for name, value in list(scope.slots.items()) if scope else ():
        if not name.startswith("__"):
            variables.store(vm, name, value)
    return scope is not None


@model("importlib.import_module", "builtins.__import__")
def _import(call: Invocation) -> Value:
    gives_top = call.name.endswith("__import__") and call.arguments.get(3, "fromlist") is None
    module = call.vm.for_each(call.arguments.first, partial(_import_one, call, gives_top=gives_top))
    if module is PICKED and isinstance(call.site.parent, ast.Expr):  # It is imported for what it does.
        call.vm.doubt(call.site, Reason.CODE)
    return module


@model("pydoc.locate", "pkgutil.resolve_name")
def _locate(call: Invocation) -> Value:
    def locate(value: Value) -> Value:
        module, _, member = (text_of(value) or "").replace(":", ".").rpartition(".")
        if not _DOTTED.fullmatch(module):
            return PICKED
        chain = imports.load_chain(call.vm, module, 0, call.site)
        return attributes.get(call.vm, chain[-1] if chain else call.vm.ref(module), member, call.site)

    return call.vm.for_each(call.arguments.first, locate)


@model("importlib.util.module_from_spec")
def _from_spec(call: Invocation) -> Value:
    call.vm.doubt(call.site, Reason.CODE)
    return PICKED


@model("builtins.eval")
def _evaluate(call: Invocation) -> Value:
    def evaluate(value: Value) -> Value:
        if not _DOTTED.fullmatch(text_of(value) or ""):
            return PICKED
        first, *rest = (text_of(value) or "").split(".")
        found = variables.load(call.vm, first)
        for name in rest:
            found = attributes.get(call.vm, found, name, call.site)
        return found

    return join([evaluate(option) for option in spread(call.arguments.first)] or [PICKED])


@model("builtins.exec", "runpy.run_path", "runpy.run_module")
def _execute(call: Invocation) -> Value:
    vm, site, name = call.vm, call.site, text_of(call.arguments.first) or ""
    path = _script(vm, name, site) if call.name.endswith("path") else None
    if call.name.endswith("module") and (chain := vm.modules.resolve(site.file.path, name)):
        path = vm.modules.child(chain[-1], "__main__") or chain[-1]
    run_name = text_of(call.arguments.get(2, "run_name")) or ""
    if not (path and imports.run_script(vm, path, site, run_name)):
        vm.doubt(site, Reason.CODE, seeds=tuple(stream.base for stream in vm.tables.streams.values()))
    return UNKNOWN


def _member_of(vm: Machine, path: Path, name: str, site: Site) -> Value:
    return imports.member(vm, imports.load(vm, path, site), name, site)


def _script(vm: Machine, name: str, site: Site) -> Path | None:
    folders = (site.file.path.parent, vm.modules.project.root)
    paths = (Path(os.path.normpath(folder / f"{name}{suffix}")) for folder in folders for suffix in ("", ".py"))
    return next((path for path in paths if path in vm.modules.project.files), None)


def _import_one(call: Invocation, name: Value, *, gives_top: bool) -> Value:
    vm, site = call.vm, call.site
    text = (name.pattern if type(name) is Data else text_of(name)) or "*"
    package = call.arguments.get(1, "package") if call.name.endswith("import_module") else None
    if text.startswith(".") and (above := text_of(package)) and vm.modules.resolve(site.file.path, above):
        text = above + text if not text.startswith("..") and above != site.file.path.stem else text
    level = len(text) - len(text.lstrip("."))
    text = text.lstrip(".")
    if "*" in text:
        paths = _matching_modules(vm, text, level, site)
        return vm.either([partial(imports.load, vm, path, site) for path in paths]) if paths else PICKED
    if chain := imports.load_chain(vm, text, level, site):
        return chain[0 if gives_top else -1]
    return PICKED if level or not _DOTTED.fullmatch(text) else vm.ref(text.partition(".")[0] if gives_top else text)


def _matching_modules(vm: Machine, pattern: str, level: int, site: Site) -> list[Path]:
    """For `models.*_net`, those of the package `models` whose names end so."""
    parts = pattern.split(".")
    known = next(index for index, part in enumerate(parts) if "*" in part)
    paths = vm.modules.resolve(site.file.path, ".".join(parts[:known]), level)[-1:]
    for part in parts[known:]:
        names = ((folder, name.removesuffix(".py")) for folder in paths for name in vm.modules.disk.names(folder))
        wanted = ((folder, name) for folder, name in names if fnmatchcase(name, part) and not name.startswith("_"))
        paths = list(filter(None, (vm.modules.child(folder, name) for folder, name in wanted)))
    return paths
