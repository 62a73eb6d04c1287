"""Make the calls that `d9m._startup` asked for. Any Python that the command starts imports this, however old."""

# mypy: allow-untyped-defs, allow-untyped-calls

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_NOTEBOOK_RUNNER = os.path.join("d9mlint", "commands", "notebook.py")  # It only passes cells on to the kernel.


class _Borrowed:
    """The modules that only we have imported, kept out of `sys.modules` so that they hide no namesake of the user's.

    It is a finder, which gives each back once the program's own import leads to the same file.
    """

    def __init__(self, names):
        self._modules = {name: sys.modules.pop(name) for name in names}

    def find_spec(self, name, path=None, target=None):
        if path is not None or name not in self._modules:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, None) for each in later if hasattr(each, "find_spec"))), None)
        if spec is not None and spec.origin == self._modules[name].__file__:
            # Making an extension's module again would initialise it again.
            vars(spec.loader).update(create_module=lambda _: None, exec_module=lambda _: self._give_back(name))
        return spec

    def _give_back(self, package):
        for name in [each for each in list(self._modules) if each.partition(".")[0] == package]:
            sys.modules[name] = self._modules.pop(name)


def _run_the_hidden_one():
    """Leave the path as it would have been, and import the `sitecustomize` that this one hides."""
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _FOLDER]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _make_the_calls():
    import importlib.util
    import json

    # This Python may have no d9m, or another release than the one that made the settings.
    package = os.path.dirname(os.path.dirname(_FOLDER))
    spec = importlib.util.spec_from_file_location("d9m", os.path.join(package, "__init__.py"))
    if "d9m" not in sys.modules and spec is not None and spec.loader is not None:
        sys.modules["d9m"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    for target, settings in json.loads(os.environ["D9M_STARTUP"]).items():
        name, _, function = target.partition(":")
        getattr(importlib.import_module(name), function)(settings)


def _arrive():
    path, present = sys.path[:], set(sys.modules)
    library = os.path.dirname(os.__file__)
    sys.path.sort(key=lambda entry: entry not in (library, os.path.join(library, "lib-dynload")))
    try:
        _make_the_calls()
    except Exception:  # Python would print one line and run the program without us.
        sys.__excepthook__(*sys.exc_info())
        sys.stderr.flush()
        os._exit(2)
    sys.path[:] = path
    # The interpreter itself looks for `threading` and `warnings` there, and cannot tell that they were used.
    new = set(sys.modules).difference(present, ["importlib", "threading", "warnings"])
    files = {name for name in new & sys.stdlib_module_names if getattr(sys.modules[name].__spec__, "has_location", 0)}
    sys.meta_path.insert(0, _Borrowed([name for name in new if name.partition(".")[0] in files]))


try:
    _run_the_hidden_one()
finally:
    if "D9M_STARTUP" in os.environ and sys.version_info[:2] < (3, 10):
        sys.stderr.write("d9m needs Python 3.10 or later, and does not cover " + sys.executable + "\n")
    elif "D9M_STARTUP" in os.environ and not sys.argv[0].endswith(_NOTEBOOK_RUNNER):
        _arrive()
