"""Import statements. Each module is read once, and its effects are replayed for whoever imports it."""

import ast
from pathlib import Path

from d9mlint.analysis.doubts import Reason
from d9mlint.analysis.effects import Doubt, Import
from d9mlint.analysis.interpreter import statements, unseen, variables
from d9mlint.analysis.interpreter.machine import Frame, Machine, Situation
from d9mlint.analysis.values import PATH, UNKNOWN, Const, Items, Module, Scope, Value, text_of
from d9mlint.source.files import Site, SourceFile, display

_DEEPEST = 2000  # Modules that are being imported at once. Many more would overflow the stack.


def run_module(vm: Machine, scope: Scope, name: str) -> None:
    scope.slots.update({"__name__": Const(name), "__file__": PATH})
    outer = getattr(vm, "frame", None)
    vm.frame = Frame(scope)
    try:
        statements.run_block(vm, scope.file.tree.body)
    finally:
        if outer is not None:
            vm.frame = outer


def run_script(vm: Machine, path: Path, site: Site, name: str = "__main__") -> Scope | None:
    """Run a file afresh, whether or not it has been imported. None if it cannot be read, or is running already."""
    file = vm.modules.project.files.get(path)
    if file is None or file in vm.active:
        return None
    scope = Scope(file, None)
    depth, vm.now.depth = vm.now.depth, len(vm.active) + 1
    vm.active.append(file)
    try:
        with vm.inside(Import([], site)):
            run_module(vm, scope, name)
    finally:
        vm.active.pop()
        vm.now.depth = depth
    return scope


def load(vm: Machine, path: Path, site: Site) -> Module:
    if path.name == "__init__.py":
        path = path.parent
    module = vm.loaded.get(path)
    if module is None:
        if vm.open_imports > _DEEPEST:
            vm.doubt(site, Reason.BUDGET, path.stem, seeds=True)
            return Module(path, loading=False)
        module = vm.loaded[path] = Module(path)
        source = path if path.suffix == ".py" else path / "__init__.py"
        if file := vm.modules.project.files.get(source):
            _read(vm, module, file)
        elif source in vm.modules.project.unreadable:
            module.effects.append(Doubt(site, Reason.CODE, display(source), seeds=True))
        module.loading = False
    if module.effects and not module.loading:
        vm.emit(Import(module.effects, site))
    return module


def load_chain(vm: Machine, name: str, level: int, site: Site) -> list[Module]:
    chain = vm.modules.resolve(site.file.path, name, level)
    if not chain and vm.modules.is_out_of_sight(site.file.path, name, level):
        vm.doubt(site, Reason.CODE, name, seeds=True)
    elif not chain and level and "version" not in name:  # The build writes that one.
        vm.doubt(site, Reason.CODE, "." * level + name)
    return [load(vm, path, site) for path in chain]


def member(vm: Machine, module: Module, name: str, site: Site) -> Value:
    if module.scope and (value := module.scope.slots.get(name)):
        return value
    if child := vm.modules.child(module.path, name):
        return load(vm, child, site)
    # For a script inside a package, the package's name means the module of that name beside the script.
    sibling = module.path.parent in site.file.path.parents[1:] and vm.modules.child(
        site.file.path.parent, module.path.name
    )
    if sibling and sibling != module.path and sibling.suffix:
        return member(vm, load(vm, sibling, site), name, site)
    return (module.scope and variables.starred(vm, module.scope, name)) or UNKNOWN


def run_import(vm: Machine, node: ast.Import) -> None:
    for alias in node.names:
        chain = load_chain(vm, alias.name, 0, vm.site(node))
        if alias.asname:
            variables.store(vm, alias.asname, chain[-1] if chain else vm.ref(alias.name))
        else:
            top = alias.name.partition(".")[0]
            variables.store(vm, top, chain[0] if chain else vm.ref(top))


def run_import_from(vm: Machine, node: ast.ImportFrom) -> None:
    site = vm.site(node)
    chain = load_chain(vm, node.module or "", node.level, site)
    for alias in node.names:
        if alias.name == "*":
            _import_all(vm, chain[-1] if chain else node.module or "")
            if not (chain or node.level or vm.tables.library_of(node.module or "")):
                unseen.note_library(vm, node.module or "", site)
            continue
        if chain:
            value = member(vm, chain[-1], alias.name, site)
            if type(value) is Module:
                load(vm, value.path, site)
        elif node.level:
            value = UNKNOWN
        else:
            ref = vm.ref(f"{node.module}.{alias.name}")
            value = vm.flags if ref.name == "absl.flags.FLAGS" else ref
        variables.store(vm, alias.asname or alias.name, value)


def _read(vm: Machine, module: Module, file: SourceFile) -> None:
    saved = vm.out, vm.now
    vm.out, vm.now = module.effects, Situation(vm.at_import, len(vm.active), importing=True)
    vm.open_imports += 1
    try:
        with vm.heap.importing():
            module.scope = Scope(file, None)
            run_module(vm, module.scope, module.path.stem if module.path.stem != "__main__" else "")
    finally:
        vm.open_imports -= 1
        vm.out, vm.now = saved


def _import_all(vm: Machine, source: Module | str) -> None:
    scope = vm.frame.scope
    if isinstance(source, str):
        scope.stars += (source,)
        for name in list(scope.slots):
            if vm.tables.provides((ref := vm.ref(f"{source}.{name}")).name):
                variables.store(vm, name, ref)
    elif source.scope:
        scope.stars += source.scope.stars
        listed = source.scope.slots.get("__all__")
        wanted = {text_of(item) for item in listed.exact} if type(listed) is Items and listed.exact else None
        for name, value in list(source.scope.slots.items()):
            if name in wanted if wanted else not name.startswith("_"):
                variables.store(vm, name, value)
