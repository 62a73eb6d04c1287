"""`[tool.d9mlint]`."""

import re
import reprlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from d9mlint.source.errors import InputError, did_you_mean
from d9mlint.source.files import display
from d9mlint.source.patterns import matches

OUTPUT_FORMATS = ("full", "concise", "json", "github", "sarif")
MAX_SEED = 2**31 - 1  # Leaves room below NumPy's limit of 2**32 for ranks and offsets.
ALL_RULES = "ALL"
UNCHECKED = "unchecked"


@dataclass(frozen=True)
class Settings:
    """Paths and patterns start from `folder`, which is above the project if it inherits its settings."""

    folder: Path = Path()
    select: list[str] | None = None
    ignore: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    per_file_ignores: dict[str, list[str]] = field(default_factory=dict)
    strict: bool = False
    baseline: str | None = None
    report_unused_suppressions: bool = False
    seed: int = 42
    unsafe_fixes: bool = False
    plain_fixes: bool | None = None
    output_format: str = "full"
    no_cache: bool = False
    device: str | None = None
    entry_points: list[str] = field(default_factory=list)
    target_versions: dict[str, str] = field(default_factory=dict)
    extend_libraries: list[str] = field(default_factory=list)

    def enables(self, rule: str) -> bool:
        """What could not be checked bears on every rule, so no selection leaves it out."""
        return (self.select is None or rule in self.select or rule == UNCHECKED) and rule not in self.ignore

    def excludes(self, path: Path) -> bool:
        return any(matches(path, pattern, self.folder) for pattern in self.exclude)

    def ignores_in(self, path: Path, rule: str) -> bool:
        patterns = (pattern for pattern, rules in self.per_file_ignores.items() if rule in rules or ALL_RULES in rules)
        return any(matches(path, p.removeprefix("!"), self.folder) != p.startswith("!") for p in patterns)


def _path(value: object) -> bool:
    return isinstance(value, str) and bool(value) and "\0" not in value


def _strings(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) and "\0" not in item for item in value)


def _versions(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(v, str) and re.fullmatch(r"\d.{0,99}", v) for v in value.values())


_SWITCH: tuple[str, Callable[[Any], bool]] = ("true or false", lambda value: isinstance(value, bool))
_EXPECTED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "select": ("a list of rule names", _strings),
    "ignore": ("a list of rule names", _strings),
    "exclude": ("a list of path patterns", _strings),
    "per-file-ignores": (
        'a table such as { "plots/*" = ["unseeded-rng"] }',
        lambda value: isinstance(value, dict) and all(map(_strings, value.values())),
    ),
    "strict": _SWITCH,
    "baseline": ("a path", _path),
    "report-unused-suppressions": _SWITCH,
    "seed": (f"a whole number from 0 to {MAX_SEED}", lambda value: type(value) is int and 0 <= value <= MAX_SEED),
    "unsafe-fixes": _SWITCH,
    "plain-fixes": _SWITCH,
    "output-format": ("one of " + ", ".join(OUTPUT_FORMATS), lambda value: value in OUTPUT_FORMATS),
    "no-cache": _SWITCH,
    "device": ('"cpu" or "cuda"', lambda value: value in ("cpu", "cuda")),
    "entry-points": ('a list such as ["train.py", "package.module:function"]', _strings),
    "target-versions": ('a table such as { torch = "2.4" }', _versions),
    "extend-libraries": ("a list of paths", _strings),
}


def has_settings(pyproject: dict[str, Any]) -> bool:
    return isinstance(tools := pyproject.get("tool"), dict) and "d9mlint" in tools


def read_settings(pyproject: dict[str, Any], folder: Path, rules: Collection[str]) -> Settings:
    place = place_of_settings(folder)
    table = pyproject["tool"]["d9mlint"] if has_settings(pyproject) else {}
    if not isinstance(table, dict):
        raise InputError(f"{place}: must be a table")
    for key, value in table.items():
        if key not in _EXPECTED:
            hint = did_you_mean(key, _EXPECTED, f"the settings are {', '.join(_EXPECTED)}")
            raise InputError(f"{place}: unknown setting `{key}`; {hint}")
        expected, accepts = _EXPECTED[key]
        if not accepts(value):
            raise InputError(f"{place}: `{key}` must be {expected}, not {_shortly(value)}")
    for key in ("select", "ignore"):
        require_rules(table.get(key, ()), rules, f"{place} {key}")
    for names in table.get("per-file-ignores", {}).values():
        require_rules(names, [*rules, ALL_RULES], f"{place} per-file-ignores")
    return Settings(folder, **{key.replace("-", "_"): value for key, value in table.items()})


def place_of_settings(folder: Path) -> str:
    return f"{display(folder / 'pyproject.toml')}: [tool.d9mlint]"


def require_rules(names: Iterable[str], rules: Collection[str], place: str) -> None:
    for name in names:
        if name not in rules:
            hint = did_you_mean(name, rules, "`d9mlint rule` lists them")
            raise InputError(f"{place}: unknown rule `{name}`; {hint}")


def _shortly(value: object) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print a number of thousands of digits.
        return "a number that large"
