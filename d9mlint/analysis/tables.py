"""The library tables, narrowed to the versions that a project uses. docs/libraries.md describes the format."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from functools import cache, cached_property
from pathlib import Path
from types import GenericAlias
from typing import Any

import d9mlint_rules
from d9mlint.analysis.equivalents import original_path, same_path
from d9mlint.analysis.vintage import Vintage
from d9mlint.source.errors import InputError, did_you_mean
from d9mlint.source.files import display
from d9mlint.source.project import Project
from d9mlint.source.requirements import Version, parse_version
from d9mlint.source.settings import place_of_settings
from d9mlint.source.toml import read_toml

_COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}
_IMPORTS_KERAS = re.compile(r"^\s*(from|import) keras\b", re.MULTILINE)
_FIRST_TENSORFLOW_WITH_KERAS_3 = (2, 16)
_LAST_TENSORFLOW_1 = (1, 15)


@dataclass(eq=False)
class Library:
    library: str
    modules: list[str]
    distributions: list[str] = field(default_factory=list)
    newest: str = ""
    import_as: str = ""
    framework: str = ""
    values: str = ""
    common_name: bool = False
    aliases: dict[str, str] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    hooks: dict[str, list[str]] = field(default_factory=dict)
    streams: dict[str, dict[str, Any]] = field(default_factory=dict)
    switch: list[dict[str, Any]] = field(default_factory=list)
    supports: dict[str, str] = field(default_factory=dict)
    short_names: dict[str, str] = field(default_factory=dict)
    rows: list["Row"] = field(default_factory=list)


@dataclass(eq=False)
class Row:
    library: Library
    names: list[str]
    basis: str
    except_: list[str] = field(default_factory=list)
    params: str = ""
    when: str = ""
    versions: str = ""
    seed: list[str] = field(default_factory=list)
    seeds: list[str] = field(default_factory=list)
    implicit: bool = False
    mistaken_for: list[str] = field(default_factory=list)
    draws: str = ""
    at: str = ""
    purpose: str = ""
    generator: bool | str = False
    derive_from: str = "numpy"
    seed_with: dict[str, str] = field(default_factory=dict)
    reseeds: list[str] = field(default_factory=list)
    stream: str = ""
    entropy: bool = False
    unordered: str = ""
    reorders: bool = False
    order_blind: bool = False
    workers: str = ""
    sends: list[str] = field(default_factory=list)
    mend: dict[str, str] = field(default_factory=dict)
    op: str = ""
    strict: str = ""
    phase: str = "backward"
    device: str = "cuda"
    cudnn: bool = False
    unless: str = ""
    why: str = ""
    remedy: str = ""
    refusal: list[str] = field(default_factory=list)
    equivalent: bool | str = False
    substituted: bool = False
    sets: dict[str, str] = field(default_factory=dict)
    marks: list[str] = field(default_factory=list)
    rank_code: str = ""
    later_rank_code: str = ""
    returns: str = ""
    rank: int | str | None = None
    attributes: dict[str, str] = field(default_factory=dict)
    scope: str = ""
    does: str = ""

    def equivalent_of(self, name: str) -> str:
        """The drop-in for one of the row's names, or the empty string. That of a layer's call is the layer's."""
        if isinstance(self.equivalent, str):
            return self.equivalent
        return same_path(name.removesuffix(".__call__")) if self.equivalent else ""

    @cached_property
    def signature(self) -> ast.arguments:
        function = ast.parse(f"lambda {self.params}: 0", mode="eval").body
        assert isinstance(function, ast.Lambda)
        return function.args

    @cached_property
    def positional(self) -> list[str]:
        return [parameter.arg for parameter in (*self.signature.posonlyargs, *self.signature.args)]

    @cached_property
    def defaults(self) -> dict[str, ast.expr]:
        pairs = zip(reversed(self.positional), reversed(self.signature.defaults), strict=False)
        named = zip(self.signature.kwonlyargs, self.signature.kw_defaults, strict=True)
        return dict(pairs) | {parameter.arg: default for parameter, default in named if default}

    @cached_property
    def condition(self) -> ast.expr:
        return ast.parse(f"({self.when or True})", mode="eval").body


@dataclass(eq=False)
class Stream:
    """A sequence of random numbers: a library's global one, or that of one generator object, which has no name."""

    name: str = ""
    title: str = ""
    seed_code: str = ""
    covers: tuple[str, ...] = ()
    derive: str = ""
    unseeded: str = ""
    same_as: "Stream | None" = None

    @property
    def base(self) -> "Stream":
        return self.same_as or self


class Tables:
    def __init__(self, project: Project) -> None:
        extra = [_load(project.root / name) for name in project.settings.extend_libraries]
        self.libraries = {library.library: library for library in (*_builtin(), *extra)}
        self._owners = {module: library for library in self.libraries.values() for module in library.modules}
        # The libraries that an import means even where the project has a folder of that name.
        self.by_module = {module: library for module, library in self._owners.items() if not library.common_name}
        self.vintage = Vintage(project)
        self.pins = self._read_pins(project)
        self.aliases: dict[str, str] = {}
        self.hooks: dict[str, list[str]] = {}
        self.streams: dict[str, Stream] = {}
        self.short_names: dict[str, str] = {}
        self.replaceable: set[str] = set()  # The names that have an equivalent.
        self._originals: dict[str, str] = {}
        self._exact: dict[str, list[Row]] = {}
        self._patterns: dict[str, list[tuple[str, Row]]] = {}
        self._found: dict[str, tuple[Row, ...]] = {}
        for library in (*_builtin(), *extra):
            self._index(library)
        for library in (*_builtin(), *extra):
            self._link_streams(library)

    def rows(self, name: str) -> tuple[Row, ...]:
        found = self._found.get(name)
        if found is None:
            patterns = self._patterns.get(name.partition(".")[0], ())
            matches = (*self._exact.get(name, ()), *(row for text, row in patterns if fnmatchcase(name, text)))
            found = tuple(row for row in dict.fromkeys(matches) if not any(fnmatchcase(name, e) for e in row.except_))
            if original := self.original_of(name):
                found += tuple(row for row in self.rows(original) if not row.op)
            self._found[name] = found
        return found

    def original_of(self, name: str) -> str:
        """What an equivalent stands in for. The empty string for any other name."""
        return self.canonical(original_path(name)) if name.startswith("d9m.") else self._originals.get(name, "")

    def provides(self, name: str) -> bool:
        """Whether the name is a known function, or a module that holds one."""
        return bool(self.rows(name)) or name in self._prefixes or self.original_of(name) in self.replaceable

    def canonical(self, name: str) -> str:
        head, *rest = name.split(".")
        for part in rest:
            head = f"{self.aliases.get(head, head)}.{part}"
        for _ in range(3):  # An alias may lead to another.
            head = self.aliases.get(head, head)
        return head

    def library_of(self, name: str) -> Library | None:
        return self._owners.get(name.partition(".")[0])

    def version(self, library: str) -> Version:
        newest = parse_version(self.libraries[library].newest) if library in self.libraries else ()
        pin = self.pins.get(library)
        return min(pin, newest or pin) if pin else newest

    def switch(self, framework: str) -> list[str]:
        """The lines that turn the framework's own mode on; none if the pinned version has no such mode."""
        library = self.libraries[framework]
        return next((s["code"] for s in library.switch if self.matches(s.get("versions", ""), library)), [])

    def matches(self, versions: str, library: Library, version_of: Callable[[str], Version] | None = None) -> bool:
        name = library.library
        for other, comparison, number in re.findall(r"([A-Za-z][\w-]*)?\s*([<>]=?|==)\s*([\d.]+)", versions):
            name = other or name
            wanted = parse_version(number)
            actual = (*(version_of or self.version)(name), 0, 0, 0)[: len(wanted)]
            if not _COMPARE[comparison](actual, wanted):
                return False
        return True

    @cached_property
    def _prefixes(self) -> set[str]:
        return {name.rpartition(".")[0] for name in self._exact}

    def _read_pins(self, project: Project) -> dict[str, Version]:
        pins = {}
        for name, library in self.libraries.items():
            if versions := [v for d in library.distributions or [name] if (v := project.requirements.get(d))]:
                pins[name] = versions[0]
        for name, text in project.settings.target_versions.items():
            if name not in self.libraries:
                hint = did_you_mean(name, self.libraries, f"the libraries are {', '.join(self.libraries)}")
                place = place_of_settings(project.settings.folder)
                raise InputError(f"{place} target-versions: unknown library `{name}`; {hint}")
            pins[name] = parse_version(text)
        if "tensorflow" not in pins and self.vintage.is_all_old():
            pins["tensorflow"] = _LAST_TENSORFLOW_1
        if "keras" not in pins and (tensorflow := pins.get("tensorflow", (99,))) < _FIRST_TENSORFLOW_WITH_KERAS_3:
            # Until then Keras took TensorFlow's version number, and `tf.keras` always behaved as 2.4 does.
            is_standalone = any(_IMPORTS_KERAS.search(file.text) for file in project.files.values())
            pins["keras"] = max(tensorflow, (2, 2) if is_standalone else (2, 4))
        return pins

    def _index(self, library: Library) -> None:
        self.aliases |= library.aliases
        self.short_names |= library.short_names
        self.hooks |= {name: hooks for text, hooks in library.hooks.items() for name in _expand(text)}
        for name, stream in library.streams.items():
            usable = (s for s in stream.get("seed", ()) if self.matches(s.get("versions", ""), library))
            seed: dict[str, Any] = next(usable, {})
            covers = tuple(seed.get("covers", ()))
            title = stream.get("title", f"the `{name}` stream")
            derive, unseeded = stream.get("derive", ""), stream.get("unseeded", "")
            self.streams[name] = Stream(name, title, seed.get("code", ""), covers, derive, unseeded)
        for row in library.rows:
            if not row.versions or self.matches(row.versions, library):
                for name in row.names:
                    if "*" in name:
                        self._patterns.setdefault(name.partition(".")[0], []).append((name.replace("?", "[?]"), row))
                    else:
                        self._exact.setdefault(name, []).append(row)
                    if row.equivalent:
                        self._index_equivalent(name.removesuffix(".__call__"), row)

    def _index_equivalent(self, name: str, row: Row) -> None:
        self.replaceable.add(name)
        equivalent = row.equivalent_of(name)
        if equivalent and not equivalent.startswith("d9m.") and equivalent not in self.replaceable:
            self._originals.setdefault(equivalent, name)

    def _link_streams(self, library: Library) -> None:
        used = [name for row in library.rows for name in (*row.seeds, *row.mistaken_for, row.draws, row.stream)]
        for name in (*used, *(stream.get("same-as", "") for stream in library.streams.values())):
            if name not in ("", "self") and name not in self.streams:
                raise InputError(f"the table of {library.library}: unknown stream `{name}`")
        for name, stream in library.streams.items():
            self.streams[name].same_as = self.streams.get(stream.get("same-as", ""))


@cache
def _builtin() -> list[Library]:
    return [_read(path) for path in sorted(Path(d9mlint_rules.__file__).with_name("libraries").glob("*.toml"))]


def _load(path: Path) -> Library:
    """A user's table, with its embedded code checked up front."""
    library = _read(path)
    for row in library.rows:
        try:
            _ = row.defaults, row.condition
        except (SyntaxError, AssertionError):
            raise InputError(f"{display(path)}: `params` or `when` of {row.names[0]} is not valid Python") from None
        if row.equivalent and not all("." in row.equivalent_of(name) for name in row.names):
            raise InputError(f"{display(path)}: `equivalent` of {row.names[0]} must be a qualified name")
    return library


def _read(path: Path) -> Library:
    table = read_toml(path)
    calls = table.pop("call", [])
    library = Library(**_fields_of(Library, table, path, ("library", "modules")))
    for call in calls:
        row = Row(library, **_fields_of(Row, call, path, ("names", "basis")))
        row.names = [name for text in row.names for name in _expand(text)]
        row.except_ = [name for text in row.except_ for name in _expand(text)]
        library.rows.append(row)
    return library


def _fields_of(kind: type, table: Any, path: Path, required: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(table, dict) or not all(table.get(key) for key in required):
        raise InputError(f"{display(path)}: a {kind.__name__.lower()} needs the keys {' and '.join(required)}")
    known, values = _keys(kind), {}
    for key, value in table.items():
        if key not in known:
            hint = did_you_mean(key, known)
            raise InputError(f"{display(path)}: unknown key `{key}`" + (hint and f"; {hint}"))
        name, expected = known[key]
        values[name] = [value] if expected is list and isinstance(value, str) else value
        if not isinstance(values[name], expected):
            raise InputError(f"{display(path)}: `{key}` cannot be {value!r}")
    return values


@cache
def _keys(kind: type) -> dict[str, tuple[str, Any]]:
    """Each TOML key of a dataclass, with the field's name and a type for `isinstance`."""
    types = {f.name: f.type.__origin__ if isinstance(f.type, GenericAlias) else f.type for f in fields(kind)}
    return {name.rstrip("_").replace("_", "-"): (name, expected) for name, expected in types.items()}


def _expand(text: str) -> Iterator[str]:
    found = re.search(r"\{([^{}]*)\}", text)
    if found is None:
        yield text
    else:
        for choice in found[1].split(","):
            yield from _expand(text[: found.start()] + choice.strip() + text[found.end() :])
