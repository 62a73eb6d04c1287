"""Learn that a module has been imported, without importing it."""

import functools
import importlib
import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, cast

from d9m._core.scopes import ForkSafeLock


class ImportWatcher:
    """Reports each named module that is imported, before or during the watch. It may report one more than once.

    A module that is imported during the watch runs inside `around(name)`.
    """

    def __init__(
        self,
        names: Iterable[str],
        report: Callable[[str, ModuleType], None],
        around: Callable[[str], AbstractContextManager[None]] = lambda name: nullcontext(),
    ) -> None:
        self.names = dict.fromkeys(names)
        self.around = around
        self._report = report

    def start(self) -> None:
        """Begin a watch. Hold no lock that `report` takes: this waits for imports under way in other threads."""
        _finder.change(self, 1)
        try:
            for name in self.names:
                if (module := sys.modules.get(name)) is not None:
                    if getattr(getattr(module, "__spec__", None), "_initializing", True):
                        importlib.import_module(name)
                    self.imported(name)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        _finder.change(self, -1)

    def imported(self, name: str) -> None:
        module = sys.modules.get(name)
        # A folder of the user's that happens to be called `torch` imports as a package with a path and no file.
        if module is not None and (getattr(module, "__file__", None) or not hasattr(module, "__path__")):
            self._report(name, module)


class _Finder:
    """The one entry of ours in `sys.meta_path`, there while any watch lasts."""

    def __init__(self) -> None:
        self._watches: Counter[ImportWatcher] = Counter()
        self._searching: set[tuple[int, str]] = set()
        self._lock = ForkSafeLock()

    def change(self, watcher: ImportWatcher, step: int) -> None:
        with self._lock:
            self._watches = self._watches + Counter({watcher: step})
            if bool(self._watches) != (self in sys.meta_path):
                # A new list: an import that is under way in another thread would skip a finder of one that shrinks.
                others = [each for each in sys.meta_path if each is not self]
                sys.meta_path = [self, *others] if self._watches else others

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        search = (threading.get_ident(), name)
        if search in self._searching or not any(name in each.names for each in self._watches):
            return None
        self._searching.add(search)  # Other import hooks also ask every finder, this one included.
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searching.remove(search)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = cast(Any, _WatchedLoader(spec.loader, lambda: self._importing(name)))
        return spec

    @contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        with ExitStack() as stack:
            for watcher in self._watches:
                if name in watcher.names:
                    stack.enter_context(watcher.around(name))
            yield
        for watcher in self._watches:
            if name in watcher.names:
                watcher.imported(name)


class _WatchedLoader:
    """Stands in for a module's loader until the module runs, and leaves no trace on it."""

    def __init__(self, loader: Any, around: Callable[[], AbstractContextManager[None]]) -> None:
        self._loader = loader
        self._around = around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ is not None and cast(object, module.__spec__.loader) is self:
            module.__loader__ = module.__spec__.loader = self._loader
        with self._around():
            self._loader.exec_module(module)


@functools.cache
def exists(name: str) -> bool:
    """Whether a package that is imported has this module. If it is not made of files, that is taken on trust."""
    root, *parts = name.split(".")
    path = getattr(sys.modules[root], "__path__", ())
    if name in sys.modules or not any(map(os.path.isdir, path)):
        return True
    for part in parts:
        if (spec := PathFinder.find_spec(part, list(path))) is None:
            return False
        path = [os.path.join(each, part) for each in path] if spec.submodule_search_locations is not None else []
    return True


def release(package: ModuleType) -> tuple[int, ...]:
    """Its major and minor version, or nothing while it has none."""
    return tuple(map(int, re.findall(r"\d+", getattr(package, "__version__", ""))[:2]))


def submodules(package: str, *names: str) -> Callable[[str], Any]:
    """A `__getattr__` that imports the public modules of `package` on first use, since they import a framework."""

    def load(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return load


_finder = _Finder()
