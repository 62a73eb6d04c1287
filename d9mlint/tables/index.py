"""The library tables, narrowed to the versions that a project uses."""

import operator
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from d9mlint.source.errors import InputError, did_you_mean
from d9mlint.source.project import Project
from d9mlint.source.requirements import Version, parse_version
from d9mlint.source.settings import place_of_settings
from d9mlint.tables.equivalents import original_path
from d9mlint.tables.loading import builtin, expand, load
from d9mlint.tables.schema import Library, Row, Stream
from d9mlint.tables.vintage import Vintage

_COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}
_IMPORTS_KERAS = re.compile(r"^\s*(from|import) keras\b", re.MULTILINE)
_FIRST_TENSORFLOW_WITH_KERAS_3 = (2, 16)
_LAST_TENSORFLOW_1 = (1, 15)


class Tables:
    def __init__(self, project: Project) -> None:
        extra = [load(project.root / name) for name in project.settings.extend_libraries]
        self.libraries = {library.library: library for library in (*builtin(), *extra)}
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
        for library in (*builtin(), *extra):
            self._index(library)
        for library in (*builtin(), *extra):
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
        self.hooks |= {name: hooks for text, hooks in library.hooks.items() for name in expand(text)}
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
