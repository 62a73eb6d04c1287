"""Run a function of ours at the start of every Python process of an unedited command.

Python finds `site/sitecustomize.py` through `PYTHONPATH`. For launchers that assign that variable there are two more
ways to it: `d9m.pth`, wherever d9mlint is installed, and the stand-ins for `python` in `bin`.
"""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

_CALLS = "D9M_STARTUP"
_PYTHON = r"python[\d.]*(?:\.exe)?'?"
_KEPT_OUT = rf"{_PYTHON}(?: +-[WX] *\S+| +-[bBdiOPqRsuvx]+)* +-[bBdiOPqRsuvx]*[EIS]|\benv +-i? [^;&|]*{_PYTHON} "
_HERE = os.path.dirname(os.path.abspath(__file__))


def environment(base: Mapping[str, str], target: str, settings: Mapping[str, Any]) -> dict[str, str]:
    """An environment in which Python first calls `target`, written `module:function`, with `settings`.

    Calls that this process or `base` already asks for are kept, and come first. Python's `-E`, `-I` and `-S` turn
    this off.
    """
    calls = {**asked(os.environ), **asked(base), target: dict(settings)}
    site, stand_ins = os.path.join(_HERE, "site"), os.path.join(_HERE, "bin")
    result = {**base, _CALLS: json.dumps(calls), "D9M_SITE": site, "PYTHONPATH": _ahead(site, base.get("PYTHONPATH"))}
    others = [each for each in base.get("PATH", "").split(os.pathsep) if each != stand_ins]
    if os.name == "posix" and any(os.path.exists(os.path.join(each, "python")) for each in others):
        result["PATH"] = _ahead(stand_ins, base.get("PATH"))
    return result


def asked(variables: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """The settings of each call that an environment asks for."""
    return dict(json.loads(variables.get(_CALLS, "{}")))


def is_kept_out(line: str) -> bool:
    """Whether a command line plainly starts a Python that will not see that environment."""
    return re.search(_KEPT_OUT, line) is not None


def _ahead(folder: str, path: str | None) -> str:
    return os.pathsep.join([folder, *(each for each in path.split(os.pathsep) if each != folder)]) if path else folder
