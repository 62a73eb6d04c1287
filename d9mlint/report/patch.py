"""The change to a file as a unified diff, which `git apply` and `patch` take."""

import difflib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from d9mlint.source.files import SourceFile, display

_NEEDS_QUOTES = re.compile(r'["\\\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]')


def header(path: Path) -> list[str]:
    name = Path(display(path)).as_posix()
    return [f"--- {_spelled(f'a/{name}')}\n", f"+++ {_spelled(f'b/{name}')}\n"]


def hunks(old: SourceFile, new: SourceFile) -> Iterator[str]:
    """To those tools, only a line feed ends a line."""
    mark = "\ufeff" * (old.encoding == "utf-8-sig")
    before, after = (re.findall(r"[^\n]*\n|[^\n]+", mark + file.content) for file in (old, new))
    for line in list(difflib.unified_diff(before, after))[2:]:
        yield from [line] if line.endswith("\n") else [f"{line}\n", "\\ No newline at end of file\n"]


def _spelled(name: str) -> str:
    """As git does. `patch` needs a tab to find the end of a name that has a space."""
    if not _NEEDS_QUOTES.search(name):
        return name + "\t" * (" " in name)
    return '"' + _NEEDS_QUOTES.sub(lambda found: "".join(f"\\{b:03o}" for b in os.fsencode(found[0])), name) + '"'
