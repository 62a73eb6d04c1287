"""The manual's lists of libraries and ops, made from the tables. Run this module to rewrite them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from d9mlint.tables import reader

_DOCS = Path(__file__).parents[2] / "docs"
_SUMMARY = re.compile(r"# \S+ (\S+): (\d+) run, (\d+) read, (\d+) signature, (\d+) missing")
_LIST = re.compile(r"(?<=<!-- tools\.derive\.manual -->\n).*?(?=<!-- end -->)", re.DOTALL)


def libraries() -> str:
    derived, others, totals = [], [], [0, 0, 0, 0]
    for library in reader.builtin():
        path = reader.DERIVED / f"{library.modules[0]}.toml"
        if found := path.is_file() and _SUMMARY.search(path.read_text("utf-8")):
            counts = list(map(int, found.groups()[1:]))
            totals = [total + count for total, count in zip(totals, counts, strict=True)]
            derived.append(f"{library.library} {found[1]}" + (f" ({_covered(counts)})" if counts[-1] else ""))
        elif library.library != "python":
            others += library.modules
    run, read, signature, missing = totals
    return (
        f"**Derived by running them**, with any coverage below 100%: {', '.join(derived)}.\n\n"
        f"That is {_covered(totals)} of {sum(totals):,} callables: {run:,} were run, {read:,} read, "
        f"{signature:,} known by signature, and {missing:,} have no row.\n\n"
        f"**Not derived:** the standard library, {_listed(others)}.\n"
    )


def ops() -> str:
    modules: dict[str, set[str]] = defaultdict(set)
    replaced: set[tuple[str, str]] = set()
    faulty: set[tuple[str, str]] = set()
    for library in reader.builtin():
        for row in library.rows:
            for name in filter(None, map(row.equivalent_of, row.names)):
                module, _, last = name.rpartition(".")
                modules[module].add(last)
            if row.substituted:
                replaced.add((row.library.framework, row.op))
            elif row.strict in ("raises", "varies") and "<" not in row.versions:
                faulty.add((row.library.framework, row.op))
    functions = set().union(*modules.values())
    lines = ["| Module | Replacements |", "| --- | --- |"]
    lines += [f"| `{module}` | {_listed(_by_dimension(names))} |" for module, names in sorted(modules.items())]
    groups = _listed(op for _, op in replaced if op not in functions)
    lines += ["", f"The guard's `allow` takes these names, and also {groups}."]
    for framework in sorted({framework for framework, _ in replaced}):
        if names := _listed(op for owner, op in faulty - replaced if owner == framework):
            lines += ["", f"It takes these further ops of `{framework}`, which vary or are refused: {names}."]
    return "\n".join(lines) + "\n"


LISTS = {_DOCS / "libraries.md": libraries, _DOCS / "ops.md": ops}


def updated(page: Path) -> str:
    text, count = _LIST.subn(lambda _: LISTS[page](), page.read_text("utf-8"))
    if count != 1:
        raise ValueError(f"{page} must mark one place for its list")
    return text


def update() -> None:
    for page in LISTS:
        page.write_text(updated(page), "utf-8")


def _covered(counts: list[int]) -> str:
    return f"{100 * (sum(counts) - counts[-1]) // sum(counts)}%"


def _by_dimension(names: Iterable[str]) -> list[str]:
    """Names that differ only in their dimension, as one: `max_unpool{1,2,3}d`."""
    families: dict[str, list[str]] = defaultdict(list)
    for name in sorted(names):
        families[re.sub(r"\d(?=d$)", "{}", name)].append(name)
    return [
        family.format(f"{{{','.join(name[-2] for name in members)}}}") if len(members) > 1 else members[0]
        for family, members in families.items()
    ]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


if __name__ == "__main__":
    update()
