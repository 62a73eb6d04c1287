"""Learn that a module has been imported, without importing it."""

import importlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

from d9m._core.locks import ForkSafeLock


class ImportWatcher:
    """Reports each named module that is imported, before or during the watch. It may report one more than once.

    A module that is imported during the watch runs inside `around(name)`.
    """

    def __init__(
        self,
        names: Iterable[str],
        report: Callable[[str, ModuleType], None],
        around: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self._names = dict.fromkeys(names)
        self._report = report
        self._around = around
        self._watches = 0
        self._searching: set[tuple[int, str]] = set()
        self._lock = ForkSafeLock()

    def start(self, last_word: bool = False) -> None:
        """Begin a watch. Hold no lock that `report` takes: this waits for imports under way in other threads.

        With `last_word`, it reports after the other watchers, so that the seed given last is the one that counts.
        """
        with self._lock:
            self._watches += 1
            if last_word or self not in sys.meta_path:
                sys.meta_path = [self, *self._other_finders()]
        try:
            for name in self._names:
                if sys.modules.get(name) is not None:
                    importlib.import_module(name)
                    self._imported(name)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        with self._lock:
            self._watches -= 1
            if not self._watches and self in sys.meta_path:
                sys.meta_path = self._other_finders()

    def _other_finders(self) -> list[Any]:
        """A new list: an import that is under way in another thread would skip a finder of one that shrinks."""
        return [each for each in sys.meta_path if each is not self]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        search = (threading.get_ident(), name)
        if name not in self._names or search in self._searching:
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
        with self._around(name):
            yield
        self._imported(name)

    def _imported(self, name: str) -> None:
        module = sys.modules.get(name)
        # A folder of the user's that happens to be called `torch` imports as a package with a path and no file.
        if module is not None and (getattr(module, "__file__", None) or not hasattr(module, "__path__")):
            self._report(name, module)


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
