"""Reading TOML with errors fit for users."""

import sys
from pathlib import Path
from typing import Any

from d9mlint.source.errors import InputError
from d9mlint.source.files import display, read_bytes

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_bytes(path).decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{display(path)}: not valid UTF-8, which TOML requires") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{display(path)}: not valid TOML: {error}") from None
