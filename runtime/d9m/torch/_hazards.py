NAMES: frozenset[str] = frozenset()


def may_exist(op: str) -> bool:
    return True
