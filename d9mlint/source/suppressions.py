"""`# d9mlint: ignore[rule-name]` comments."""

import contextlib
import re
import tokenize
from collections.abc import Callable, Collection

from d9mlint.source.errors import InputError
from d9mlint.source.files import SourceFile, display
from d9mlint.source.settings import require_rules

_MARKER = re.compile(r"#\s*d9mlint:\s*(?:ignore|disable|noqa)\b\s*(?:(?<=ignore)\[([^\]]+)\])?")


def read_suppressions(
    file: SourceFile, rules: Collection[str], complain: Callable[[InputError], None]
) -> dict[int, set[str]]:
    """The rules that are suppressed on each row."""
    rows: dict[int, set[str]] = {}
    if "d9mlint:" not in file.text:
        return rows
    lines = (line.rstrip("\r\n") + "\n" for line in file.lines)
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(lambda: next(lines, "")):
            if token.type != tokenize.COMMENT or not (found := _MARKER.findall(token.string)):
                continue
            place = f"{display(file.path)}:{token.start[0]}"
            names = [name.strip() for name in ",".join(found).split(",") if name.strip()]
            rows[token.start[0]] = set(names)
            try:
                if not names:
                    raise InputError(f"{place}: a suppression must name its rule: `# d9mlint: ignore[rule-name]`")
                require_rules(names, rules, place)
            except InputError as error:
                complain(error)
    return rows
