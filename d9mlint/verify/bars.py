"""Take the passing states of progress bars out of what a run prints."""

import itertools
import re
from collections.abc import Iterable, Iterator

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08")
_TQDM = re.compile(
    r"(?P<title>.*?) *(?:(?P<percent>\d+)%\|.*?\| *\S+|\S+( \w+)?) \[[\d:]{5,}[^,\]]*,[^,\]]*(?P<news>.*?)\]"
)
_KERAS = re.compile(r" *(\d+)/(\d+|Unknown) +(?:━|\[[=>.]{5}|\d+s \d)")


def shown_lines(lines: Iterable[str]) -> Iterator[str]:
    """What was printed, less the passing states of progress bars, of which timing decides how many are drawn."""
    waiting = None  # Keras may draw a full bar twice.
    unfinished = None  # A bar that a `break` ended is known for one only if nothing is drawn after it.
    for line, following in itertools.pairwise(itertools.chain(lines, [""])):
        states = _ESCAPE.sub("", line).rstrip("\r\n").split("\r")
        has_bar, unfinished = False, None if states[1:] else unfinished
        for number, state in enumerate(states, 1):
            if bar := _KERAS.match(state):
                waiting = state.strip() if bar[1] == bar[2] else waiting
                continue
            if bar := _TQDM.match(state):
                has_bar, state = True, state[bar.end() :]
                is_final = number == len(states) and not state.strip() and "\x1b[A" not in following
                if is_final and (bar["news"] or re.search(r"\d\.\d", bar["title"])):
                    numbers = f"{bar['title']}{bar['news']}"
                    state, unfinished = (
                        (numbers, None) if bar["percent"] in (None, "100") else ("", numbers * ("\n" in line))
                    )
            if state.strip():
                yield from filter(None, [waiting, state.strip() if has_bar else state.rstrip()])
                waiting = None
    yield from filter(None, [waiting, unfinished])
