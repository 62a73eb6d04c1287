"""The parts of a large project that have nothing to do with each other, found without parsing it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from d9mlint.analysis.import_paths import Resolver
from d9mlint.source.files import SourceFile
from d9mlint.source.project import Project

LARGE = 2**20  # Characters of code, or about 30,000 lines.
_TOOLING = {"setup.py", "conftest.py", "noxfile.py"}
_IMPORT = re.compile(r"import\b((?:\\\r?\n|[\w., \t])*)")
_FROM = re.compile(r"from\b[\s\\]*(\.*)(\w*)(?:\.[\w.]+)?[\s\\]*$")
_LONGEST_FROM = 300


def parts_of(project: Project) -> list[Project]:
    """Each part is a project of its own. Code may load anything below its folder by name, so that stays with it."""
    if project.settings.entry_points or size_of(project) < LARGE:
        return [project]
    resolver = Resolver(project)
    groups = _groups(resolver)
    if len(groups) == 1:
        return [project]
    part_of = {top: {top} for top in groups}
    for top, other in _links(resolver, groups):
        if other not in part_of[top]:
            part_of[top] |= part_of[other]
            part_of.update(dict.fromkeys(part_of[other], part_of[top]))
    parts = {id(tops): tops for tops in part_of.values()}.values()
    return [_only(project, {path for top in tops for path in groups[top]}) for tops in parts]


def size_of(project: Project) -> int:
    return sum(len(file.text) for file in project.files.values())


def _groups(resolver: Resolver) -> dict[Path, list[Path]]:
    """The files below each topmost folder that holds code."""
    project = resolver.project
    paths = [*project.files, *sorted(project.unreadable)]
    holders = {resolver.folder_of(path) for path in paths if path.name not in _TOOLING}
    tops: dict[Path, Path | None] = {}

    def top_of(folder: Path) -> Path | None:
        if folder not in tops:
            above = folder.parent
            tops[folder] = (top_of(above) if above != folder else None) or (folder if folder in holders else None)
        return tops[folder]

    groups: dict[Path, list[Path]] = {}
    for path in paths:
        groups.setdefault(top_of(resolver.folder_of(path)) or path, []).append(path)
    return groups


def _links(resolver: Resolver, groups: dict[Path, list[Path]]) -> Iterator[tuple[Path, Path]]:
    inside: dict[Path, set[Path]] = {}  # The groups at or below each group's path and each folder above one.
    for top in groups:
        for place in (top, *top.parents):
            inside.setdefault(place, set()).add(top)
    files = resolver.project.files
    for top, paths in groups.items():
        imports = {(resolver.folder_of(p), *found) for p in paths if p in files for found in _imports(files[p])}
        for place in {chain[-1] for found in imports if (chain := resolver.chain(*found))}:
            owners = inside.get(place) or {folder for folder in place.parents if folder in groups}
            yield from ((top, other) for other in owners)


def _imports(file: SourceFile) -> Iterator[tuple[str, int]]:
    """The top-level name and the level of each import, and of whatever looks like one in a string or comment."""
    text = file.text
    for found in _IMPORT.finditer(text):
        line = text.rfind("\n", 0, found.start())
        while line > 0 and "\\" in text[max(line - 2, 0) : line]:
            line = text.rfind("\n", 0, line)
        if source := _FROM.search(text, max(line, found.start() - _LONGEST_FROM, 0), found.start()):
            yield source[2], len(source[1])
            continue
        for name in found[1].replace("\\", " ").split(","):
            yield "".join(name.split()[:1]).partition(".")[0], 0


def _only(project: Project, paths: set[Path]) -> Project:
    files = {path: project.files[path] for path in sorted(paths - project.unreadable, key=lambda path: path.parts)}
    named = project.named & {*paths, *project.documents.paths}
    return replace(project, files=files, unreadable=project.unreadable & paths, named=named)
