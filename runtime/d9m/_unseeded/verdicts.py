"""Word the warnings, and give each in the right process."""

import sys
from typing import Any, NamedTuple

from d9m._core import report, scopes
from d9m._core.frames import Site
from d9m._core.messages import Place
from d9m._unseeded.blame import Cause

_SEED_CALLS = {"Python": "random.seed(n)", "NumPy": "np.random.seed(n)", "PyTorch": "torch.manual_seed(n)"}
_REMEDIES = {
    None: "Pass it a seed, or get it from a `d9m.Seeder`",
    "gymnasium": "Seed the first `env.reset(seed=n)`, and call `env.action_space.seed(n)` before you sample actions",
    "optuna": "Give the study a sampler with a seed, such as `optuna.samplers.TPESampler(seed=n)`",
}


class Verdict(NamedTuple):
    heading: str
    why: str
    remedy: str
    site: Site


withheld: dict[Verdict, bool] = {}  # In a DataLoader's worker: whether a batch has taken each to the main process.


def unseeded_draw(stream: str, cause: Cause) -> Verdict:
    call = "keras.utils.set_random_seed(n)" if cause.library in ("keras", "tf_keras") else _SEED_CALLS[stream]
    return Verdict(
        f"this line draws from {stream}'s global stream{_through(cause)}, and nothing has seeded that",
        "The stream starts from the operating system's entropy, so each run gets other numbers",
        f"Call `{call}` before this line, or give the guard a seed",
        cause.site,
    )


def entropy_seed(stream: str, cause: Cause) -> Verdict:
    return Verdict(
        f"this line takes a seed for {stream} from entropy",
        "With no seed, or with `None`, the call takes one from the operating system, whatever was seeded before",
        "Call `torch.manual_seed(n)`. To read the seed, use `torch.initial_seed()`"
        if stream == "PyTorch"
        else "Pass it a fixed seed",
        cause.site,
    )


def entropy_generator(stream: str, cause: Cause) -> Verdict:
    return Verdict(
        f"this line makes a {stream} generator from entropy{_through(cause)}",
        "With no seed it takes one from the operating system. Neither the guard's seed nor a global one reaches it",
        _REMEDIES.get(cause.library, "Pass a seed, which is often named `seed`, `rng` or `random_state`"),
        cause.site,
    )


def repeated_stream(name: str, site: Site) -> Verdict:
    return Verdict(
        f"this DataLoader's workers all draw the same numbers from {name}",
        "Each worker has a copy of one state, or was given one seed, so their samples share their random choices",
        "In `worker_init_fn`, seed it from `torch.utils.data.get_worker_info().seed`, which is the worker's own",
        site,
    )


def give(verdict: Verdict) -> None:
    if worker() is not None:
        withheld.setdefault(verdict, False)
    else:
        report.caution(verdict.heading, verdict.why, verdict.remedy, Place(verdict.site))


def is_given(verdict: Verdict) -> bool:
    scope = scopes.current()
    return scope is None or verdict in withheld or (verdict.heading, verdict.site[:2]) in scope.told


def worker() -> Any:
    """What `get_worker_info` gives."""
    return getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None)


def _through(cause: Cause) -> str:
    return f" through `{cause.library}`" if cause.library not in (None, "torch") else ""
