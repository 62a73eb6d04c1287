"""Where programs start."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from d9mlint.analysis.modules import Modules, is_main_test, statements
from d9mlint.analysis.names import dotted
from d9mlint.source.errors import InputError
from d9mlint.source.files import SourceFile, display

_NEVER_SCRIPTS = {"__init__.py", "setup.py", "conftest.py", "noxfile.py", "hubconf.py"}
_BEFORE_FUNCTION = re.compile(r":(?![\\/])")  # Not the colon of a drive.
_SETS_VARIABLE = re.compile(r"os\.environ\['\w*(THREADS|DEVICES)'\] = ")
_MAIN = re.compile("__main__")
_ACTS = re.compile(r"(^|\.)(print|parse_args|main|run|fit|train|backward|save\w*|dump|to_csv|show)$")


@dataclass(frozen=True)
class Entry:
    """A script, or with `function` a function that a launcher calls."""

    file: SourceFile
    function: str = ""
    is_task: bool = False

    @property
    def name(self) -> str:
        return display(self.file.path) + (f":{self.function}" if self.function else "")


def main_guard(file: SourceFile) -> ast.If | None:
    return next((node for node in file.tree.body if isinstance(node, ast.If) and is_main_test(node.test)), None)


def find_entries(modules: Modules) -> list[Entry]:
    project, files = modules.project, modules.sources
    imported = {path for file in files for path in modules.imports_of(file) if path != file.path}
    guarded = set(modules.matching(_MAIN))  # The others need not be parsed for this.
    entries = [
        Entry(file)
        for file in files
        if file.path.name not in _NEVER_SCRIPTS
        and ((file in guarded and main_guard(file)) or (file.path not in imported and _is_script(file, modules)))
    ]
    entries += _starters(modules, entries, imported)
    entries += [entry for target in project.console_scripts for entry in _named(modules, target)]
    for target in project.settings.entry_points:
        if not (named := list(_named(modules, target))):
            place = f"{display(project.root / 'pyproject.toml')}: [tool.d9mlint] entry-points"
            raise InputError(f"{place}: the project has no `{target}`")
        entries += named
    return [entry for entry in dict.fromkeys(entries) if not _is_run_by_guard(entry)]


def _starters(modules: Modules, entries: list[Entry], imported: set[Path]) -> Iterator[Entry]:
    """Files that do their work by importing a script, which runs as it loads."""
    known = {entry.file for entry in entries}
    for file in modules.sources:
        if file.path in imported or file in known or modules.is_package(file.path.parent):
            continue
        if file.path.name not in _NEVER_SCRIPTS and _imports_script(file, modules, set()):
            yield Entry(file)


def _imports_script(file: SourceFile, modules: Modules, seen: set[Path]) -> bool:
    """A file that defines functions is a module for others, whatever it imports."""
    if modules.outline(file).functions:
        return False
    paths = sorted(modules.imports_of(file) - seen)
    seen.update(paths)
    others = (other for other in map(modules.project.files.get, paths) if other)
    return any(_is_script(other, modules) or _imports_script(other, modules, seen) for other in others)


def _is_script(file: SourceFile, modules: Modules) -> bool:
    """Whether a module that nobody imports does something, as against only defining things."""
    if file.path.name == "__main__.py" or file.path.suffix == ".ipynb":
        return True
    if any(isinstance(node, ast.ImportFrom) and node.level for node in modules.outline(file).imports):
        return False
    top = list(statements(file.tree.body, into_functions=False))
    calls = [node.value for node in top if isinstance(node, ast.Expr | ast.Assign) and isinstance(node.value, ast.Call)]
    decorators = [decorator for node in top if isinstance(node, ast.FunctionDef) for decorator in node.decorator_list]
    if any(_ACTS.search(dotted(call.func)) for call in calls) or any(
        dotted(d).endswith(".automain") for d in decorators
    ):
        return True
    if modules.is_package(file.path.parent):  # A package's modules often loop and call just to register things.
        return False
    return any(
        isinstance(node, ast.For | ast.While | ast.With) or (isinstance(node, ast.Expr) and node.value in calls)
        for node in top
    )


def _named(modules: Modules, target: str) -> Iterator[Entry]:
    root = modules.project.root
    name, function = [*_BEFORE_FUNCTION.split(target, maxsplit=1), ""][:2]
    chain = [root / name] if name.endswith((".py", ".ipynb")) else modules.resolve(root / "_", name)
    if chain and (file := modules.project.files.get(chain[-1]) or modules.project.files.get(chain[-1] / "__init__.py")):
        function = function.partition("[")[0].strip()
        if not function or file in modules.matching(re.compile(rf"\b{re.escape(function.partition('.')[0])}\b")):
            yield Entry(file, function)


def _is_run_by_guard(entry: Entry) -> bool:
    """A console script whose `__main__` block makes the same call is one entry point, not two."""
    guard = main_guard(entry.file) if entry.function else None
    call = f"{entry.function}()"
    steps = [text for text in map(ast.unparse, guard.body if guard else ()) if not _SETS_VARIABLE.match(text)]
    return steps in ([call], [f"sys.exit({call})"])
