"""Derive the rows of installed libraries, and write them to rules/libraries/derived."""

import argparse
import json
import sys
from dataclasses import asdict
from importlib import metadata, util
from pathlib import Path

from d9mlint.tables import reader
from tools.derive import coverage, manual
from tools.derive.notes import Note
from tools.derive.observer import observe, open_tables
from tools.derive.rows import Deriver
from tools.derive.subjects import SUBJECTS
from tools.derive.toml_output import as_toml


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.derive", description=__doc__)
    parser.add_argument("modules", nargs="*", metavar="MODULE", help="default: each one that is installed")
    parser.add_argument("--notes", type=Path, help="a folder that keeps what the runs showed, to use it again")
    parser.add_argument("--missing", action="store_true", help="list the callables that no row describes")
    options = parser.parse_args()
    for module in options.modules:
        if module not in SUBJECTS:
            parser.error(f"unknown module `{module}`; the modules are {', '.join(SUBJECTS)}")
        if not util.find_spec(module):
            parser.error(f"`{module}` is not installed")
    for module in options.modules or filter(util.find_spec, SUBJECTS):
        try:
            _derive(module, _notes(module, options.notes), options.missing)
        except RuntimeError as error:
            sys.exit(str(error))
    manual.update()


def _notes(module: str, folder: Path | None) -> list[Note]:
    if folder is None:
        return observe(module)
    path = folder / f"{module}.json"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([asdict(note) for note in observe(module)]))
    return list(map(Note.from_json, json.loads(path.read_text())))


def _derive(module: str, notes: list[Note], lists_missing: bool) -> None:
    by_hand = open_tables(with_derived=False)
    library = by_hand.library_of(module)
    assert library is not None
    table, path = Deriver(SUBJECTS[module], notes, by_hand).table(), reader.DERIVED / f"{module}.toml"
    path.write_text(as_toml(library, table, ""), "utf-8")
    reader.derived.cache_clear()
    tables = open_tables(with_derived=True)
    counts = coverage.counts(notes, tables)
    version = metadata.version(metadata.packages_distributions()[module][0]).partition("+")[0]
    summary = f"{library.library} {version}: {', '.join(f'{counts[kind]} {kind}' for kind in coverage.KINDS)}"
    path.write_text(as_toml(library, table, summary), "utf-8")
    print(summary)
    for note in filter(coverage.matters, notes) if lists_missing else ():
        if not coverage.is_covered(note, tables):
            print(f"  {note.names[0]}")


if __name__ == "__main__":
    main()
