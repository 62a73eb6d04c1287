"""Open the guard at the start of each Python process of `d9mlint run`."""

import importlib.util
import os
import sys
from collections.abc import Mapping
from typing import Any

from d9m._core.options import Policy
from d9m._guard import process

# These compute nothing, and some need their entropy: launchers choose ports and back off at random.
_HELPERS = (
    "loky.backend.resource_tracker",
    "multiprocessing.resource_tracker",
    "torch._inductor.compile_worker",
    "torch.distributed.launch",
    "torch.distributed.run",
    "torchrun",
)
# With one seed these would all draw the same numbers, and with any seeds the tasks would still fall to them by chance.
_POOL_WORKERS = ("loky.backend.popen_loky", "ray._private.workers")


def start(settings: Mapping[str, Any]) -> None:
    program = _program()
    if os.path.isdir(arrivals := settings.get("arrivals", "")):
        open(os.path.join(arrivals, str(os.getpid())), "w").close()
    runs_ranks_itself = not {"--run-path", "--run_path"}.isdisjoint(sys.argv)
    if _is_among(program, _HELPERS) and not runs_ranks_itself:
        return
    _borrow_tables(settings["rules"])
    policy = Policy(**{**settings["policy"], "allow": tuple(settings["policy"]["allow"])})
    process.open_scope(None if _is_among(program, _POOL_WORKERS) else settings["seed"], policy, imposing=True)


def _borrow_tables(file: str) -> None:
    """This Python may lack d9mlint, whose tables give ops the names that `allow` takes."""
    spec = importlib.util.spec_from_file_location("d9mlint_rules", file)
    if spec is not None:
        sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))  # The package holds only data.


def _program() -> str:
    """The running module's name, the module that `-c` imports from, or a script's path written as a module's name."""
    first = sys.argv[0] if sys.argv else ""
    if first in ("-m", "-c") and len(sys.orig_argv) > len(sys.argv):  # This early, `argv` does not say which.
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m").removeprefix("from ").partition(" ")[0]
    return first.replace(os.sep, ".")


def _is_among(program: str, names: tuple[str, ...]) -> bool:
    parts = f".{program.removesuffix('.exe')}"
    return any(f".{name}" in parts if "." in name else parts.endswith(f".{name}") for name in names)
