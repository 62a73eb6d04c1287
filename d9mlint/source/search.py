"""Searching the text of a file."""

import re
from functools import cache

from d9mlint.source.files import SourceFile

SEED = re.compile(r"seed|random_?state", re.IGNORECASE)
DETERMINISM = re.compile(r"determin(ism|istic)|reproduc", re.IGNORECASE)
SEEDING = re.compile(f"{SEED.pattern}|{DETERMINISM.pattern}", re.IGNORECASE)

_LETTERS = {r"\.": "\u02bc", r"\(": "\u02bb"}  # They stand for these marks, which are part of a word here.
_MARKS = {ord(letter): escaped[1] for escaped, letter in _LETTERS.items()}


def unwatched(file: SourceFile) -> SourceFile:
    """The file behind a stand-in of the cache's. Whatever is learnt from it must go into `engine.sketches`."""
    return getattr(file, "original", file)


def matches(pattern: re.Pattern[str], file: SourceFile) -> bool:
    text = unwatched(file).text
    return any(word in text for word in _words_of(pattern)) and bool(pattern.search(text))


@cache
def _words_of(pattern: re.Pattern[str]) -> list[str]:
    """A match holds one of these words. Looking for them is many times faster than a search that starts with `\\b`."""
    special = r"\\[bBwWsSdDn\W]|\[\^?\]?(?:\\.|[^]\\])*\]"
    bare, count = re.sub(special, lambda found: _LETTERS.get(found[0], "#"), pattern.pattern), 1
    while count:
        bare, count = re.subn(r"\([^()]*\)", "#", bare)
    if pattern.flags & (re.IGNORECASE | re.VERBOSE) or "\\" in bare:
        return [""]
    options = re.sub(r".(?:[?*]|\{[\d,]*\})", "#", bare).split("|")
    return [max(re.findall(r"\w+", option), key=len, default="").translate(_MARKS) for option in options]
