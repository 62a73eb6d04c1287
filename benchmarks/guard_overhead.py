"""Time training steps under the guard against PyTorch's own strict mode, and what the guard adds to start-up.

python benchmarks/guard_overhead.py [--device cpu] [--small] [--rounds N] [WORD ...]

Each round times every mode, and they take turns to go first. A figure is the median of the rounds, with its quartiles.
The exit status is 1 if a median misses its target, and 2 if a row could not be measured.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch_models import trainer

import d9m

STEP_TARGETS = {"ResNet-50": 3, "GPT-2": 3, "MLP": 10}  # In percent.
START_TARGET = 2  # In seconds.
BLOCK_SECONDS = 0.5

# It runs in a new process, as far as the end of a first step. Strict mode is set by the call that the guard makes too:
# `torch.use_deterministic_algorithms` would also spend seconds importing the compiler, and so flatter the guard.
START = """
import sys, time
start = time.perf_counter()
import torch
from torch_models import trainer
if sys.argv[1] == "guard":
    import d9m
    d9m.enable()
else:
    torch._C._set_deterministic_algorithms(True)
model, step = trainer("MLP", sys.argv[2], False)
step()
next(model.parameters()).sum().item()
print(time.perf_counter() - start)
"""


@contextlib.contextmanager
def strict() -> Iterator[None]:
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def strict_without_fill() -> Iterator[None]:
    """Strict mode fills new tensors, which the guard stops doing. That saving could hide what the guard costs."""
    torch.utils.deterministic.fill_uninitialized_memory = False
    try:
        with strict():
            yield
    finally:
        torch.utils.deterministic.fill_uninitialized_memory = True


def in_turns(ways: list[Callable[[], float]], rounds: int) -> list[list[float]]:
    """Each way's time in each round. A first round, which fills the caches, is left out."""
    times: list[list[float]] = [[] for _ in ways]
    for turn in range(rounds + 1):
        for offset in range(len(ways)):
            index = (turn + offset) % len(ways)
            times[index].append(ways[index]())
    return [each[1:] for each in times]


def step_times(name: str, options: argparse.Namespace) -> list[list[float]]:
    _, step = trainer(name, options.device, options.small)

    def clock(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        if options.device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    def steady(mode: Callable[[], AbstractContextManager[Any]], steps: int) -> float:
        with mode():
            clock(2 if options.device == "cuda" else 1)  # The guard does some work at the first step after it opens.
            return clock(steps)

    steps = max(1, round(BLOCK_SECONDS / steady(strict, 1)))
    modes = d9m.guard, strict, strict_without_fill
    return in_turns([lambda mode=mode: steady(mode, steps) for mode in modes], options.rounds)


def start_time(mode: str, device: str) -> float:
    command = [sys.executable, "-c", START, mode, device]
    done = subprocess.run(command, cwd=os.path.dirname(os.path.abspath(__file__)), stdout=subprocess.PIPE, check=True)
    return float(done.stdout.split()[-1])


def spread(values: list[float], unit: str) -> str:
    low, median, high = statistics.quantiles(values, method="inclusive")
    return f"{median:+.2f}{unit} ({low:+.2f} to {high:+.2f})"


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def report(name: str, baseline: str, added: list[float], unfilled: str, target: float, unit: str) -> int:
    low, median, high = statistics.quantiles(added, method="inclusive")
    verdict = ("missed" if median > target else "met") + (", within the noise" if low <= target < high else "")
    print_row(name, baseline, spread(added, unit), unfilled, f"{target}{unit}", verdict)
    return int(median > target)


def report_step(name: str, options: argparse.Namespace) -> int:
    try:
        guarded, *baselines = step_times(name, options)
    except ModuleNotFoundError as error:
        print_row(name, f"needs {error.name}", "", "", "", "")
        return 2
    plain, unfilled = ([100 * (g / b - 1) for g, b in zip(guarded, each, strict=True)] for each in baselines)
    milliseconds = f"{statistics.median(baselines[0]) * 1e3:.2f} ms"
    return report(name, milliseconds, plain, spread(unfilled, "%"), STEP_TARGETS[name], "%")


def report_start(options: argparse.Namespace) -> int:
    ways = [lambda mode=mode: start_time(mode, options.device) for mode in ("guard", "strict")]
    guarded, plain = in_turns(ways, min(options.rounds, 5))
    added = [g - p for g, p in zip(guarded, plain, strict=True)]
    return report("Start-up", f"{statistics.median(plain):.2f} s", added, "", START_TARGET, " s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="run only the rows whose names hold one of these")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--small", action="store_true", help="use small inputs, as the CPU always does")
    parser.add_argument("--rounds", type=int, default=15, help="default: 15, of which start-up takes at most 5")
    options = parser.parse_args()
    options.small |= options.device == "cpu"
    rows = [*STEP_TARGETS, "Start-up"]
    rows = [name for name in rows if not options.words or any(word in name for word in options.words)]
    if options.rounds < 2 or not rows:
        parser.error(f"give at least 2 rounds, and words among {', '.join(STEP_TARGETS)} and Start-up")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Older strict modes need it, and the guard sets it.

    on_cpu = f"the CPU ({torch.get_num_threads()} threads), where the kernel audit is idle"
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else on_cpu
    print(f"PyTorch {torch.__version__} on {hardware}; {'small' if options.small else 'full'} inputs.\n")
    print_row("", "Strict", "The guard adds", "Over strict with no fill", "Target", "")
    print_row(*["---"] * 6)
    return max(report_start(options) if name == "Start-up" else report_step(name, options) for name in rows)


if __name__ == "__main__":
    sys.exit(main())
