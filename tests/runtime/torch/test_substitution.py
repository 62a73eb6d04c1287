"""What the guard replaces, and that it puts it back."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from runtime.torch.running import DEVICE, draw, find, outcome, substituted
from runtime.torch.table import ROWS
from torch.utils._python_dispatch import TorchDispatchMode

import d9m
from d9m._adapters.torch import overrides

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def put():
    return torch.zeros(2).put_(torch.tensor([0, 0]), torch.tensor([1.0, 2.0])).tolist()


def refused():
    return pytest.raises(RuntimeError, match="deterministic implementation")


def test_the_guard_that_opened_last_decides():
    with d9m.guard(substitute=False):
        with refused():
            put()
        with d9m.guard():
            assert put() == [2, 0]
            with refused(), d9m.guard(substitute=False):
                put()
            assert put() == [2, 0]
        with refused():
            put()
    with refused():
        d9m.guard(substitute=False)(put)()
    with pytest.raises(TypeError, match="True or False"):
        d9m.guard(substitute="no")


def test_everything_is_put_back_after_an_error(run):
    run("""
        import contextlib, torch, d9m
        from d9m._adapters.torch import overrides

        def state():
            tables = [torch._C._dispatch_dump(f"aten::{op}") for op, *_ in overrides.replacements() if ":" not in op]
            fill = torch.utils.deterministic.fill_uninitialized_memory
            return tables, torch._decomp.decompositions._upsample_linear_vec, torch.nn.Module.__init__, fill

        before = state()
        assert all(before[0])  # Each op exists.
        with contextlib.suppress(KeyError), d9m.guard():
            torch.ones(1, requires_grad=True).sum().backward()
            assert all(now != then for now, then in zip(state(), before))
            raise KeyError
        assert state() == before
    """)


def test_guards_may_open_and_close_while_another_thread_is_in_one_of_our_kernels(run):
    run("""
        import contextlib, threading, time, torch, d9m

        def put():
            torch.zeros(5000).put_(torch.arange(5000), torch.ones(5000))

        def work():
            while not done:
                with contextlib.suppress(RuntimeError):  # A guard may open in the middle of the call.
                    put()

        done, thread = False, threading.Thread(target=work)
        with d9m.guard():
            thread.start()
        for _ in range(300):
            with d9m.guard():
                time.sleep(0.001)
        torch.use_deterministic_algorithms(True)
        try:
            put()
            raise SystemExit("still substituted")
        except RuntimeError:
            pass
        finally:
            done = True
    """)


def test_a_float16_mean_over_more_pixels_than_float16_can_count():
    x, target = torch.randn(1, 2, 300, 300, requires_grad=True), torch.randint(2, (1, 300, 300))
    options = {"arguments": ((x, target), {}), "spoil": lambda grad: torch.full_like(grad, 1024)}
    exact = outcome(F.cross_entropy, dtype=torch.float32, **options)
    with substituted():
        ours = outcome(F.cross_entropy, dtype=torch.float16, **options)
    torch.testing.assert_close([each.float() for each in ours], exact, rtol=0.01, atol=1e-4)


def test_enable_covers_a_torch_that_is_imported_later_and_prints_nothing(run):
    result = run("""
        import d9m
        d9m.enable()
        import torch
        print(torch.zeros(2).put_(torch.tensor([0, 0]), torch.tensor([1.0, 2.0])).tolist())
        d9m.enable(substitute=False)
        try:
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
        except RuntimeError:
            print("refused")
    """)
    assert (result.stdout, result.stderr) == ("[2.0, 0.0]\nrefused\n", "")


def test_in_place_and_out_forms_are_replaced():
    x, index = torch.full((3,), 2.0, device=DEVICE), torch.tensor([0, 0], device=DEVICE)
    with substituted() as served:
        out = x.new_empty(0)
        assert torch.cumprod(x, 0, out=out) is out
        assert out.tolist() == x.clone().cumprod_(0).tolist() == [2, 4, 8]
        assert torch.index_reduce(x, 0, index, x[:2], "prod", out=out).tolist() == [8, 2, 2]
        assert torch.median(out, 0, out=(x.new_empty(()), index.new_empty(()))).values == 2
    assert served == ["cumprod.out", "cumprod_", "index_reduce.out", "median.dim_values"]


def test_torchs_slow_detours_lead_to_our_kernels():
    """`F.interpolate`, `F.pad` and `F.max_pool3d` take them for CUDA tensors in deterministic mode."""
    x, detours = torch.randn(1, 2, 4, 4, 4, device=DEVICE, requires_grad=True), torch._decomp.decompositions

    def results():
        outputs = [
            detours._upsample_linear_vec(x, None, True, [2.0] * 3),
            detours._replication_pad(x, [1, 2, 0, 1, 1, 1]),
            detours.max_pool3d_with_indices(x, 2, [], 0, 1, False)[0],
        ]
        return outputs, [torch.autograd.grad(each.square().sum(), x) for each in outputs]

    expected = results()
    with substituted() as served:
        torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-4)
    assert served == ["upsample_trilinear3d_backward", "replication_pad3d_backward", "max_pool3d_with_indices_backward"]


def test_cudnns_grid_sampler_has_a_replacement_with_the_same_gradients():
    x, grid, grad = torch.randn(2, 3, 4, 5), torch.randn(2, 3, 3, 2), torch.randn(2, 3, 3, 3)
    (kernel,) = [entry.kernel for entry in overrides.replacements() if entry.op == "cudnn_grid_sampler_backward"]
    expected = torch.ops.aten.grid_sampler_2d_backward(grad, x, grid, 0, 0, True, [True, True])
    torch.testing.assert_close(kernel(x, grid, grad), expected)


class ComparesStrides(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.name().removeprefix("aten::") in {entry.op for entry in overrides.replacements()}:
            with contextlib.suppress(NotImplementedError):
                args = [each.to("meta") if isinstance(each, torch.Tensor) else each for each in args]
                promised = op(*args, **kwargs or {})
                for real, meta in zip(
                    *(each if isinstance(each, tuple) else [each] for each in (result, promised)), strict=True
                ):
                    if real is not None and real.numel():
                        assert real.squeeze().stride() == meta.squeeze().stride(), op
        return result


IMAGES = [row for row in ROWS if any(word in row.path for word in ("pool", "interpolate", "grid", "pad"))]
IMAGES = [row for row in IMAGES if "unpool" not in row.path]  # The compiler never calls that kernel.


@pytest.mark.parametrize("row", IMAGES, ids=[row.label for row in IMAGES])
def test_a_result_has_the_strides_that_the_compiler_expects(row):
    def channels_last(tensor):
        batched = tensor.dim() > 4 or (tensor.dim() == 4 and "3d" not in row.path)
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if batched else tensor

    with substituted() as served, ComparesStrides():
        for seed in range(6):
            outcome(find(torch, row.path), draw(row, seed), torch.float32, arrange=channels_last)
    assert served


def test_an_unedited_model_trains_to_the_same_weights():
    def train():
        torch.manual_seed(0)
        nn = torch.nn
        model = nn.Sequential(
            nn.Conv1d(2, 4, 3, padding=1, padding_mode="reflect"),
            nn.AdaptiveMaxPool1d(7),
            nn.Upsample(12, mode="linear"),
            nn.AdaptiveAvgPool1d(5),
        ).to(DEVICE)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(model(torch.randn(3, 2, 9).to(DEVICE)), torch.randint(4, (3, 5)).to(DEVICE)).backward()
            optimizer.step()
        return model.state_dict()

    expected = train()
    with substituted() as served:
        torch.testing.assert_close(train(), expected, rtol=1e-3, atol=1e-3)
    assert {"nll_loss2d_forward", "upsample_linear1d_backward", "adaptive_max_pool2d_backward"} <= set(served)


class Scale(torch.nn.Module):
    def __init__(self, used):
        super().__init__()
        self.used, self.gain, self.bias = used, torch.nn.Parameter(torch.empty(3)), torch.nn.Parameter(torch.zeros(3))

    def forward(self, x):
        return (x * self.gain if self.used else x) + self.bias


def fills():
    return torch.utils.deterministic.fill_uninitialized_memory


def test_a_parameter_that_nobody_initialised_is_named_also_in_a_later_model():
    with d9m.guard():
        for _ in range(2):
            model = Scale(used=True).double()
            with pytest.raises(d9m.NondeterminismError, match=r"and `Scale.gain` may never have been initialised"):
                model(1).sum().backward()
            assert not fills()


def test_a_layer_that_a_step_makes_does_not_bring_the_fill_back():
    with d9m.guard():
        layers = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.ReLU())
        layers(torch.ones(1)).backward()
        torch.nn.MSELoss()(layers[:1](torch.ones(1)), torch.ones(1))
        assert not fills()


@pytest.mark.parametrize(("used", "x"), [(False, 1.0), (True, math.nan)], ids=["unused", "nan-input"])
def test_no_parameter_is_blamed_wrongly(used, x):
    with d9m.guard():
        model = Scale(used)
        if used:
            torch.nn.init.ones_(model.gain)
        model(x).sum().backward()
    assert model.bias.grad.tolist() == [1, 1, 1]


def test_the_fill_stays_on_without_substitution_and_off_if_the_user_turned_it_off(monkeypatch):
    with d9m.guard(substitute=False):
        Scale(used=True)(1).sum().backward()
        assert fills()
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    with d9m.guard():
        Scale(used=False)
        assert not fills()
    assert not fills()


@pytest.mark.parametrize("count", [0, 12])
def test_hspmm_has_the_rows_and_the_values_of_the_original(count):
    places = torch.stack([torch.arange(count) % 3 * 2, torch.arange(count) * 3 % 5])
    sparse = torch.sparse_coo_tensor(places, torch.randn(count), (7, 5), check_invariants=True).to(DEVICE)
    dense = torch.randn(5, 4, device=DEVICE)
    expected = torch.hspmm(sparse, dense).coalesce()
    with substituted() as served:
        result = torch.hspmm(sparse, dense)
    assert served == ["hspmm"]
    torch.testing.assert_close(result, expected)
