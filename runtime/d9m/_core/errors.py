"""The error and the warning, and what they report."""

from typing import NamedTuple


class NondeterminismError(RuntimeError):
    """An operation cannot give the same result on every run."""

    # It holds a message and nothing else, since DataLoader and Keras rebuild an error as `type(error)(text)`.
    __module__ = "d9m"


class NondeterminismWarning(UserWarning):
    """Something may keep a run from repeating, or cannot be checked, and the run goes on."""

    __module__ = "d9m"


class Offence(NamedTuple):
    """An op or a kernel that may give another result on each run."""

    op: str
    problem: str  # Completes a sentence that begins with the op.
    why: str
    remedy: str
    # What exempts it in `allow`, with the one to suggest first. A kernel's is `kernel:NAME`.
    names: tuple[str, ...] = ()


class Refusal(NamedTuple):
    """A framework's refusal to run an op in deterministic mode.

    `op`, `why` and `remedy` serve when no row of the library's table knows the op.
    """

    library: str
    text: str  # The one line of the framework's message that refuses.
    op: str
    problem: str
    why: str
    remedy: str
