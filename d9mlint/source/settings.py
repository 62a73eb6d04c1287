"""`[tool.d9mlint]`."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from d9mlint.source.errors import InputError
from d9mlint.source.files import display

OUTPUT_FORMATS = ("full", "concise", "json")
MAX_SEED = 2**31 - 1  # Leaves room below NumPy's limit of 2**32 for ranks and offsets.


@dataclass(frozen=True)
class Settings:
    select: list[str] | None = None
    ignore: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    seed: int = 42
    unsafe_fixes: bool = False
    plain_fixes: bool | None = None
    output_format: str = "full"
    device: str | None = None
    entry_points: list[str] = field(default_factory=list)
    target_versions: dict[str, str] = field(default_factory=dict)
    extend_libraries: list[str] = field(default_factory=list)

    def enables(self, rule: str) -> bool:
        return (self.select is None or rule in self.select) and rule not in self.ignore


def _strings(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _versions(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(v, str) and re.match(r"\d", v) for v in value.values())


_EXPECTED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "select": ("a list of rule names", _strings),
    "ignore": ("a list of rule names", _strings),
    "exclude": ("a list of path patterns", _strings),
    "seed": (f"a whole number from 0 to {MAX_SEED}", lambda value: type(value) is int and 0 <= value <= MAX_SEED),
    "unsafe-fixes": ("true or false", lambda value: isinstance(value, bool)),
    "plain-fixes": ("true or false", lambda value: isinstance(value, bool)),
    "output-format": ("one of " + ", ".join(OUTPUT_FORMATS), lambda value: value in OUTPUT_FORMATS),
    "device": ('"cpu" or "cuda"', lambda value: value in ("cpu", "cuda")),
    "entry-points": ('a list such as ["train.py", "package.module:function"]', _strings),
    "target-versions": ('a table such as { torch = "2.4" }', _versions),
    "extend-libraries": ("a list of paths", _strings),
}


def read_settings(pyproject: dict[str, Any], path: Path, rules: Collection[str]) -> Settings:
    place = f"{display(path)}: [tool.d9mlint]"
    tools = pyproject.get("tool", {})
    table = tools.get("d9mlint", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise InputError(f"{place}: must be a table")
    for key, value in table.items():
        if key not in _EXPECTED:
            raise InputError(f"{place}: unknown setting `{key}`; the settings are {', '.join(_EXPECTED)}")
        expected, accepts = _EXPECTED[key]
        if not accepts(value):
            raise InputError(f"{place}: `{key}` must be {expected}, not {value!r}")
    for key in ("select", "ignore"):
        require_rules(table.get(key, ()), rules, f"{place} {key}")
    return Settings(**{key.replace("-", "_"): value for key, value in table.items()})


def require_rules(names: Iterable[str], rules: Collection[str], place: str) -> None:
    for name in names:
        if name not in rules:
            raise InputError(f"{place}: unknown rule `{name}`; `d9mlint rule` lists them")
