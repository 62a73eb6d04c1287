"""The audit of real launches. Each test has a process of its own, since CUPTI and a loaded library stay."""

import textwrap

import mock_cuda
import pytest
from runtime.kernels.building import HERE

PRELUDE = f"""
import ctypes, sys, warnings
import pytest, torch
import d9m

sys.path.append({str(HERE)!r})
warnings.simplefilter("error", d9m.NondeterminismWarning)
MOCK = {mock_cuda.ACTIVE}  # It has no values, and no profile.
ACTIVITIES = [torch.profiler.ProfilerActivity.CPU] if MOCK else None

def refused(name):
    return pytest.raises(d9m.NondeterminismError, match=f"(?s)`{{name}}` adds floats atomically.*train.py:")

def varies(run):
    return MOCK or len({{float(run()) for _ in range(30)}}) > 1
"""


@pytest.fixture
def check(run):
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
            with refused("total"), torch.profiler.profile(activities=ACTIVITIES):
                total(floats)
            assert total(integers) == integers.sum() or MOCK
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                captured = total(integers)
            graph.replay()
            assert captured == integers.sum() or MOCK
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
            assert total(torch.ones(64, dtype=torch.int32, device="cuda")) == 64 or MOCK
            with refused("total.*"):
                total(torch.ones(64, device="cuda"))
    """)


@pytest.mark.parametrize("name", ["extension.so", "large.so"])
def test_an_extension(check, extension, name):
    source = """
        torch.zeros(1, device="cuda")
        with d9m.guard():
            library = ctypes.CDLL(sys.argv[1])
            torch.ones(1, device="cuda").sin()
            with refused("demo::total"):  # It is the library's first launch.
                library.sum(1)
            library.sum(0)

            stream = torch.cuda.Stream()
            library.use_stream(ctypes.c_void_p(stream.cuda_stream))
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                library.sum(0)
            graph.replay()
            with refused("demo::total"), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
                library.sum(1)

            with pytest.warns(d9m.NondeterminismWarning, match="torch.profiler"):
                with torch.profiler.profile(activities=ACTIVITIES) as profile:
                    library.sum(0)
                    torch.cuda.synchronize()
            assert MOCK or any("demo::total" in event.name for event in profile.events())
    """
    check(source, str(extension.with_name(name)))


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
                assert all(each.grad.cpu().isfinite().all() for each in model.parameters())
    """)


def test_flex_attention_with_a_learned_bias_gets_a_remedy_that_works(check):
    check("""
        from torch.nn.attention.flex_attention import flex_attention

        q = torch.randn(1, 1, 128, 16, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        bias = torch.zeros(128, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        with d9m.guard():
            result = torch.compile(flex_attention)(q, q, q, lambda score, b, h, row, column: score + bias[row, column])
            with refused(".*") as caught:
                result.sum().backward()
            assert "`attn_mask`" in str(caught.value) and "torch.compiler.disable" not in str(caught.value)
            torch.nn.functional.scaled_dot_product_attention(q, q, q, attn_mask=bias).sum().backward()
            assert bias.grad is not None
    """)
