"""Read from the state of Python's Mersenne Twister how it was seeded.

Seeding spreads a key over the state, and that can be run backwards. Entropy is a key of 624 words. A seed is a shorter
key, repeated to that length.
"""

import itertools

_N = 624
_TOP, _WORD = 0x80000000, 0xFFFFFFFF


def is_fresh_entropy(state: tuple[int, ...]) -> bool:
    """Judge 624 words and a position. After a first draw, entropy looks like a seed that was given long ago."""
    return state[0] == _TOP and state[-1] == _N and not _has_short_key(state)


def _has_short_key(words: tuple[int, ...]) -> bool:
    """Undo the two passes of the reference `init_by_array`, but for the first words, which each pass visits twice."""
    start = [19650218]
    for i in range(1, _N):
        start.append((_scrambled(start[-1], 1812433253) + i) & _WORD)
    between = {i: ((words[i] + i) ^ _scrambled(words[i - 1], 1566083941)) & _WORD for i in range(3, _N)}
    key = [(between[i] - (start[i] ^ _scrambled(between[i - 1], 1664525))) & _WORD for i in range(4, _N)]
    return (key[0], key[1]) in itertools.pairwise(key[1:])


def _scrambled(word: int, factor: int) -> int:
    return (word ^ word >> 30) * factor & _WORD
