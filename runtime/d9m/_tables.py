"""Explain a refusal from the library tables that the analyzer also reads."""

import functools
import re
import sys
from collections.abc import Sequence
from traceback import FrameSummary
from typing import Any

from d9m._errors import Refusal


def explain(refusal: Refusal, frames: Sequence[FrameSummary], place: FrameSummary | None) -> Refusal:
    """Take the op's name, cause and remedy from the row that fits best, if any does."""
    rows = [row for row in _rows(refusal.library) if _fit(row, refusal.text)]
    if not rows:
        return refusal
    written = set(re.findall(r"\w+", place.line or "")) if place else set()
    called = {frame.name for frame in frames}
    phase = "backward" if called & {"backward", "_engine_run_backward"} else "forward"

    def rank(row: dict[str, Any]) -> tuple[int, bool, bool, bool]:
        # Several ops may share a kernel. Prefer one that the stack names, then one of this pass (`take` calls `put_`
        # in its backward pass), then the one that the kernel is named for.
        name = row.get("op", "").rpartition(".")[2]
        return (
            _fit(row, refusal.text),
            name in written | called,
            row.get("phase", "backward") == phase,
            name in refusal.text,
        )

    best = max(rows, key=rank)
    return refusal._replace(**{key: best[key] for key in ("op", "why", "remedy") if key in best})


def _fit(row: dict[str, Any], text: str) -> int:
    """The length of the row's longest fragment in `text`: `avg_pool3d` is also part of `adaptive_avg_pool3d`."""
    found = (fragment for fragment in row["refusal"] if re.search(rf"(?<![A-Za-z0-9]){re.escape(fragment)}", text))
    return max(map(len, found), default=0)


@functools.cache
def _rows(library: str) -> list[dict[str, Any]]:
    from importlib import resources

    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        text = resources.files("d9mlint_rules.libraries").joinpath(f"{library}.toml").read_text(encoding="utf-8")
    except (ImportError, OSError):
        return []  # A frozen application may have left the data out. The refusal must still be reported.
    return [row for row in tomllib.loads(text).get("call", []) if "refusal" in row]
