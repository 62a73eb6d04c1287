"""Run a function of ours at the start of every Python process of an unedited command."""

import json
import os
from collections.abc import Mapping
from typing import Any

_VARIABLE = "D9M_STARTUP"  # `site/sitecustomize.py` reads it.


def environment(base: Mapping[str, str], target: str, settings: Mapping[str, Any]) -> dict[str, str]:
    """An environment in which Python first calls `target`, written `module:function`, with `settings`.

    Calls that `base` already asks for are kept, and come first. Python's `-E`, `-I` and `-S` turn this off.
    """
    folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
    others = [each for each in base["PYTHONPATH"].split(os.pathsep) if each != folder] if base.get("PYTHONPATH") else []
    calls = {**json.loads(base.get(_VARIABLE, "{}")), target: dict(settings)}
    return {**base, _VARIABLE: json.dumps(calls), "PYTHONPATH": os.pathsep.join([folder, *others])}
