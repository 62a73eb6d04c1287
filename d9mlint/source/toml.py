"""Reading TOML with errors fit for users."""

import sys
from pathlib import Path
from typing import Any

from d9mlint.source.disk import decode, read_bytes
from d9mlint.source.errors import InputError
from d9mlint.source.files import display

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(decode(path, read_bytes(path)))
    except ValueError as error:
        raise InputError(f"{display(path)}: not valid TOML: {error}") from None
    except RecursionError:
        raise InputError(f"{display(path)}: cannot read: the values are nested too deeply") from None
