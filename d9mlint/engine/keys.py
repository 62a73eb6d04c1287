"""All that bears on a part's findings, other than what its files hold."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import d9mlint
import d9mlint_rules
from d9mlint.analysis.disk import Disk
from d9mlint.engine.store import digest, digest_of_text
from d9mlint.source.disk import read_bytes
from d9mlint.source.errors import InputError
from d9mlint.source.project import Project


def environment() -> str:
    """d9mlint's own code and tables, the Python that runs it, and what is installed beside it."""
    own = [_contents(Path(package.__file__ or "").parent) for package in (d9mlint, d9mlint_rules)]
    here = os.getcwd()  # Messages name files from here.
    installed = [_installed(folder or here, here) for folder in sys.path]
    return digest_of_text(repr((own, sys.version, here, [names for names in installed if names])))


def key_of(part: Project) -> str:
    baseline = part.settings.baseline and "some"  # With one, a finding lists all the places that it stands for.
    settings = replace(
        part.settings, output_format="", baseline=baseline, strict=False, report_unused_suppressions=False
    )
    tables = [_table(part.root / name) for name in settings.extend_libraries]
    paths = [*map(str, part.files)], sorted(map(str, part.unreadable))
    rest = replace(part, settings=settings, files={}, unreadable=frozenset(), named=frozenset())
    return repr((rest, tables, paths))


def _contents(package: Path) -> list[tuple[str, str]]:
    found = []
    for folder, _, names in os.walk(package):
        for name in names:
            if name.endswith((".py", ".toml")) and not name.startswith("."):
                with open(path := os.path.join(folder, name), "rb") as stream:
                    found.append((path, digest(stream.read())))
    return sorted(found)


def _installed(folder: str, here: str) -> list[str]:
    """A distribution's folder names its version. `python -m` adds the working directory, where files come and go."""
    return [name for name in Disk().names(Path(folder)) if folder != here or name.endswith("-info")]


def _table(path: Path) -> str:
    try:
        return digest(read_bytes(path))
    except InputError:  # The analysis will say so.
        return ""
