"""Which of the project's settings files a path means."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from d9mlint.analysis.doubts import Reason
from d9mlint.analysis.effects import Mark
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.values import Spelling
from d9mlint.source.documents import FORMATS, Document
from d9mlint.source.entries import Entry
from d9mlint.source.errors import InputError
from d9mlint.source.files import Site, SourceFile, display

_MOST_READ = 200
_OF_OTHER_TOOLS = re.compile(
    r"(^|/)(\.|tests/|fixtures/)|(^|/)(environment|conda|docker-compose|compose|mkdocs|codecov|package|pyproject|tsconfig|ruff)\b[^/]*$"
)
_WORD = re.compile(r"\w+")


def read(vm: Machine, path: Path, site: Site) -> Document | None:
    """A file that the program loads. One that cannot be read is doubt."""
    vm.emit(Mark("settings", site, str(path)))
    try:
        document = vm.modules.disk.document(path)
        document.root  # noqa: B018  It is parsed here.
    except InputError as error:
        vm.doubt(site, Reason.SETTINGS, str(error))
        return None
    return document


def matching(vm: Machine, pattern: str, site: Site) -> list[Path]:
    """The files whose paths end so. Where a program is started is not known, so the nearest to it come first."""
    tail = re.sub(r"^.*(?<![^/])\.\./|(?<![^/])\./", "", re.sub("/+", "/", pattern))
    found = vm.modules.disk.documents(tail if tail.startswith(("*", "/")) else f"*/{tail}")
    homes = (vm.now.script or site.file).path, site.file.path
    return sorted(found, key=lambda path: ([-_shared(path, home) for home in homes], len(path.parts)))


def chosen(
    vm: Machine, spelling: Spelling, formats: Sequence[str], site: Site, words: Iterable[str] = ()
) -> list[Document]:
    """The file that a path names, or those that it may name. `words` are keys that a library reads for the program."""
    formats = formats if is_exact(spelling) else formats[:1]  # A YAML loader takes JSON, but is seldom given any.
    paths = [path for path in matching(vm, spelling.pattern, site) if FORMATS[path.suffix] in formats]
    if is_exact(spelling):
        return [document for path in paths[:1] if (document := read(vm, path, site))]
    root, script = vm.modules.project.root, (vm.now.script or site.file).path
    paths = [path for path in paths if not _OF_OTHER_TOOLS.search(path.as_posix().removeprefix(root.as_posix()))]
    known = {*words, *(word for file in _files_at_work(vm, site) for word in _WORD.findall(file.text))}
    for folder in (folder for folder in script.parents if folder.is_relative_to(root)):
        near = _named_for([path for path in paths if path.is_relative_to(folder)], script, folder)
        if fitting := _fitting(vm, near[:_MOST_READ], known):
            folders = {document.path.parent for document in fitting}
            for path in near[:_MOST_READ]:
                if path.parent in folders:
                    read(vm, path, site)
            if len(near) > _MOST_READ:
                vm.doubt(site, Reason.SETTINGS, f"{len(near) - _MOST_READ} more files below {display(folder)}")
            return _without_bases(fitting)
    return []


def is_exact(spelling: Spelling) -> bool:
    return "*" not in spelling.pattern.rpartition("/")[2]


def _shared(path: Path, other: Path) -> int:
    return next((n for n, (a, b) in enumerate(zip(path.parts, other.parts, strict=False)) if a != b), 0)


def _files_at_work(vm: Machine, site: Site) -> set[SourceFile]:
    """The files on the way to the call, and those that the script imports."""
    script = vm.now.script or site.file
    imported = map(vm.modules.project.files.get, vm.modules.imports_of(script))
    return {script, site.file, *(f.scope.file for f in vm.active if hasattr(f, "scope")), *filter(None, imported)}


def _named_for(paths: list[Path], script: Path, folder: Path) -> list[Path]:
    """`train.py` takes the files in `options/train`, where a fair share of them are named for it."""
    stem = script.stem.lower()
    own = [path for path in paths if stem in re.split(r"[\W_]", path.relative_to(folder).as_posix().lower())]
    return own if 5 * len(own) >= len(paths) and len(own) > 1 else paths


def _fitting(vm: Machine, paths: list[Path], known: set[str]) -> list[Document]:
    """Those whose keys the code mentions. A project's other files have a common word or two at most."""
    scores: dict[Document, int] = {}
    for path in paths:
        with suppress(InputError):
            document = vm.modules.disk.document(path)
            if type(keys := document.root.value) is dict:
                score = len(known.intersection(keys))
                if 3 * score >= len(keys) or score > 3:
                    scores[document] = score
    best = max(scores.values(), default=0)
    return [document for document, score in scores.items() if score and 3 * score >= best]


def _without_bases(documents: list[Document]) -> list[Document]:
    """A file that another one includes is not run by itself, and its values may all be overridden."""
    named = {Path(text).name for file in documents for text in _texts(file.root) if Path(text).name != file.path.name}
    return [document for document in documents if document.path.name not in named] or documents


def _texts(root: Entry) -> Iterator[str]:
    for entry in root.value.values():
        for item in entry.value if type(entry.value) is list else (entry,):
            if type(item.value) is str and item.value.endswith(tuple(FORMATS)):
                yield item.value
