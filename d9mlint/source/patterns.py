"""The path patterns of `exclude` and `per-file-ignores`."""

import os
import re
from fnmatch import translate
from functools import cache
from pathlib import Path


def matches(path: Path, pattern: str, folder: Path) -> bool:
    """Whether a pattern fits a file or a folder above it: by its name, or by its path from the settings' folder."""
    base, name = os.path.join(folder, ""), str(path)
    if not name.startswith(base):
        return False
    parts, regex = name[len(base) :].split(os.sep), _compiled(pattern)
    return any(regex.match(part) or regex.match("/".join(parts[:end])) for end, part in enumerate(parts, 1))


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """`**/` may stand for no folder at all."""
    bare = pattern.removeprefix("./").removeprefix("**/").strip("/")
    spellings = (translate(bare), translate(bare.replace("/**/", "/")))
    return re.compile("|".join(spellings), re.IGNORECASE if os.name == "nt" else 0)
