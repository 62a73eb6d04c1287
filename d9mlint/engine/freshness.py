"""Whether a stored record still holds."""

import re
from dataclasses import replace
from pathlib import Path

from d9mlint.analysis.disk import Disk
from d9mlint.analysis.leads import Leads
from d9mlint.analysis.modules import Modules
from d9mlint.engine.jobs import Record, digest_of_answer, syntax_errors
from d9mlint.engine.sketches import Sketcher, whole
from d9mlint.source.errors import InputError
from d9mlint.source.parser import OUT_OF_MEMORY
from d9mlint.source.project import Project


def renewed(record: Record, part: Project) -> Record | None:
    """The record itself if no file has changed, a copy for the new texts if no change matters, and otherwise None."""
    disk = Disk(part.documents)
    if any((Path(path) in part.named) != answer for path, answer in record["named"]):
        return None
    if any(digest_of_answer(disk.ask(question, path)) != answer for question, path, answer in record["disk"]):
        return None
    doubtful = {path: error for path, error in record["errors"].items() if error.endswith(OUT_OF_MEMORY)}
    if syntax_errors(part.files[Path(path)] for path in doubtful) != doubtful:
        return None
    texts = [whole(file) for file in part.files.values()]
    if texts == record["texts"]:
        return record
    rows = zip(part.files.values(), texts, record["texts"], record["sketches"], strict=True)
    changed = {file: sketch for file, new, old, sketch in rows if new != old}
    if not all(changed.values()):
        return None
    modules = Modules(replace(part, files={}))
    patterns = [re.compile(*pattern) for pattern in record["patterns"]]
    sketcher = Sketcher(modules, Leads(modules, record["leads"]), patterns)
    try:
        holds = all(sketcher.sketch(file, read) == sketch for file, (read, sketch) in changed.items())
    except InputError:
        return None
    return record | {"texts": texts} if holds else None
