NAMES: frozenset[str] = frozenset()
