"""`d9mlint run`."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping

import d9mlint_rules
from d9m import _startup
from d9m._core import options as _policy
from d9mlint.commands.parsing import Parser, names, seed
from d9mlint.source.errors import InputError

_XLA_FLAG = "--xla_gpu_deterministic_ops"
_TAKE_A_VALUE = ("--seed", "--mode", "--allow")


def main(arguments: list[str]) -> int:
    parser = _parser()
    ours, program = _split(arguments)
    options = parser.parse_args(ours)
    if program in ([], ["-m"]):
        parser.error("name a script, or a module after -m")
    command = _command(program)
    try:
        policy = _policy.checked(options.mode, options.allow, options.substitute, options.preview)
    except ValueError as error:
        raise InputError(str(error)) from None

    settings = {"seed": options.seed, "policy": policy._asdict(), "rules": d9mlint_rules.__file__}
    environment = _startup.environment(
        _with_early_settings(os.environ, options.seed), "d9m._guard.launch:start", settings
    )
    return _become(command, environment)


def _parser() -> Parser:
    parser = Parser(
        prog="d9mlint run",
        usage="d9mlint run [options] (SCRIPT | -m MODULE | COMMAND) [ARG ...]",
        description="Run an unedited Python program, and each Python process that it starts, under the guard.",
        epilog="Everything after its name goes to the program. The exit status is the program's.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--seed", type=seed, metavar="N", help="seed every global stream first (default: leave that to the program)")
    add("--mode", choices=_policy.MODES, default="raise", help="stop at the first offender (default), or list them all")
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


def _become(command: list[str], environment: dict[str, str]) -> int:
    try:
        if os.name == "posix":
            for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these, and `exec` would pass that on.
                signal.signal(number, signal.SIG_DFL)
            os.execve(command[0], command, environment)
        # On Windows `exec` starts another process and ends this one. The console sends Ctrl+C to the child as well.
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call(command, env=environment)
    except OSError as error:
        raise InputError(f"cannot start {command[0]}: {error.strerror}") from None
