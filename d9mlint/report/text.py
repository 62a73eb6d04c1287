"""Small helpers for what is printed."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Text from a file, with nothing in it that a terminal would obey."""
    return _CONTROL.sub("?", re.sub(r"\s+", lambda gap: " " if "\n" in gap[0] or "\r" in gap[0] else gap[0], text))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def excerpts(one: str, other: str, reach: int) -> list[str]:
    """The part of each line around their first difference."""
    at = next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
    start, end = max(at - reach, 0), at + reach
    return ["..." * (start > 0) + line[start:end] + "..." * (end < len(line)) for line in (one, other)]
