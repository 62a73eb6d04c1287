"""Real launches. Each test has a process of its own, since CUPTI and a loaded library stay."""

import textwrap

import pytest
from runtime.audit import building
from runtime.audit.building import HERE, needs_cupy, needs_gpu, needs_nvcc, needs_triton

pytestmark = [needs_gpu, needs_triton]

PRELUDE = f"""
import ctypes, sys, warnings
import pytest, torch
import d9m

sys.path.append({str(HERE)!r})
warnings.simplefilter("error", d9m.NondeterminismWarning)

def refused(name):
    return pytest.raises(d9m.NondeterminismError, match=f"(?s)`{{name}}` adds floats atomically.*train.py:")

def varies(run):
    return len({{float(run()) for _ in range(30)}}) > 1
"""


@pytest.fixture
def check(run):
    torch = pytest.importorskip("torch")
    if torch.version.cuda is None:
        pytest.skip("needs a CUDA build of PyTorch")
    return lambda source, *args: run(PRELUDE + textwrap.dedent(source), *args, TRITON_INTERPRET="0")


def test_triton(check):
    check("""
        import triton_cases

        def total(values):
            cell = values.new_zeros(1)
            triton_cases.total[(len(values),)](values, cell)
            return cell

        floats = torch.randn(1 << 16, device="cuda")
        integers = (floats * 100).int()
        assert varies(lambda: total(floats))
        with d9m.guard():
            with refused("total"):
                total(floats)
            with refused("total"), torch.profiler.profile():
                total(floats)
            assert total(integers) == integers.sum()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                captured = total(integers)
            graph.replay()
            assert captured == integers.sum()
        with d9m.guard(allow=["kernel:total"]):
            total(floats)
    """)


def test_inductor(check):
    check("""
        import triton_cases

        @torch.compile(fullgraph=True)
        def total(values):
            cell = values.new_zeros(1)
            triton_cases.total[(len(values),)](values, cell)
            return cell

        with d9m.guard():
            assert total(torch.ones(64, dtype=torch.int32, device="cuda")) == 64
            with refused("total.*"):
                total(torch.ones(64, device="cuda"))
    """)


@needs_cupy
def test_cupy(check):
    check("""
        import cupy

        SOURCE = 'extern "C" __global__ void total(T* all, T* cell) { atomicAdd(cell, all[blockIdx.x]); }'

        def total(values, kind):
            cell = cupy.zeros(1, values.dtype)
            cupy.RawKernel(f"typedef {kind} T; {SOURCE}", "total")((len(values),), (1,), (values, cell))
            return cell[0]

        floats = cupy.random.randn(1 << 16, dtype="f")
        integers = (floats * 100).astype("i")
        assert varies(lambda: total(floats, "float"))
        with d9m.guard():
            with refused("total"):
                total(floats, "float")
            assert total(integers, "int") == integers.sum()
    """)


@needs_nvcc
def test_an_extension(check, tmp_path):
    library = building.extension(tmp_path, "-arch=native")
    source = """
        torch.zeros(1, device="cuda")
        with d9m.guard():
            library = ctypes.CDLL(sys.argv[1])
            library.sum(0)
            with refused("demo::total"):
                library.sum(1)

            stream = torch.cuda.Stream()
            library.use_stream(ctypes.c_void_p(stream.cuda_stream))
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                library.sum(0)
            graph.replay()
            with refused("demo::total"), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
                library.sum(1)

            with pytest.warns(d9m.NondeterminismWarning, match="torch.profiler"), torch.profiler.profile() as profile:
                library.sum(0)
                torch.cuda.synchronize()
            assert any("demo::total" in event.name for event in profile.events())
    """
    check(source, str(library))


def test_ordinary_training_passes(check):
    check("""
        from torch import nn

        images = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.MaxPool2d(2), nn.Flatten(2))
        text = nn.Sequential(nn.Embedding(100, 64), nn.TransformerEncoderLayer(64, 2, batch_first=True))
        batches = torch.randn(8, 3, 32, 32), torch.randint(100, (8, 512))
        with d9m.guard(0):
            for model, batch in zip((images, text), batches):
                optimizer = torch.optim.AdamW(model.cuda().parameters())
                for forward in model, torch.compile(model):
                    with torch.autocast("cuda"):
                        scores = forward(batch.cuda()).flatten(0, 1)
                    nn.functional.cross_entropy(scores, scores.argmin(1)).backward()
                    optimizer.step()
                assert all(each.grad.isfinite().all() for each in model.parameters())
    """)
