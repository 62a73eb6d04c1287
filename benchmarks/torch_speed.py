"""Time each `d9m.torch` op and five training steps, as multiples of PyTorch's time with deterministic mode off.

python benchmarks/torch_speed.py [--small] [--portable] [--profile] [WORD ...]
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


def measure_op(case: Case, root: Any, mode: Mode, options: argparse.Namespace) -> Result | None:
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


def measure_model(name: str, mode: Mode, options: argparse.Namespace) -> Result | None:
    weights = set()
    try:
        with mode():
            for _ in range(2):
                model, step = trainer(name, DEVICE, options.small)
                step(), step(), step()
                weights.add(digest(model.state_dict().values()))
            return Result(clock(step, options.rounds), len(weights) == 1, peak_bytes(step))
    except d9m.NondeterminismError:
        return None


def cell(result: Result | None, native: Result) -> str:
    if result is None:
        return "raises"
    return f"{result.seconds / native.seconds:.2f}" + ("" if result.repeats else ", varies")


def report(name: str, limit: float | None, native: Result, others: list[Result | None]) -> None:
    """`others` begins with torch's strict mode, and the rest are ours."""
    theirs, *ours = others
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
    cells = [name, f"{native.seconds * 1e3:.3f}" + ("" if native.repeats else ", varies")]
    cells += [cell(each, native) for each in others]
    cells += [f"{memory:.2f}" if memory else "", ", ".join(target for target, missed in misses.items() if missed)]
    print("|", " | ".join(cells), "|", flush=True)


def heading(*titles: str) -> None:
    print(f"\n| {' | '.join(titles)} |\n|{' --- |' * len(titles)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="run only the rows whose names hold one of these")
    parser.add_argument("--small", action="store_true", help="use small inputs and few rounds, to try the benchmark")
    parser.add_argument("--portable", action="store_true", help="do without Triton")
    parser.add_argument("--profile", action="store_true", help="list the kernels of each equivalent")
    options = parser.parse_args()
    options.rounds, options.repeats = (1, 2) if options.small else (7, 20)
    warnings.simplefilter("ignore", UserWarning)
    routes.DEVICES.add(DEVICE)
    routes.USE_TRITON = DEVICE == "cuda" and not options.portable

    def wanted(name: str) -> bool:
        return not options.words or any(word in name for word in options.words)

    hardware = (
        torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU, where these times say nothing about a GPU"
    )
    print(f"PyTorch {torch.__version__} on {hardware}. Native is in ms, and the other figures are multiples of native.")
    ratios = []
    heading("Op", "Native", "Strict", "Equivalent", "Guard", "Memory", "Targets missed")
    for case in (case for case in cases(DEVICE, options.small) if wanted(case.name)):
        ways = [
            (torch, contextlib.nullcontext),
            (torch, strict),
            (d9m.torch, contextlib.nullcontext),
            (torch, training),
        ]
        native, *others = (measure_op(case, root, mode, options) for root, mode in ways)
        report(case.name, case.limit, native, others)
        if all(others[1:]):
            ratios.append([each.seconds / native.seconds for each in others[1:]])
    if ratios:
        equivalent, guard = map(statistics.geometric_mean, zip(*ratios, strict=True))
        missed = "time" if DEVICE == "cuda" and max(equivalent, guard) > 1.25 else ""
        print(f"| Geometric mean | | | {equivalent:.2f} | {guard:.2f} | | {missed} |")

    heading("Training step", "Native", "Strict", "Guard", "Memory", "Targets missed")
    for name in filter(wanted, MODELS):
        try:
            native, *others = (
                measure_model(name, mode, options) for mode in (contextlib.nullcontext, strict, d9m.guard)
            )
        except ModuleNotFoundError as error:
            print(f"| {name} | needs {error.name} | | | | |")
        else:
            report(name, 1.1, native, others)


if __name__ == "__main__":
    main()
