"""The list of libraries in docs/libraries.md, made from the tables."""

import re
from pathlib import Path

from d9mlint.tables import loading

PAGE = Path(__file__).parents[2] / "docs" / "libraries.md"
_SUMMARY = re.compile(r"# \S+ (\S+): (\d+) run, (\d+) read, (\d+) signature, (\d+) missing")
_LIST = re.compile(r"(?<=<!-- tools\.derive -->\n).*?(?=<!-- end -->)", re.DOTALL)


def listing() -> str:
    lines = ["| Library | Version | Callables | Run | Read | Signature | No row | Covered |", "| --- " * 8 + "|"]
    others, totals = [], [0, 0, 0, 0]
    for library in loading.builtin():
        path = loading.DERIVED / f"{library.modules[0]}.toml"
        if found := path.is_file() and _SUMMARY.search(path.read_text("utf-8")):
            counts = list(map(int, found.groups()[1:]))
            totals = [total + count for total, count in zip(totals, counts, strict=True)]
            lines.append(_line(library.library, found[1], counts))
        elif library.library != "python":
            others += library.modules
    by_hand = ", ".join(f"`{module}`" for module in sorted(others))
    return "\n".join(
        (*lines, _line("All", "", totals), "", f"Written by hand alone: the standard library, {by_hand}.\n")
    )


def update() -> None:
    PAGE.write_text(_LIST.sub(lambda _: listing(), PAGE.read_text("utf-8")), "utf-8")


def _line(title: str, version: str, counts: list[int]) -> str:
    total = sum(counts)
    covered = f"{100 * (total - counts[-1]) // total}%" if total else ""
    return f"| {' | '.join(map(str, (title, version, total, *counts, covered)))} |"
