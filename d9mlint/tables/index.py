"""The library tables, narrowed to the versions that a project uses."""

import operator
import re
import sys
from collections.abc import Callable, Collection
from typing import Any

from d9mlint.source.errors import InputError, did_you_mean
from d9mlint.source.project import Project
from d9mlint.source.requirements import Version, parse_version
from d9mlint.source.settings import place_of_settings
from d9mlint.tables.entries import Entries, inherited, placed
from d9mlint.tables.equivalents import original_path
from d9mlint.tables.reader import builtin, derived, expand, load
from d9mlint.tables.schema import Library, Row, Stream
from d9mlint.tables.vintage import Vintage

_STANDARD = "python"
_COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}
_FIRST_TENSORFLOW_WITH_KERAS_3 = (2, 16)
_LAST_TENSORFLOW_1 = (1, 15)


class Tables:
    """Every table's head is at hand. Its rows are read when a name of the library is first looked up."""

    def __init__(self, project: Project, *, with_derived: bool = True) -> None:
        self._extra = [load(project.root / name) for name in project.settings.extend_libraries]
        self._all = [*builtin(), *self._extra]
        self._with_derived = with_derived
        self.libraries = {library.library: library for library in self._all}
        self._owners = {module: library for library in self.libraries.values() for module in library.modules}
        # The libraries that an import means even where the project has a folder of that name.
        self.by_module = {module: library for module, library in self._owners.items() if not library.common_name}
        self.vintage = Vintage(project)
        self.pins = self._read_pins(project)
        self.aliases: dict[str, str] = {}
        self.hooks: dict[str, list[str]] = {}
        self.streams: dict[str, Stream] = {}
        self.short_names: dict[str, str] = {}
        self._entries: dict[Library, Entries] = {}
        self._by_name: dict[str, list[Entries]] = {}
        self._replaceable: dict[str, bool] = {}
        self._found: dict[str, tuple[Row, ...]] = {}
        for library in self._all:
            self._read_head(library)
        for library in self._all:
            for name, stream in library.streams.items():
                self._check_streams(library, [stream.get("same-as", "")])
                self.streams[name].same_as = self.streams.get(stream.get("same-as", ""))
        for library in self._extra:  # A fault in a user's table is reported whatever the project imports.
            self.entries(library)

    def rows(self, name: str) -> tuple[Row, ...]:
        found = self._found.get(name)
        if found is None:
            sources = self._sources(name)
            positions = next((entries.positions[name] for entries in sources if name in entries.positions), "")
            own = found = self._found[name] = tuple(row for entries in sources for row in entries.matching(name))
            if positions:
                found = tuple(placed(row, positions) for row in own)
            owner, _, method = name.rpartition(".")
            if bases := self.bases(name):
                found += tuple(placed(row, positions, is_inherited=True) for row in inherited(own, self.rows(bases[0])))
            elif bases := self.bases(owner):
                found += tuple(inherited(own, self.rows(f"{bases[0]}.{method}")))
            if original := self.original_of(name):
                found += tuple(row for row in self.rows(original) if not row.op)
            self._found[name] = found
        return found

    def bases(self, name: str) -> list[str]:
        """The classes whose rows a library's class inherits, nearest first."""
        chain = [name]
        while base := next((e.bases[chain[-1]] for e in self._sources(chain[-1]) if chain[-1] in e.bases), ""):
            if base in chain:
                raise InputError(f"the tables make `{base}` a base of itself")
            chain.append(base)
        return chain[1:]

    def entries(self, library: Library) -> Entries:
        if library not in self._entries:
            tables = filter(None, (library, derived(library) if self._with_derived else None))
            self._entries[library] = Entries(tables, lambda row: self.matches(row.versions, library))
            for row in library.rows:
                self._check_streams(library, [*row.seeds, *row.mistaken_for, row.draws, row.stream])
        return self._entries[library]

    def used_by(self, imports: Collection[str]) -> list[Library]:
        """The libraries that a program reaches by importing these top-level modules."""
        pairs = ((alias.partition(".")[0], target.partition(".")[0]) for alias, target in self.aliases.items())
        modules = {*imports, *(target for alias, target in pairs if alias in imports)}
        used = [library for library in self._all if not modules.isdisjoint(library.modules)]
        names = {_STANDARD, *(library.framework for library in used)}
        return [library for library in self._all if library in (*used, *self._extra) or library.library in names]

    def original_of(self, name: str) -> str:
        """What an equivalent stands in for. The empty string for any other name."""
        if name.startswith("d9m."):
            return self.canonical(original_path(name))
        return next((entries.originals[name] for entries in self._sources(name) if name in entries.originals), "")

    def has_equivalent(self, name: str) -> bool:
        if name not in self._replaceable:
            self._replaceable[name] = any(name in entries.replaceable for entries in self._sources(name))
        return self._replaceable[name]

    def provides(self, name: str) -> bool:
        """Whether the name is a known function, or a module that holds one."""
        is_parent = any(name in entries.parents for entries in self._sources(name))
        return is_parent or bool(self.rows(name)) or self.has_equivalent(self.original_of(name))

    def canonical(self, name: str) -> str:
        head, *rest = name.split(".")
        for part in rest:
            head = f"{self.aliases.get(head, head)}.{part}"
        for _ in range(3):  # An alias may lead to another.
            head = self.aliases.get(head, head)
        if head.count(".") < 2:
            return head
        return next(filter(None, (entries.exported(head) for entries in self._sources(head))), head)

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

    def _sources(self, name: str) -> list[Entries]:
        """The tables that may speak of a name."""
        top = name.partition(".")[0]
        key = name if top in ("?", "os") else top
        if key not in self._by_name:
            is_standard = top in sys.stdlib_module_names
            self._by_name[key] = [
                self.entries(library)
                for library in self._all
                if top in library.modules
                or key in library.foreign
                or library in self._extra
                or (is_standard and library.library == _STANDARD)
            ]
        return self._by_name[key]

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
            pins["keras"] = max(tensorflow, (2, 2) if self.vintage.imports_keras() else (2, 4))
        return pins

    def _read_head(self, library: Library) -> None:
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

    def _check_streams(self, library: Library, names: list[str]) -> None:
        for name in names:
            if name not in ("", "self") and name not in self.streams:
                raise InputError(f"the table of {library.library}: unknown stream `{name}`")
