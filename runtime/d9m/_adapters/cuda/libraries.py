"""The shared libraries that the process has loaded."""

import ctypes
import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
from typing import Any

from d9m._core import patches
from d9m._kernels import known
from d9m._kernels.machine import Unreadable

_EXECUTABLE = re.compile(rb" r-xp [^/\n]*(/.*)")


def loaded() -> list[str]:
    # `dl_iterate_phdr` would wait for the GIL while it holds the loader's lock, and an import takes them the other way.
    try:
        with open("/proc/self/maps", "rb") as file:
            maps = file.read()
    except FileNotFoundError:
        raise Unreadable("the audit can list a process's libraries only on Linux") from None
    paths = map(os.fsdecode, dict.fromkeys(_EXECUTABLE.findall(maps)))
    return [path for path in paths if not path.startswith(("/dev/", "/memfd:"))]


def after_each_load(notice: Callable[[], None], undo: ExitStack) -> None:
    """Cover `import` and `cpp_extension.load` by the loader, and `torch.ops.load_library` by `ctypes`."""

    def around(execute: Callable[..., None]) -> Callable[..., None]:
        def noticed(loader: ExtensionFileLoader, module: ModuleType) -> None:
            execute(loader, module)
            # Listing the libraries takes milliseconds, and a program imports hundreds of these.
            if loader.name not in sys.stdlib_module_names and not known.is_covered(loader.path):
                notice()

        return noticed

    known.load()  # Here a failure is a warning, and in an import it would be the program's error.
    patches.wrap(ExtensionFileLoader, "exec_module", around, undo)
    patches.wrap(ctypes.CDLL, "__init__", followed_by(notice), undo)


def followed_by(notice: Callable[[], None]) -> Callable[[Any], Callable[..., Any]]:
    def around(load: Callable[..., Any]) -> Callable[..., Any]:
        def noticed(*args: Any, **kwargs: Any) -> Any:
            result = load(*args, **kwargs)
            notice()
            return result

        return noticed

    return around
