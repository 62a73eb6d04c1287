"""Repeats at the sizes of real models, which only a GPU can show. Without one, the benchmark is only tried out."""

import contextlib
import subprocess
import sys

import pytest
import torch
from harness import ROOT
from runtime.torch.running import each_path, needs_cuda, our_code
from torch_cases import cases
from torch_models import MODELS, trainer

import d9m

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CASES = list(cases("cuda"))


def repeats(run):
    first = run()
    return all(all(map(torch.equal, run(), first)) for _ in range(19))


@needs_cuda
@each_path
@pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])
def test_an_op_gives_the_same_bits_20_times(case, triton):
    native_repeats = repeats(case.bind(torch))
    with our_code(triton):
        assert repeats(case.bind(d9m.torch))
        with d9m.guard():
            assert repeats(case.bind(torch))
    if native_repeats:
        pytest.skip("ours repeats, but so did the native op")


@needs_cuda
@pytest.mark.parametrize("name", MODELS)
def test_a_guarded_model_trains_to_the_same_weights_twice(name):
    def weights(mode):
        with mode():
            model, step = trainer(name, "cuda", small=False)
            step(), step(), step()
        return list(model.state_dict().values())

    try:
        native_repeats = all(map(torch.equal, weights(contextlib.nullcontext), weights(contextlib.nullcontext)))
    except ModuleNotFoundError as error:
        pytest.skip(f"needs {error.name}")
    assert all(map(torch.equal, weights(d9m.guard), weights(d9m.guard)))
    if native_repeats:
        pytest.skip("the guarded run repeats, but so did the native one")


@needs_cuda
def test_an_equivalent_can_be_captured_in_a_cuda_graph():
    (case,) = [case for case in cases("cuda", small=True) if case.name == "interpolate, U-Net"]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        run = case.bind(d9m.torch)
        expected = run()
    with torch.cuda.graph(graph, stream=stream):
        results = run()
    graph.replay()
    assert all(map(torch.equal, results, expected))


@needs_cuda
def test_the_guard_works_with_the_compilers_cuda_graphs():
    x = torch.randn(2, 8, 65, 65, device="cuda", requires_grad=True)
    with d9m.guard():
        pool = torch.compile(torch.nn.AdaptiveAvgPool2d(6), mode="reduce-overhead")
        assert repeats(lambda: [torch.autograd.grad(pool(x).square().sum(), x)[0].clone()])


def test_the_benchmark_runs():
    command = [sys.executable, ROOT / "benchmarks" / "torch_speed.py", "--small", "U-Net", "accumulate"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout.splitlines()
    rows = {line.split(" | ")[0].removeprefix("| "): line for line in lines}
    assert {"interpolate, U-Net", "put, accumulate", "Geometric mean", "U-Net"} <= set(rows)
    assert "repeat" not in rows["U-Net"]
