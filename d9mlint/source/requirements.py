"""What a project says it depends on, and which commands it installs."""

import ast
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from d9mlint.source.disk import read_bytes
from d9mlint.source.errors import InputError
from d9mlint.source.parsing import Unparsable, parse
from d9mlint.source.toml import read_toml

Version = tuple[int, ...]

_LAST = 10**6  # Stands for "the last release of that series".
_REQUIREMENT = re.compile(r"[\s\-\"']*([A-Za-z][\w.-]*)\s*(?:\[[^\]]*\])?\s*(?:=\s*\")?\(?([^;#@]*)")
_CLAUSE = re.compile(r"(===?|~=|<=|>=|!=|<|>|=|\^|~|^)\s*(\d+(?:\.\d+)*)")
_COMMAND = re.compile(r"[\w.-]+\s*=\s*([\w.]+:[\w.]+)")


def parse_version(text: str) -> Version:
    found = re.match(r"\d+(\.\d+)*", text[:100])
    return tuple(map(int, found.group().split("."))) if found else ()


def read_requirements(
    root: Path, pyproject: dict[str, Any], workspace: Path | None = None
) -> dict[str, Version | None]:
    """Each declared distribution, with the newest version that it may have. A lock file's word comes first."""
    found: dict[str, Version | None] = {}
    for line in (*_locked(root), *(_locked(workspace) if workspace else ()), *_declared(root, pyproject)):
        if match := _REQUIREMENT.match(line):
            name = _normalized(match[1])
            found[name] = found.get(name) or _newest_allowed(match[2].strip())
    return found


def distribution_name(pyproject: dict[str, Any]) -> str:
    name = _dig(pyproject, "project").get("name") or _dig(pyproject, "tool", "poetry").get("name")
    return _normalized(name) if isinstance(name, str) else ""


def is_workspace(pyproject: dict[str, Any]) -> bool:
    """Whether the projects below this one share its lock file."""
    return "workspace" in _dig(pyproject, "tool", "uv")


def console_scripts(root: Path, pyproject: dict[str, Any]) -> list[str]:
    """Targets of the form `package.module:function`."""
    tables = [_dig(pyproject, "project", "scripts"), _dig(pyproject, "tool", "poetry", "scripts")]
    targets = [target for table in tables for target in table.values() if isinstance(target, str)]
    for name in ("setup.py", "setup.cfg"):
        section = _text(root / name).partition("console_scripts")[2]
        targets += _COMMAND.findall(re.split(r"\][,}\s)]*\n|\n\[", section, maxsplit=1)[0])
    return targets


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _newest_allowed(specifier: str) -> Version | None:
    bounds = []
    for operator, number in _CLAUSE.findall(specifier):
        version = parse_version(number)
        if operator in ("", "=", "==", "===", "<="):
            bounds.append((*version, _LAST) if len(version) == 1 else version)
        elif operator in ("~=", "~", "^"):
            kept = {"~=": max(len(version) - 1, 1), "~": 2, "^": 1 if version[0] else 2}[operator]
            bounds.append((*version[:kept], _LAST))
        elif operator == "<" and any(version):
            while not version[-1]:
                version = version[:-1]
            bounds.append((*version[:-1], version[-1] - 1, _LAST))
    return min(bounds, default=None)


def _locked(root: Path) -> Iterator[str]:
    for name in ("uv.lock", "poetry.lock", "pdm.lock", "pylock.toml"):
        with contextlib.suppress(InputError, KeyError, TypeError, ValueError):  # Another tool's is not ours to judge.
            lock = read_toml(root / name)
            for package in lock.get("package", lock.get("packages", [])):
                yield f"{package['name']}=={package.get('version', '')}"


def _declared(root: Path, pyproject: dict[str, Any]) -> Iterator[str]:
    project = _dig(pyproject, "project")
    groups = [project.get("dependencies"), *_dig(project, "optional-dependencies").values()]
    for group in (*groups, *_dig(pyproject, "dependency-groups").values()):
        if isinstance(group, list):
            yield from (line for line in group if isinstance(line, str))
    yield from _declared_for_poetry(_dig(pyproject, "tool", "poetry"))
    others = ("requirements?*.txt", "requirements/*.txt", "environment.y*ml", "Pipfile", "setup.cfg")
    for path in (root / "requirements.txt", *(path for pattern in others for path in sorted(root.glob(pattern)))):
        yield from _text(path).splitlines()
    with contextlib.suppress(Unparsable):
        for node in ast.walk(parse(_text(root / "setup.py"))):
            if isinstance(node, ast.List):
                yield from (e.value for e in node.elts if isinstance(e, ast.Constant) and isinstance(e.value, str))


def _declared_for_poetry(poetry: dict[str, Any]) -> Iterator[str]:
    for group in (poetry, *_dig(poetry, "group").values()):
        for name, wanted in _dig(group, "dependencies").items():
            specifier = wanted.get("version") if isinstance(wanted, dict) else wanted
            yield f"{name} {specifier if isinstance(specifier, str) else ''}"


def _dig(table: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table if isinstance(table, dict) else {}


def _text(path: Path) -> str:
    try:
        data = read_bytes(path)
    except InputError:
        return ""
    # PowerShell's `pip freeze >` writes UTF-16.
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
