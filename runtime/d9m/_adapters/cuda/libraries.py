"""The shared libraries that the process has loaded, and what is known of their GPU code."""

import ctypes
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
from typing import Any

from d9m._adapters.cuda import verdicts
from d9m._core import patches, scopes
from d9m._core.errors import Offence
from d9m._core.scopes import Policy
from d9m._kernels import images, known, machine
from d9m._kernels.images import Verdict
from d9m._kernels.machine import Unreadable

_EXECUTABLE = re.compile(rb" r-xp [^/\n]*(/.*)")


@dataclass(eq=False)
class Library:
    path: str
    verdict: Verdict = images.UNREAD
    idle: bool = False  # The driver has loaded none of its code, so it will report that before any launch.

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def read(self, generations: list[int], quick: bool = False) -> None:
        # A file that has been deleted is, as a rule, a system library that was upgraded.
        if known.is_covered(self.path) or not os.path.exists(self.path):
            self.verdict = images.CLEAN
        else:
            self.verdict = verdicts.unknown(images.of_library(self.path, machine.has_nvidia_gpu(), generations, quick))

    def refused(self, policy: Policy) -> Iterator[Offence]:
        offences = (verdicts.offence(*each) for each in self.verdict.suspects.items())
        return (each for each in offences if not policy.allows(each))

    def worries(self, policy: Policy) -> bool:
        return self.verdict == images.UNREAD or any(self.refused(policy))

    @property
    def worries_any(self) -> bool:
        return any(map(self.worries, scopes.policies()))


def loaded() -> list[str]:
    # `dl_iterate_phdr` would wait for the GIL while it holds the loader's lock, and an import takes them the other way.
    try:
        with open("/proc/self/maps", "rb") as file:
            maps = file.read()
    except FileNotFoundError:
        raise Unreadable("the audit can list a process's libraries only on Linux") from None
    paths = map(os.fsdecode, dict.fromkeys(_EXECUTABLE.findall(maps)))
    return [path for path in paths if not path.startswith(("/dev/", "/memfd:"))]


def after_each_load(notice: Callable[[str], None], undo: ExitStack) -> None:
    """Cover `import` and `cpp_extension.load` by the loader, and `torch.ops.load_library` by `ctypes`.

    `notice` gets the path that was asked for.
    """

    def noticed(execute: Callable[..., None], loader: ExtensionFileLoader, module: ModuleType) -> None:
        execute(loader, module)
        # Listing the libraries takes milliseconds, and a program imports hundreds of these.
        if loader.name not in sys.stdlib_module_names and not known.is_covered(loader.path):
            notice(loader.path)

    known.load()  # Here a failure is a warning, and in an import it would be the program's error.
    patches.intercept(ExtensionFileLoader, "exec_module", noticed, undo)
    patches.intercept(ctypes.CDLL, "__init__", followed_by(notice), undo)


def followed_by(notice: Callable[[str], None]) -> Callable[..., Any]:
    def noticed(load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = load(*args, **kwargs)
        notice(next((os.fspath(each) for each in args if isinstance(each, str | os.PathLike)), ""))
        return result

    return noticed
