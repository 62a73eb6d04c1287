"""`d9mlint run`."""

import contextlib
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import NoReturn

from d9m import _host
from d9mlint.commands import notebook
from d9mlint.commands.parser import Parser, names, seed
from d9mlint.source.errors import InputError
from d9mlint.verify import processes

_XLA_FLAG = "--xla_gpu_deterministic_ops"
_TAKE_A_VALUE = ("--seed", "--mode", "--allow")
_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
_MISSED = (
    "d9mlint: the guard {}, so nothing there was seeded or checked. Python's -E, -I and -S keep it out, as does a "
    "launcher that clears the environment. Put `d9mlint run` inside the launcher, directly before the script."
)


def main(arguments: list[str]) -> int:
    parser = _parser()
    ours, program = _split(arguments)
    options = parser.parse_args(ours)
    if program in ([], ["-m"]):
        parser.error("name a script, or a module after -m")
    command = _command(program)
    if program[0].endswith(".ipynb") and options.seed is not None:
        command.append(str(options.seed))
    try:
        policy = _host.checked_policy(options.mode, options.allow, options.substitute, options.preview)
    except ValueError as error:
        raise InputError(str(error)) from None

    base = _with_early_settings(os.environ, options.seed)
    try:
        if os.name == "posix" and _surely_arrives(command):
            _become(command, _host.guarded_environment(base, [policy], seed=options.seed))
        with tempfile.TemporaryDirectory(prefix="d9mlint-") as arrivals:
            environment = _host.guarded_environment(base, [policy], seed=options.seed, arrivals=arrivals)
            status, seen = _attend(command, environment)
            _tell_of_missed(seen, {name.rpartition("-")[2] for name in os.listdir(arrivals)})
    except OSError as error:
        raise InputError(f"cannot start {command[0]}: {error.strerror}") from None
    if status < 0:  # End as the program did.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status


def notebook_command(path: str, arguments: list[str]) -> list[str]:
    """The command that runs a notebook."""
    if not os.path.isfile(path):
        raise InputError(f"{path}: no such notebook")
    if arguments:
        raise InputError(f"{path}: a notebook takes no arguments")
    if not all(map(importlib.util.find_spec, ["nbclient", "ipykernel"])):
        raise InputError("running a notebook needs nbclient and ipykernel: `pip install 'd9mlint[notebook]'`")
    return [sys.executable, notebook.__file__, path]


def _parser() -> Parser:
    parser = Parser(
        prog="d9mlint run",
        usage="d9mlint run [options] (SCRIPT | NOTEBOOK | -m MODULE | COMMAND) [ARG ...]",
        description="Run an unedited Python program, and each Python process that it starts, under the guard.",
        epilog="Everything after its name goes to the program. The exit status is the program's.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--seed", type=seed, metavar="N", help="seed every global stream first (default: leave that to the program)")
    add("--mode", choices=_host.MODES, default="raise", help="stop at the first offender (default), or list them all")
    ops = names("the name of an op or a kernel")
    add("--allow", type=ops, action="extend", default=[], metavar="NAME,..", help="ops or kernels to accept")
    add("--no-substitute", dest="substitute", action="store_false", help="keep the framework's own kernels")
    add("--preview", action="store_true", help="judge ops on the CPU as if they ran on a GPU")
    return parser


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Part our options from Python's arguments. argparse would claim the program's `--seed`, and drop its `--`."""
    index = 0
    while index < len(arguments):
        argument, rest = arguments[index], arguments[index + 1 :]
        if argument == "--":
            return arguments[:index], rest
        if argument.startswith("-m") and argument != "-m":
            return arguments[:index], ["-m", argument[2:], *rest]
        if argument in ("-m", "-") or not argument.startswith("-"):
            break
        index += 2 if argument in _TAKE_A_VALUE else 1
    return arguments[:index], arguments[index:]


def _command(program: list[str]) -> list[str]:
    """A launcher such as `torchrun`, or another Python, runs as it is: the guard reaches it through the environment."""
    name = program[0]
    if name.endswith(".ipynb"):
        return notebook_command(name, program[1:])
    is_script = os.path.exists(name)
    if not name.endswith(".py") and (os.path.dirname(name) or not is_script) and (found := shutil.which(name)):
        return [found, *program[1:]]
    if not is_script and name not in ("-m", "-"):
        raise InputError(f"{name}: no such script or command. To run a module, use `d9mlint run -m MODULE`")
    return [sys.executable, *program]


def _with_early_settings(base: Mapping[str, str], seed: int | None) -> dict[str, str]:
    """Add what is read before a program could set it, unless the user has chosen a value."""
    environment = dict(base)
    if base.get("PYTHONHASHSEED", "") in ("", "random"):
        environment["PYTHONHASHSEED"] = str(seed or 0)
    flags = base.get("XLA_FLAGS", "").strip()
    names_a_file = flags and not flags.startswith("--")  # XLA then reads its flags from that.
    if _XLA_FLAG not in flags and not names_a_file:
        environment["XLA_FLAGS"] = f"{flags} {_XLA_FLAG}=true".lstrip()
    return environment


def _surely_arrives(command: list[str]) -> bool:
    """Whether the command is a Python that reads its environment."""
    is_python = command[0] == sys.executable or bool(re.search(r"/python[\d.]*$", command[0]))
    return is_python and not _host.is_kept_out(" ".join(["python", *command[1:]]))


def _become(command: list[str], environment: dict[str, str]) -> NoReturn:
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these, and `exec` would pass that on.
        signal.signal(number, signal.SIG_DFL)
    os.execve(command[0], command, environment)


def _attend(command: list[str], environment: dict[str, str]) -> tuple[int, dict[int, str]]:
    """Wait for the command, and pass signals on to it. Give its status, and the Pythons that were seen in it."""
    with subprocess.Popen(command, env=environment, close_fds=False) as process:

        def pass_on(number: int, frame: object) -> None:
            if os.name == "posix" and not (number in (signal.SIGINT, signal.SIGQUIT) and _has_keyboard()):
                process.send_signal(number)

        for name in _PASSED_ON:
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), pass_on)
        seen: dict[int, str] = {}
        began = time.monotonic()
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(min(0.01 + (time.monotonic() - began) / 100, 0.25)), seen
            seen |= processes.pythons(process)


def _tell_of_missed(seen: dict[int, str], arrived: set[str]) -> None:
    missed = dict.fromkeys(f"`{line}`" for pid, line in seen.items() if str(pid) not in arrived)
    if missed or not arrived:
        what = f"did not reach {', '.join(missed)}" if arrived else "reached no Python process on this machine"
        print(_MISSED.format(what), file=sys.stderr)


def _has_keyboard() -> bool:
    """A terminal sends what is typed to the whole job."""
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
