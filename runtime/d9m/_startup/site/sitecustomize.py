"""Make the calls that `d9m._startup` asked for. Any Python that the command starts imports this, however old."""

import importlib
import importlib.util
import json
import os
import sys
import traceback

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _run_the_hidden_one() -> None:
    """Leave the path as it would have been, and import the `sitecustomize` that this one hides."""
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _FOLDER]
    ours = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize") is not None:
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _import_our_package() -> None:
    """This Python may have no d9m, or another release than the one that made the settings."""
    package = os.path.dirname(os.path.dirname(_FOLDER))
    spec = importlib.util.spec_from_file_location("d9m", os.path.join(package, "__init__.py"))
    if "d9m" not in sys.modules and spec is not None and spec.loader is not None:
        sys.modules["d9m"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _make_the_calls() -> None:
    calls = json.loads(os.environ.get("D9M_STARTUP", "{}"))
    if calls and sys.version_info[:2] < (3, 10):
        sys.stderr.write("d9m needs Python 3.10 or later, and does not cover " + sys.executable + "\n")
        return
    try:
        for target, settings in calls.items():
            _import_our_package()
            module, _, function = target.partition(":")
            getattr(importlib.import_module(module), function)(settings)
    except Exception:  # Python would print one line and run the program without us.
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(2)


try:
    _run_the_hidden_one()
finally:
    _make_the_calls()
