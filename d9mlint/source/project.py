"""A project as the user named it: all of its files, the named ones, and its settings."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from d9mlint.source.disk import read_source
from d9mlint.source.documents import Document, Documents, is_document, read_document
from d9mlint.source.errors import Complain, InputError
from d9mlint.source.files import SourceFile
from d9mlint.source.layout import Layout, Piped, layouts
from d9mlint.source.requirements import Version
from d9mlint.source.settings import Settings


@dataclass(frozen=True)
class Project:
    root: Path
    settings: Settings
    requirements: dict[str, Version | None]
    console_scripts: list[str]
    files: dict[Path, SourceFile]
    unreadable: frozenset[Path]
    named: frozenset[Path]
    documents: Documents = field(default_factory=Documents)
    relaunched: frozenset[Path] = frozenset()  # The scripts that a run has seen started twice, with no seed for each.

    def file(self, path: Path) -> SourceFile:
        """Code or settings."""
        return self.files.get(path) or self.documents[path]

    def sorted_out(self) -> "Project":
        """A fix leaves an edited settings file among `files`, where the analysis takes only code."""
        edited = [file for file in self.files.values() if isinstance(file, Document)]
        files = {path: file for path, file in self.files.items() if not isinstance(file, Document)}
        return replace(self, files=files, documents=self.documents.with_edited(edited)) if edited else self


def open_projects(
    paths: Sequence[str],
    overrides: Mapping[str, Any],
    rules: Collection[str],
    complain: Complain,
    piped: Piped | None = None,
) -> Iterator[Project]:
    for layout in layouts(paths, overrides, rules, complain, piped):
        yield _open(layout, piped, complain)


def _open(layout: Layout, piped: Piped | None, complain: Complain) -> Project:
    files, unreadable = {}, set()
    for path in layout.paths:
        try:
            files[path] = read_source(path, piped.data if piped and piped.path == path else None)
        except InputError as error:
            unreadable.add(path)
            if path in layout.named:
                complain(error)
    given = [read_document(*piped)] if piped and piped.path in layout.named and is_document(piped.path) else []
    return Project(
        layout.root,
        layout.settings,
        layout.requirements,
        layout.console_scripts,
        files,
        frozenset(unreadable),
        layout.named,
        Documents(layout.root, layout.documents, given),
    )
