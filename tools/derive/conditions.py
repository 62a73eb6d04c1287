"""A row's `when`, from the arguments that started or stopped a draw."""

from tools.derive.notes import Draw, Note

_MODES = ("training", "train")  # A caller mostly passes its own mode, which the analyzer cannot know.


def condition(note: Note, draw: Draw) -> tuple[str, list[str]]:
    """The expression, and the parameters that it reads."""
    unless = [pair for pair in draw.unless if pair not in (("p", "0.0"), ("prob", "0.0"))]
    if draw.purpose == "weights":
        unless += [("pretrained", "True")] * ("pretrained" in note.defaults)
        unless += [("weights", "object()")] * (note.defaults.get("weights") == "None")
    stops, starts = _grouped(note, unless), _grouped(note, draw.given)
    clauses = [_is_none_of(name, note.defaults[name], codes) for name, codes in stops.items()]
    if either := [_is_one_of(name, note.defaults[name], codes) for name, codes in starts.items()]:
        clauses.append(f"({' or '.join(either)})" if clauses and len(either) > 1 else " or ".join(either))
    return " and ".join(clauses), [*stops | starts]


def is_for_training(draw: Draw) -> bool:
    return any(name in _MODES for name, _ in (*draw.given, *draw.unless))


def _grouped(note: Note, pairs: list[tuple[str, str]]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, code in pairs:
        if name in note.defaults and name not in _MODES:
            groups.setdefault(name, []).append(code)
    return groups


def _is_none_of(name: str, default: str, codes: list[str]) -> str:
    if codes[0] in ("True", "False"):
        return f"not {name}" if codes[0] == "True" else name
    if codes == ["None"]:
        return f"{name} is not None"
    if default == "None" and not codes[0].startswith("'"):
        return f"{name} is None"
    return f"{name} != {codes[0]}" if len(codes) == 1 else f"{name} not in ({', '.join(codes)})"


def _is_one_of(name: str, default: str, codes: list[str]) -> str:
    if codes[0] in ("True", "False"):
        return name if codes[0] == "True" else f"not {name}"
    if codes == ["None"]:
        return f"{name} is None"
    if codes[0].startswith("'"):
        return f"{name} == {codes[0]}" if len(codes) == 1 else f"{name} in ({', '.join(codes)})"
    return f"{name} is not None" if default == "None" else f"{name} != {default}"
