"""The error and the warning, what they report, and their text."""

import textwrap
from collections.abc import Mapping
from typing import NamedTuple

from d9m._core.frames import Site

_WIDTH = 100


class NondeterminismError(RuntimeError):
    """An operation cannot give the same result on every run."""

    # It holds a message and nothing else, since DataLoader and Keras rebuild an error as `type(error)(text)`.
    __module__ = "d9m"


class NondeterminismWarning(UserWarning):
    """Something may keep a run from repeating, or cannot be checked, and the run goes on."""

    __module__ = "d9m"


class Offence(NamedTuple):
    """An op or a kernel that may give another result on each run."""

    op: str
    problem: str  # Completes a sentence that begins with the op.
    why: str
    remedy: str
    # What exempts it in `allow`, with the one to suggest first. A kernel's is `kernel:NAME`.
    names: tuple[str, ...] = ()


class Refusal(NamedTuple):
    """A framework's refusal to run an op in deterministic mode.

    `op`, `why` and `remedy` serve when no row of the library's table knows the op.
    """

    library: str
    text: str  # The one line of the framework's message that refuses.
    op: str
    problem: str
    why: str
    remedy: str


class Place(NamedTuple):
    """Where something happened."""

    site: Site | None = None
    forward: Site | None = None  # In a backward pass, the line that made the node.
    module: str | None = None  # The module's path in its model.
    thread: int | None = None  # The thread whose guard judges it, if not the running one.

    @property
    def cause(self) -> Site | None:
        return self.forward or self.site


def describe(offence: Offence, place: Place) -> str:
    accept = f'To accept the variation, use `guard(allow=["{offence.names[0]}"])`' if offence.names else None
    return explain(f"`{offence.op}` {offence.problem}", place, offence.why, offence.remedy, accept)


def explain(heading: str, place: Place, why: str, remedy: str, more: str | None = None) -> str:
    blocks = [heading]
    if place.cause is not None:
        blocks.append(_quote(place.cause, f" (module `{place.module}`)" if place.module else ""))
    if place.forward is not None and place.site is not None and place.site[:2] != place.forward[:2]:
        blocks[-1] += "\n" + _quote(place.site, " (backward pass)")
    advice = [_paragraph("  why:  ", why), _paragraph("  help: ", remedy)]
    blocks.append("\n".join([*advice, _paragraph(" " * 8, more)] if more else advice))
    return "\n\n".join(blocks)


def summary(offences: Mapping[tuple[str, str], int]) -> str:
    width = max(len(where) for _, where in offences)
    lines = [f"  {where:<{width}}  `{op}`, {_count(calls, 'call')}" for (op, where), calls in offences.items()]
    return "\n".join([f"d9m summary: {_count(len(offences), 'nondeterministic op')} ran", *lines])


def _quote(site: Site, note: str) -> str:
    heading = f"  {site}, in {site.function}{note}"
    return f"{heading}\n    {site.text}" if site.text else heading


def _paragraph(label: str, text: str) -> str:
    return textwrap.fill(
        text.removesuffix(".") + ".",
        _WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
