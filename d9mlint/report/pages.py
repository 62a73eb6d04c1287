"""What d9mlint says about each rule."""

from importlib.resources import files

from d9mlint.source.suppressions import UNUSED

_UNUSED_PAGE = f"""\
# {UNUSED}

A `# d9mlint: ignore[...]` comment suppresses nothing, and would hide a new finding on its line.

This is reported only with `--report-unused-suppressions`, or the setting of that name.
"""


def page(rule: str) -> str:
    return _UNUSED_PAGE if rule == UNUSED else files("d9mlint_rules").joinpath(f"{rule}.md").read_text(encoding="utf-8")


def summary(rule: str) -> str:
    return " ".join(page(rule).split("\n\n")[1].split())
