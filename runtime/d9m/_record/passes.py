"""Number the ops of a replay, so that each is set beside its twin even if others come or go between them."""

from collections import Counter

_MOST_ALIKE = 2000  # Or a loop that prepares the data would leave no room for the model.
_MOST = 500_000


class Passes:
    def __init__(self) -> None:
        self._counts: Counter[object] = Counter()
        self._total = 0

    def count(self, *key: object) -> int | None:
        """How many ops with this key there have now been, or None if this one is to be left out."""
        if self._counts[key] >= _MOST_ALIKE or self._total >= _MOST:
            return None
        self._total += 1
        self._counts[key] += 1
        return self._counts[key]
