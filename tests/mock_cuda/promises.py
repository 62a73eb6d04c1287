"""What the guard promises of any piece of work on CUDA, as far as the mock can show it."""

import contextlib
import functools
import gc
import re
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves

import d9m
from d9m._kernels import images, known
from mock_cuda import Activity, captured, measured
from mock_cuda.building import folders
from mock_cuda.values import computed

# These have float atomics, and PyTorch's deterministic mode puts them in order.
_ORDERED = re.compile("flash_bwd_dq_dk_dv_loop")
_FLOAT_SCAN = re.compile(r"DeviceScan\w*Kernel<.*\b(float|double|Half|BFloat16)\b")  # It sums blocks as they finish.
_UNORDERED_ROUTINES = {"cusparseSpMM", "cusparseSpMV", "cudnnSpatialTfSamplerBackward"}


class Outcome(NamedTuple):
    eager: Activity
    graph: Activity | None = None  # If the work can be captured.
    obstacle: str = ""  # Why it cannot.


class Budget(NamedTuple):
    """Multiples of what the original takes, whose memory counts its inputs. Strict mode's own use always passes."""

    launches: float = 2
    memory: float = 2
    more_launches: int = 8
    more_memory: int = 64 << 10


def with_gradients(function, inputs):
    """A step that runs `function` forward and backward, and launches nothing of its own."""
    tensors = [each for each in tree_leaves(inputs) if isinstance(each, torch.Tensor)]
    leaves = [each for each in tensors if each.requires_grad]

    def step():
        if outputs := [each for each in tree_leaves(function()) if getattr(each, "requires_grad", False)]:
            torch.autograd.grad(outputs, leaves, [each.detach() for each in outputs], allow_unused=True)

    step.input_bytes = sum(each.nbytes for each in tensors if each.layout == torch.strided)
    return step


@contextlib.contextmanager
def training(**options):
    """The guard after a first backward pass, when it no longer fills new tensors."""
    with d9m.guard(0, **options), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(non-deterministic|d9m)")
        torch.ones((), requires_grad=True).backward()
        yield


@contextlib.contextmanager
def strict():
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.utils.deterministic.fill_uninitialized_memory = True


def unordered(activity):
    """What was launched that adds floats in no fixed order. The guard's audit reads what Triton launches."""
    found = _UNORDERED_ROUTINES.intersection(activity.routines)
    for symbol in set(activity.kernels):
        plain, *others = known.spellings(symbol)
        if (symbol in _atomic_kernels() and not _ORDERED.search(plain)) or any(map(_FLOAT_SCAN.search, others)):
            found.add(plain)
    return found


@functools.cache
def _atomic_kernels():
    paths = [folders("torch")[0] / "lib/libtorch_cuda.so", *folders("torchvision")[0].glob("_C*.so")]
    verdicts = [images.of_library(str(path), generations=[90]) for path in paths]
    assert all(each.suspects and not each.gap for each in verdicts)
    return {name for each in verdicts for name in each.suspects}


def outcome(step, scope=None, needs_values=False):
    with scope or contextlib.nullcontext(), computed() if needs_values else contextlib.nullcontext():
        frames = counters["frames"]["total"]
        eager = measured(step)
        # Dynamo leaves its caller's frame in a cycle, and so a loss whose graph is tied to the default stream.
        if counters["frames"]["total"] != frames:
            gc.collect()
        if eager.syncs or needs_values:
            return Outcome(eager, obstacle="it waits for the device")
        try:
            return Outcome(eager, captured(step))
        except RuntimeError:
            return Outcome(eager, obstacle=traceback.format_exc())


def original(step):
    """The outcome with no guard, and whether it took values to get one."""
    try:
        return outcome(step), False
    except (RuntimeError, IndexError, ValueError):
        return outcome(step, needs_values=True), True


def broken(step, budget=Budget()):  # noqa: B008
    """The promises that the guard breaks for `step`. A refusal is raised."""
    native, needs_values = original(step)
    return faults(step, native, outcome(step, training(), needs_values), budget, needs_values)


def faults(step, native, ours, budget, needs_values):
    inputs = getattr(step, "input_bytes", 0)
    is_short = 0 < inputs <= 4096  # One block of threads scans that much, in order.
    found = [f"launches {name}" for name in sorted(unordered(ours.eager)) if not (is_short and "Scan" in name)]
    if ours.eager.timings:
        found.append("chooses by timing")
    if native.graph and not ours.graph:
        found.append(f"cannot be captured: {ours.obstacle}")

    limits = {
        "syncs": native.eager.syncs,
        "launches": budget.launches * native.eager.launches + budget.more_launches,
        "peak": budget.memory * (native.eager.peak + inputs) - inputs + budget.more_memory,
    }
    if over := [name for name, limit in limits.items() if getattr(ours.eager, name) > limit]:
        theirs = Activity()
        with contextlib.suppress(RuntimeError):
            theirs = outcome(step, strict(), needs_values).eager
        found += [
            f"{name}: {getattr(ours.eager, name)} against {getattr(native.eager, name)}"
            for name in over
            if getattr(ours.eager, name) > getattr(theirs, name)
        ]
    # A capture may set up the generator, and each pooling or resizing op builds its table with one launch.
    if ours.graph and ours.graph.launches - ours.graph.compiled.count("_tabulate") > ours.eager.launches + 2:
        found.append(f"a graph holds {ours.graph.launches} launches, against {ours.eager.launches} in eager code")
    return found


def assert_names_line(error, file):
    """A backward kernel whose forward line is not kept gets the line that takes the gradients."""
    line = rf"{re.escape(Path(file).name)}:\d+, in |promises.py:\d+, in step\n +torch.autograd.grad"
    assert re.search(line, str(error)), str(error)
