"""Pass the guard on to child processes, each with streams of its own.

A forked child has the guard already. A spawned one gets it with its first message, and any other through `_startup`.
"""

import atexit
import importlib
import importlib.util
import inspect
import os
import shlex
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from d9m import _startup
from d9m._adapters import polars
from d9m._core import draws, keys, report, scopes, streams
from d9m._core.frames import callers
from d9m._core.keys import Key, material
from d9m._core.patches import Function, Patch, intercepting
from d9m._core.scopes import Policy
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
_POOL_WORKERS = ("loky.backend.popen_loky", "ray._private.workers")  # With one seed, all would draw the same numbers.
_START = f"{__name__}:start"
# For the children of a program that `d9mlint run` has given no such folder. The first of them makes it.
_ARRIVALS = os.path.join(os.path.abspath(os.environ.get("TMPDIR") or "/tmp"), f"d9m-arrivals-{os.urandom(8).hex()}")
_OWNER = os.getpid()

_forking = threading.local()


def environment(base: Mapping[str, str], imposed: list[Policy], **settings: Any) -> dict[str, str]:
    """An environment in which each Python opens a guard. `start` tells what the settings are."""
    rules = importlib.util.find_spec("d9mlint_rules")
    return _startup.environment(base, _START, {"imposed": imposed, "rules": rules and rules.origin, **settings})


def start(settings: Mapping[str, Any]) -> None:
    """Open the guards as Python starts: those that are `imposed`, and one with `policy`. Seed by `seed` or `key`.

    Each process leaves a file in the folder `arrivals`. `command` tells the commands of a Python apart.
    """
    program, rank, seed, key = _program(), 0, settings.get("seed"), settings.get("key")
    with suppress(ValueError):
        rank = keys.from_launcher()[0] if keys.is_launched() else 0
    name = _lasting_name(program) if key else program  # All the Pythons of one command have one key.
    place = _arrive(settings.get("arrivals"), settings.get("command", ""), (seed, key, name, rank))
    if _is_among(program, _HELPERS) and {"--run-path", "--run_path"}.isdisjoint(sys.argv):
        return
    # This Python may lack d9mlint, whose tables give ops the names that `allow` takes. Their package holds only data.
    if settings["rules"] and (spec := importlib.util.spec_from_file_location("d9mlint_rules", settings["rules"])):
        sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    if _is_among(program, _POOL_WORKERS):
        seed = key = None
    elif key or (seed is not None and (rank or place)):
        seed, key = None, (seed, key, rank, place, name if key else None)
    adopt(settings["imposed"], settings.get("policy"), key)
    if seed is not None:
        process.reseed(seed)


def adopt(imposed: list[Any], policy: Any, key: Key | None) -> None:
    """Runs in a new Python, before the program's main module is imported there."""

    def revived(fields: Any) -> Policy:
        return Policy(*fields)._replace(allow=tuple(fields[1]))

    for each in imposed:
        process.open_scope(None, revived(each), imposing=True)
    if policy is not None:
        process.open_for_good(revived(policy))
    if key is not None:
        process.inherit(key)


def _adopt_spawned(imposed: list[Any], policy: Any, key: Key | None) -> None:
    process.spawned_with = key or ()
    adopt(imposed, policy, key)


def _program() -> str:
    """The running module's name, the module that `-c` imports from, or a script's path written as a module's name."""
    first = sys.argv[0] if sys.argv else ""
    if first in ("-m", "-c") and len(sys.orig_argv) > len(sys.argv):  # This early, `argv` does not say which.
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m").removeprefix("from ").partition(" ")[0]
    return first.replace(os.sep, ".")


def _lasting_name(program: str) -> str:
    """A script's folder may be new in each run, and so may a name from `tempfile`."""
    name = program.removesuffix(".py").rpartition(".")[2]
    return "" if name.startswith("tmp") else name


def _is_among(program: str, names: tuple[str, ...]) -> bool:
    parts = f".{program.removesuffix('.exe')}"
    return any(f".{name}" in parts if "." in name else parts.endswith(f".{name}") for name in names)


def _arrive(folder: str | None, command: str, job: Key) -> int:
    """How many processes a shell has started for the same job before this one.

    Those that run side by side may arrive in any order, so on Linux they are ranked by when they were made.
    """

    def birth(pid: int) -> tuple[int, int]:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19]), pid

    def is_alike(pid: str) -> bool:
        arguments, variables = (Path(f"/proc/{pid}/{name}").read_bytes() for name in ("cmdline", "environ"))
        return set(words) <= set(arguments.split(b"\0")) and command.encode() in variables

    own, parent, births, prefix = (0, os.getpid()), os.getppid(), set(), material((command, job), 8).hex()
    with suppress(OSError):
        own = birth(os.getpid())
        words = [os.fsencode(each) for each in sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]]
        for pid in [] if keys.is_launched() else Path(f"/proc/{parent}/task/{parent}/children").read_text().split():
            with suppress(OSError):
                if is_alike(pid):
                    births.add(birth(int(pid)))
    if folder is None:
        return 0
    if command:
        with suppress(OSError):
            os.mkdir(folder, 0o700)
    with suppress(OSError):  # It may be another user's, or have gone with its owner.
        names = [name.split("-") for name in os.listdir(folder)]
        births |= {(int(tick), int(pid)) for start, tick, pid in names if start == prefix}
        Path(folder, f"{prefix}-{own[0]}-{own[1]}").touch()
    return sum(each < own for each in births)


def _next_key(*purpose: str) -> Key | None:
    lineage = streams.lineage()
    return (*lineage.next(*purpose), *streams.own_seeds()) if lineage else None


def _imposed() -> list[Policy]:
    return [each.policy for each in scopes.OPEN if each.imposing]


class _Call:
    """Is made when it is unpickled. Its last argument is made when it is pickled, as not every message is sent."""

    def __init__(self, function: Callable[..., Any], *args: Any, last: Callable[[], object]) -> None:
        self._function, self._args, self._last = function, args, last

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, (*self._args, self._last())


def _prepare_spawn(prepare: Function, /, *args: Any, **kwargs: Any) -> Any:
    data = prepare(*args, **kwargs)
    if scope := scopes.current():
        # The child would set its path only after it has unpickled all this, and may need it to find us.
        path = _Call(setattr, _Call(importlib.import_module, last=lambda: "sys"), "path", last=data["sys_path"].copy)
        data["d9m"] = path, _Call(_adopt_spawned, _imposed(), scope.policy, last=lambda: _next_key("spawn"))
    return data


def _for_command(base: Mapping[Any, Any], command: Any) -> dict[str, str] | None:
    """The environment for a command, if there is a seed or a `d9mlint run` to pass on."""
    own, scope = _startup.asked(os.environ).get(_START, {}), scopes.current()
    if scope is None or not (own or streams.root()):
        return None
    given = [command] if isinstance(command, str | bytes | os.PathLike) else command
    words = [*map(os.fsdecode, given)] if isinstance(given, Sequence) else []  # An iterator can be read only once.
    found = draws.cause(any_library=True) if _startup.is_kept_out(" ".join(words)) else None
    if found and (found.library or "os") in sys.stdlib_module_names:  # A library may isolate a helper on purpose.
        report.caution(
            "this line starts a Python that the guard cannot reach, so nothing there is seeded or checked",
            "`-E`, `-I`, `-S` and `env -i` hide the variables that carry the guard",
            "Drop the option, or open a guard in that program",
        )
    key = _next_key("command", "python" if "python" in "".join(words[:1]) else "other")  # Only a cold run compiles.
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in base.items()}
    arrivals = own.get("arrivals") or (_ARRIVALS if key and os.name == "posix" else None)
    return environment(
        variables, _imposed(), policy=scope.policy, key=key, arrivals=arrivals, command=os.urandom(8).hex()
    )


@atexit.register
def _clear_arrivals() -> None:
    if os.getpid() == _OWNER:
        with suppress(OSError):
            for name in os.listdir(_ARRIVALS):
                os.unlink(os.path.join(_ARRIVALS, name))
            os.rmdir(_ARRIVALS)


def _popen(start: Function, /, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(start).bind(*args, **kwargs).arguments
    if "env" not in call or "env" in kwargs:
        base = os.environ if kwargs.get("env") is None else kwargs["env"]
        if (variables := _for_command(base, call["args"])) is not None:
            kwargs["env"] = variables
    start(*args, **kwargs)


def _system(run: Function, /, command: Any) -> Any:
    variables = _for_command(os.environ, command) if os.name == "posix" else None
    changed = [f"{name}={value}" for name, value in (variables or {}).items() if os.environ.get(name) != value]
    return run(f"export {shlex.join(changed)}; {os.fsdecode(command)}" if changed else command)


def _spawn(start: Function, /, path: Any, argv: Any, env: Any, **kwargs: Any) -> Any:
    if next(callers(), "") != "subprocess":  # That has had its turn.
        env = _for_command(os.environ if env is None else env, argv) or env
    return start(path, argv, env, **kwargs)


def _execve(execve: Function, /, *args: Any, **kwargs: Any) -> Any:
    """`exec` starts a child only after a fork."""
    return execve(*args, **kwargs) if os.getpid() == _OWNER else _spawn(execve, *args, **kwargs)


def _execv(execv: Function, path: Any, argv: Any, /) -> Any:
    return execv(path, argv) if os.getpid() == _OWNER else os.execve(path, argv, os.environ)


def _before_fork() -> None:
    _forking.key = _next_key("fork") if scopes.OPEN else None


def _after_fork() -> None:
    for scope in scopes.OPEN:
        scope.offences.clear()  # The parent sums up its own.
    if key := vars(_forking).pop("key", None):
        process.inherit(key)
    polars.after_fork()


_SPAWN = intercepting({"get_preparation_data": _prepare_spawn})
_POSIX: dict[str, Function] = {"execv": _execv, "execve": _execve, "posix_spawn": _spawn, "posix_spawnp": _spawn}
_STARTERS = {name: call for name, call in _POSIX.items() if os.name == "posix" and hasattr(os, name)}
PATCHES = [
    Patch("multiprocessing.spawn", _SPAWN, "spawned processes", ".get_preparation_data"),
    Patch("multiprocess.spawn", _SPAWN, "spawned processes", ".get_preparation_data"),
    Patch("subprocess", intercepting({"Popen.__init__": _popen}), "subprocesses"),
    Patch("os", intercepting({"system": _system, **_STARTERS}), "subprocesses"),
]

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
