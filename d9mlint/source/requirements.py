"""What a project says it depends on, and which commands it installs."""

import ast
import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from d9mlint.source.disk import read_bytes
from d9mlint.source.errors import InputError
from d9mlint.source.parser import Unparsable, parse
from d9mlint.source.toml import read_toml

Version = tuple[int, ...]

_LAST = 10**6  # Stands for "the last release of that series".
_MOST_FILES = 100
_NAME = re.compile(r"[A-Za-z][\w.-]*")
_INCLUDE = re.compile(r"(?:-([rc])|--([rc])(?:equirement|onstraint))[\s=]*(\S.*)")
_WHEEL = re.compile(r"/([\w.]+)-(\d[\d.]*\d)[^/]*\.whl")
_CONDA = re.compile(r"^\s*- +(?:[\w/-]+::)?([A-Za-z][\w.-]*) *= *(\d[\d.]*\d|\d).*")
_POETRY = re.compile(r"(\^|~(?!=)|(?<![^\s,]))\s*(\d+(?:\.\d+)*)")
# Markers are judged for the usual training machine, so that a laptop and CI report the same.
_MACHINE = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix", "platform_machine": "x86_64"}
_COMMAND = re.compile(r"[\w.-]+\s*=\s*([\w.]+:[\w.]+)")


def parse_version(text: str) -> Version:
    found = re.match(r"\d+(\.\d+)*", text[:100])
    return tuple(map(int, found.group().split("."))) if found else ()


def read_requirements(
    root: Path, pyproject: dict[str, Any], workspace: Path | None = None
) -> dict[str, Version | None]:
    """Each declared distribution, with the newest version that it may have. A lock file's word comes first."""
    found: dict[str, Version | None] = {}
    constraints: list[str] = []
    lines = [*_locked(root), *(_locked(workspace) if workspace else ()), *_declared(root, pyproject, constraints)]
    for name, newest in filter(None, map(_requirement, lines)):
        found[name] = found.get(name) or newest
    for name, newest in filter(None, map(_requirement, constraints)):
        if name in found and newest:
            found[name] = min(newest, found[name] or newest)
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


def _requirement(line: str) -> tuple[str, Version | None] | None:
    """A line whose marker rules it out still declares the name, and so does one that pip would refuse."""
    from packaging.requirements import Requirement  # A project that declares nothing has no need of it.

    if wheel := _WHEEL.search(line):
        line = f"{wheel[1]}=={wheel[2]} {''.join(line.partition('; ')[1:])}"
    try:
        wanted = Requirement(line)
        marker = wanted.marker
        applies = marker is None or "extra" in str(marker) or marker.evaluate(_MACHINE)
    except (ValueError, KeyError, RecursionError):
        name = _NAME.match(line.rpartition("#egg=")[2])
        return (_normalized(name[0]), None) if name else None
    bounds = (_newest_allowed(clause.operator, parse_version(clause.version)) for clause in wanted.specifier)
    return _normalized(wanted.name), min(filter(None, bounds), default=None) if applies else None


def _newest_allowed(operator: str, version: Version) -> Version | None:
    if operator in ("==", "===", "<="):
        return (*version, _LAST) if len(version) == 1 else version
    if operator == "~=":
        return (*version[:-1], _LAST)
    if operator == "<" and any(version):
        while not version[-1]:
            version = version[:-1]
        return (*version[:-1], version[-1] - 1, _LAST)
    return None


def _locked(root: Path) -> Iterator[str]:
    for name in ("uv.lock", "poetry.lock", "pdm.lock", "pylock.toml"):
        with contextlib.suppress(InputError, KeyError, TypeError, ValueError):  # Another tool's is not ours to judge.
            lock = read_toml(root / name)
            for package in lock.get("package", lock.get("packages", [])):
                yield f"{package['name']}=={package['version']}" if "version" in package else str(package["name"])


def _declared(root: Path, pyproject: dict[str, Any], constraints: list[str]) -> Iterator[str]:
    project, poetry = _dig(pyproject, "project"), _dig(pyproject, "tool", "poetry")
    groups = [project.get("dependencies"), *_dig(project, "optional-dependencies").values()]
    for group in (*groups, *_dig(pyproject, "dependency-groups").values()):
        if isinstance(group, list):
            yield from (line for line in group if isinstance(line, str))
    for group in (poetry, *_dig(poetry, "group").values()):
        yield from _in_table(_dig(group, "dependencies"))
    seen: set[str] = set()
    for pattern in ("requirements.txt", "requirements?*.txt", "requirements/*.txt"):
        for path in sorted(root.glob(pattern)):
            yield from _for_pip(path, constraints, seen)
    for path in sorted(root.glob("environment.y*ml")):
        for line in _lines(path):
            wanted = _CONDA.sub(r"\1==\2", line).lstrip("- ").rpartition("::")[2].strip("\"'")
            yield re.sub(r"^pytorch(?![\w-])", "torch", wanted)
    with contextlib.suppress(InputError):
        pipfile = read_toml(root / "Pipfile")
        yield from _in_table(_dig(pipfile, "dev-packages") | _dig(pipfile, "packages"))
    yield from (re.sub(r"^install_requires\s*=\s*", "", line) for line in _lines(root / "setup.cfg"))
    with contextlib.suppress(Unparsable):
        for node in ast.walk(parse(_text(root / "setup.py"))):
            if isinstance(node, ast.List):
                yield from (e.value for e in node.elts if isinstance(e, ast.Constant) and isinstance(e.value, str))


def _for_pip(path: Path, constraints: list[str], seen: set[str]) -> Iterator[str]:
    """The lines of a requirements file and of those that it includes. `-c` adds to the constraints."""
    if (real := os.path.realpath(path)) in seen or len(seen) > _MOST_FILES:
        return
    seen.add(real)
    for line in _lines(path):
        if include := _INCLUDE.fullmatch(line):
            lines = _for_pip(path.parent / include[3].strip("\"'").replace("\0", ""), constraints, seen)
            if "c" in include.groups()[:2]:
                constraints += list(lines)
            else:
                yield from lines
        else:
            yield line.partition(" --")[0]


def _lines(path: Path) -> list[str]:
    joined = re.sub(r"\\\r?\n", " ", _text(path))
    return [code for line in joined.splitlines() if (code := re.sub(r"(^|\s)#.*", "", line).strip())]


def _in_table(table: dict[str, Any]) -> Iterator[str]:
    """Poetry's and Pipenv's entries, in the standard form."""
    for name, wanted in table.items():
        for choice in wanted if isinstance(wanted, list) else [wanted]:
            choice = choice if isinstance(choice, dict) else {"version": choice}
            marker = choice.get("markers") or ("platform" in choice and f"sys_platform == '{choice['platform']}'")
            version = re.sub(r"(?<=[<>=])\s+", "", given if isinstance(given := choice.get("version"), str) else "*")
            specifier = _POETRY.sub(_as_standard, version).strip("*") if not version.endswith(".*") else version
            yield f"{name} {'==' * specifier[:1].isdigit()}{specifier}" + (f" ; {marker}" if marker else "")


def _as_standard(clause: re.Match[str]) -> str:
    version = parse_version(clause[2])
    kept = version[: 2 if clause[1] == "~" or not version[0] else 1]
    return f"~={'.'.join(map(str, kept))}.0" if clause[1] else f"=={clause[2]}"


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
