"""Make a library look like a release that has renamed something."""

import sys
from types import ModuleType


def remove(name, monkeypatch):
    """Delete a name or, if it belongs to a compiled class, what leads to it."""
    path, *parts, last = name.split(".")
    owner = sys.modules[path]
    for part in parts:
        path += f".{part}"
        owner = sys.modules.get(path) or (getattr(owner, part[:-2])() if part.endswith("()") else getattr(owner, part))
    if path.startswith("torch.") and path in sys.modules and hasattr(type(owner), "__getattr__"):
        monkeypatch.setitem(sys.modules, path, ModuleType(path))  # It looks its names up elsewhere.
    elif last in getattr(owner, "__dict__", ()):
        monkeypatch.delattr(owner, last) if isinstance(owner, type) else monkeypatch.delitem(vars(owner), last)
    else:
        remove(path, monkeypatch)
