"""The work itself, in this process or another. Each job returns plain data."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from d9mlint.analysis.modules import is_test
from d9mlint.cache.records import Encoder
from d9mlint.cache.sketches import Sketcher, whole
from d9mlint.cache.store import digest_of_text
from d9mlint.cache.watching import WatchedFile, WatchedNames
from d9mlint.checks import RULES, run_checks
from d9mlint.source.errors import InputError
from d9mlint.source.files import SourceFile
from d9mlint.source.project import Project
from d9mlint.source.suppressions import Suppressions

if TYPE_CHECKING:
    from d9mlint.analysis.program import Program

Record = dict[str, Any]


def syntax_errors(files: Iterable[SourceFile]) -> dict[str, str]:
    """For files whose trees are not needed. Each is dropped at once."""
    return _parse(map(copy.copy, files))


def analyse_part(part: Project, *, is_alone: bool) -> Record:
    """A part that is not alone is analysed on copies, so that its trees go when it is done."""
    if not is_alone:
        part = replace(part, files={path: copy.copy(file) for path, file in part.files.items()})
    errors = _parse(file for file in part.files.values() if not is_test(file))
    try:
        return _analyse(part, errors)
    except InputError:  # A test's file is parsed only once it is needed.
        if not (more := _parse(file for file in part.files.values() if is_test(file))):
            raise
        return _analyse(part, errors | more)


def _parse(files: Iterable[SourceFile]) -> dict[str, str]:
    errors = {}
    for file in files:
        try:
            _ = file.tree
        except InputError as error:
            errors[str(file.path)] = str(error)
    return errors


def _analyse(part: Project, errors: dict[str, str]) -> Record:
    from d9mlint.analysis.program import Program  # A cached run has no need of the interpreter.
    from d9mlint.cache.reach import with_reach

    files = {path: file for path, file in part.files.items() if str(path) not in errors}
    if not part.settings.no_cache:
        files = {path: WatchedFile(file) if type(file) is SourceFile else file for path, file in files.items()}
    named, suppressions = WatchedNames(part.named), Suppressions(part.settings, RULES)
    unreadable = part.unreadable.union(map(Path, errors))
    program = Program(replace(part, files=files, unreadable=unreadable, named=cast(frozenset[Path], named)))
    encoder = Encoder(list(part.files))
    record = {
        "findings": encoder.findings(with_reach(program, run_checks(program, suppressions.covers))),
        "used": sorted((str(path), row, rule) for path, row, rule in suppressions.used),
        "errors": errors,
    }
    return record if part.settings.no_cache else record | _inputs(part, program, named, encoder.files)


def _inputs(part: Project, program: "Program", named: WatchedNames, pointed_into: set[SourceFile]) -> Record:
    """What must be the same for the record to hold. Most files may change in ways that their sketches do not show."""
    modules = program.modules
    sketcher = Sketcher(modules, program.leads, modules.searches)

    def sketch(file: SourceFile | None) -> object:
        if type(file) is not WatchedFile or file.is_read_whole or file in pointed_into:
            return None
        read = file.functions_read()
        return read, sketcher.sketch(file, None if read is None else set(read))

    return {
        "texts": [whole(file) for file in part.files.values()],
        "sketches": [sketch(program.project.files.get(path)) for path in part.files],
        "patterns": [(pattern.pattern, pattern.flags) for pattern in modules.searches],
        "leads": sorted(program.leads.names),
        "disk": [(*question, digest_of_answer(answer)) for question, answer in modules.disk.answers.items()],
        "named": [(str(path), answer) for path, answer in named.answers.items()],
    }


def digest_of_answer(answer: object) -> object:
    return answer if answer is None or type(answer) is bool else digest_of_text(repr(answer))
