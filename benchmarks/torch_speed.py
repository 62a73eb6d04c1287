"""Time each `d9m.torch` op and some training steps, as multiples of PyTorch's time with deterministic mode off.

python benchmarks/torch_speed.py [--small] [--portable] [--profile] [WORD ...]

An op runs in four ways: with the mode off, in the mode, as its replacement, and under the guard. Its row has median
times, peak memory, and whether 20 repeats gave the same bits. A model's row compares the weights of two runs. The
models are those of `torch_models.py`, and some need torchvision or transformers.
"""

import argparse
import contextlib
import hashlib
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch_cases import Case, cases
from torch_models import MODELS, trainer

import d9m
from d9m._ops.torch import routes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Mode = Callable[[], AbstractContextManager[Any]]


class Options(NamedTuple):
    words: list[str]
    small: bool
    profile: bool
    rounds: int
    repeats: int

    def wants(self, name: str) -> bool:
        return not self.words or any(word in name for word in self.words)


class Result(NamedTuple):
    seconds: float
    repeats: bool
    peak_bytes: int


def strict() -> AbstractContextManager[Any]:
    return d9m.guard(substitute=False)


@contextlib.contextmanager
def training() -> Iterator[None]:
    """The guard as it is after a first backward pass, when it no longer fills new tensors."""
    with d9m.guard():
        torch.ones((), requires_grad=True).backward()
        yield


def digest(tensors: Iterable[torch.Tensor]) -> bytes:
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    return total.digest()


def clock(run: Callable[[], object], rounds: int) -> float:
    """The median time of a call. Calls are queued five at a time, as they are in training."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        for _ in range(5 if DEVICE == "cuda" else 1):
            run()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / (5 if DEVICE == "cuda" else 1))
    return statistics.median(times[1:])


def peak_bytes(run: Callable[[], object]) -> int:
    """The most that one call allocates, beyond its inputs."""
    if DEVICE != "cuda":
        return 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def measure_op(case: Case, root: Any, mode: Mode, options: Options) -> Result | None:
    """`None` if torch refuses the op."""
    run = case.bind(root)
    try:
        with mode():
            first = run()
            repeats = all(all(map(torch.equal, run(), first)) for _ in range(options.repeats - 1))
            del first
            if options.profile and root is not torch:
                with torch.profiler.profile() as profile:
                    run()
                order = "self_device_time_total" if DEVICE == "cuda" else "self_cpu_time_total"
                print(profile.key_averages().table(sort_by=order, row_limit=8))
            return Result(clock(run, options.rounds), repeats, peak_bytes(run))
    except d9m.NondeterminismError:
        return None


def measure_model(name: str, mode: Mode, options: Options) -> Result | None:
    weights = set()
    try:
        with mode():
            for _ in range(2):
                model, step = trainer(name, DEVICE, options.small)
                step(), step(), step()
                weights.add(digest(model.state_dict().values()))
            repeats = len(weights) == 1 and not any(each.isnan().any() for each in model.parameters())  # As NaN would.
            return Result(clock(step, options.rounds), repeats, peak_bytes(step))
    except d9m.NondeterminismError:
        return None


def row(name: str, limit: float | None, native: Result, others: dict[str, Result | None]) -> dict[str, Any]:
    """`others` begins with torch's strict mode, and the rest are ours. A time is `None` where the op is refused."""
    theirs, *ours = others.values()
    memory = max(each.peak_bytes for each in ours if each) / native.peak_bytes if native.peak_bytes and any(ours) else 0
    slowest = max(each.seconds if each else float("inf") for each in ours)
    misses = {
        "repeat": not all(each and each.repeats for each in ours),
        "time": limit is not None and slowest > limit * native.seconds,
        "strict": theirs is not None and theirs.repeats and slowest > theirs.seconds,
        "memory": memory > 2,
    }
    if DEVICE != "cuda":  # The other targets are for a GPU.
        misses = {"repeat": misses["repeat"]}
    times = {"native": native.seconds * 1e3} | {
        way: each and each.seconds / native.seconds for way, each in others.items()
    }
    varies = [way for way, each in {"native": native, **others}.items() if each and not each.repeats]
    missed = [target for target, is_missed in misses.items() if is_missed]
    return {"name": name, "times": times, "varies": varies, "memory": memory, "missed": missed}


def op_rows(options: Options) -> Iterator[dict[str, Any]]:
    ways = {"strict": (torch, strict), "equivalent": (d9m.torch, contextlib.nullcontext), "guard": (torch, training)}
    times = []
    for case in cases(DEVICE, options.small):
        if options.wants(case.name):
            native = measure_op(case, torch, contextlib.nullcontext, options)
            found = row(
                case.name, case.limit, native, {way: measure_op(case, *how, options) for way, how in ways.items()}
            )
            times.append(found["times"])
            yield found
    if times := [each for each in times if each["equivalent"] and each["guard"]]:
        means = {way: statistics.geometric_mean(each[way] for each in times) for way in ("equivalent", "guard")}
        missed = ["time"] if DEVICE == "cuda" and max(means.values()) > 1.25 else []
        yield {"name": "Geometric mean", "times": means, "missed": missed}


def model_rows(options: Options) -> Iterator[dict[str, Any]]:
    for name in filter(options.wants, MODELS):
        try:
            native = measure_model(name, contextlib.nullcontext, options)
        except ModuleNotFoundError as error:
            yield {"name": name, "needs": error.name}
        else:
            ways = {"strict": strict, "guard": d9m.guard}
            yield row(name, 1.1, native, {way: measure_model(name, mode, options) for way, mode in ways.items()})


def print_table(title: str, ways: list[str], rows: Iterable[dict[str, Any]]) -> None:
    titles = [title, *map(str.capitalize, ways), "Memory", "Targets missed"]
    print(f"\n| {' | '.join(titles)} |\n|{' --- |' * len(titles)}")
    for each in rows:
        times = {way: f"{time:.3g}" if time else "raises" for way, time in each.get("times", {}).items()}
        cells = [times.get(way, "") + (", varies" if way in each.get("varies", ()) else "") for way in ways]
        memory = f"{each['memory']:.2f}" if each.get("memory") else ""
        last = f"needs {each['needs']}" if "needs" in each else ", ".join(each["missed"])
        print("|", " | ".join([each["name"], *cells, memory, last]), "|", flush=True)


def route(portable: bool = False) -> None:
    """Send this machine's tensors through our code, even if it has no GPU."""
    warnings.simplefilter("ignore", UserWarning)
    warnings.filterwarnings("default", "d9m")
    routes.DEVICES.add(DEVICE)
    routes.USE_TRITON = DEVICE == "cuda" and not portable


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="run only the rows whose names hold one of these")
    parser.add_argument("--small", action="store_true", help="use small inputs and few rounds, to try the benchmark")
    parser.add_argument("--portable", action="store_true", help="do without Triton")
    parser.add_argument("--profile", action="store_true", help="list the kernels of each equivalent")
    given = parser.parse_args()
    options = Options(given.words, given.small, given.profile, *((1, 2) if given.small else (7, 20)))
    route(given.portable)

    hardware = (
        torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU, where these times say nothing about a GPU"
    )
    print(f"PyTorch {torch.__version__} on {hardware}. Native is in ms, and the other figures are multiples of native.")
    print_table("Op", ["native", "strict", "equivalent", "guard"], op_rows(options))
    print_table("Training step", ["native", "strict", "guard"], model_rows(options))


if __name__ == "__main__":
    main()
