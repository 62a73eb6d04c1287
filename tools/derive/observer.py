"""The process that imports one library and writes a note on each of its callables that matters."""

import ast
import gc
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from d9mlint.source.project import Project
from d9mlint.source.settings import Settings
from d9mlint.tables.index import Tables
from tools.derive import sandbox
from tools.derive.notes import MAKE, USE, Note
from tools.derive.subjects import SUBJECTS, Subject


def open_tables(*, with_derived: bool) -> Tables:
    return Tables(Project(Path(), Settings(), {}, [], {}, frozenset(), frozenset()), with_derived=with_derived)


def observe(module: str, only: str = "") -> list[Note]:
    """With `only`, just the callables that have a name in which this pattern is found."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        places = filter(None, (str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")))
        environment = sandbox.environment(scratch) | {"PYTHONPATH": os.pathsep.join(places)}
        command = [sys.executable, "-m", __name__, module, only]
        done = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True, timeout=3600)
        if done.returncode:
            raise RuntimeError(f"could not observe {module}:\n{done.stderr[-2000:]}")
        return list(map(Note.from_json, json.loads((scratch / "notes.json").read_text())))


def _notes(subject: Subject, only: str) -> Iterator[Note]:
    from tools.derive import callables
    from tools.derive.source_draws import UNCLEAR, Reader
    from tools.derive.streams import Streams
    from tools.derive.trials import Trial, names_of_class

    def describe(public: callables.Public) -> Note:
        kind = "method" if public.owner else "class" if inspect.isclass(public.target) else "function"
        parameters = public.parameters.values()
        note = Note(public.names, kind, [p.name for p in parameters if p.kind < p.VAR_POSITIONAL], seed=public.seeds)
        note.defaults = {p.name: code for p in parameters if (code := _literal(p.default))}
        note.bases = names_of_class(public.target)[1:] if kind == "class" else []
        note.returns = _annotated_result(public, names_of_class) if kind != "class" else []
        return note

    streams = cache(lambda: Streams(subject))

    def run(public: callables.Public) -> dict[str, Any]:
        note = describe(public)
        Trial(subject, streams(), public).fill(note)
        return asdict(note)

    publics = [p for p in callables.public_callables(subject) if any(re.search(only, name) for name in p.names)]
    gc.freeze()  # Scanning all that a framework imports would take most of the time.
    gc.enable()
    suspects = {public for public in publics if callables.is_suspect(public, subject.module)}
    groups: dict[int, list[callables.Public]] = {}
    for public in publics:
        if public in suspects and not any(callables.fetches(p, subject.module) for p in (public, public.owner) if p):
            groups.setdefault(callables.family(public), []).append(public)
    chosen = [public for group in groups.values() for public in dict.fromkeys((group[0], group[-1]))]
    ran = {p: Note.from_json(r) for p, r in zip(chosen, sandbox.confined(run, chosen), strict=True) if r and r["ran"]}
    for group in groups.values():
        if best := max((ran[public] for public in group if public in ran), key=lambda n: len(n.draws), default=None):
            ran |= {
                public: replace(best, names=public.names, defaults=describe(public).defaults)
                for public in group
                if public not in ran
            }
    reader = Reader(subject, open_tables(with_derived=False))
    for public in publics:
        note = ran.get(public) or describe(public)
        if public in suspects and all(
            note.defaults.get(name) == "None" for name in note.seed[:1]
        ):  # Any other seed leaves nothing to chance.
            read = []
            with suppress(Exception):  # Any name in its source may stand for an object that raises at a touch.
                read = reader.draws(
                    public, [s for s in (MAKE, USE) if s not in note.ran or (note.is_idle and s == USE)]
                )
            note.draws = note.draws + [draw for draw in read if draw.stream != UNCLEAR]
            note.is_unclear = any(draw.stream == UNCLEAR for draw in read)
        if note.kind != "method" or public in suspects or note.returns == ["self"]:
            yield note


def _literal(value: object) -> str:
    is_plain = type(value) in (type(None), bool, int, float, str, tuple)
    with suppress(ValueError, SyntaxError):
        return repr(value) if is_plain and ast.literal_eval(repr(value)) == value else ""
    return ""


def _annotated_result(public: Any, names_of_class: Any) -> list[str]:
    with suppress(TypeError, ValueError):
        signature = inspect.signature(public.target)
        annotation = signature.return_annotation
        result = _written(annotation)
        if public.owner:
            is_own = result in ("Self", getattr(public.owner.target, "__name__", ""))
            return ["self"] if is_own and "self" in signature.parameters else []
        first = _written(next((parameter.annotation for parameter in signature.parameters.values()), None))
        if getattr(annotation, "__constraints__", None):  # A type variable for one of a few classes.
            return ["first"] if first == result else ["item"] if f"[{result}]" in first else []
        if inspect.isclass(annotation) and annotation is not signature.empty:
            return list(names_of_class(annotation))
    return []


def _written(annotation: object) -> str:
    return re.sub(r"\w+\.|[~'\"]|<class |>", "", str(annotation))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    gc.disable()
    sandbox.refuse_network()
    chosen = SUBJECTS.get(sys.argv[1]) or Subject(sys.argv[1])
    Path("notes.json").write_text(json.dumps([asdict(note) for note in _notes(chosen, sys.argv[2])]))
