"""Every op against its original, as an equivalent and under the guard."""

import contextlib
import math

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from runtime.torch.running import DEVICE, assert_same, draw, each_path, error, find, our_code, outcome, substituted
from runtime.torch.table import ROWS
from torch.utils.checkpoint import checkpoint

import d9m

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
each_row = pytest.mark.parametrize("row", ROWS, ids=[row.label for row in ROWS])
# Methods share their code with the functions, and the interpreter is slow.
FUNCTIONS = [row for row in ROWS if not row.path.startswith("Tensor.")]
each_function = pytest.mark.parametrize("row", FUNCTIONS, ids=[row.label for row in FUNCTIONS])


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 2 else tensor


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def arrangement(row, arguments, seed):
    arrange = [None, channels_last, strided][seed % 3]
    # Torch's CPU kernels reject these two.
    rejected = row.label == "nll_loss" or (row.label == "max_pool3d" and arguments[0][0].dim() == 4)
    return {"arguments": arguments, "arrange": None if rejected and arrange is channels_last else arrange}


def ways(row, triton):
    yield find(d9m.torch, row.path), our_code(triton)
    yield find(torch, row.path), substituted(triton)


def test_the_table_has_every_public_function():
    public = [f"nn.functional.{name}" for name in d9m.torch.nn.functional.__all__]
    public += [f"{module}.{name}" for module in ("Tensor", "sparse") for name in getattr(d9m.torch, module).__all__]
    assert {row.path for row in ROWS} == {*public, *d9m._ops.torch.functions.__all__}


@each_row
@settings(max_examples=10, phases=[Phase.generate], derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**31))
def test_values_and_gradients_in_float64(row, seed):
    options = {"dtype": torch.float64, **arrangement(row, draw(row, seed), seed)}
    for twice in {False, row.twice}:
        expected = outcome(find(torch, row.path), **options, twice=twice)
        for function, context in ways(row, triton=False):
            with context:
                assert_same(outcome(function, **options, twice=twice), expected)


@each_path
@each_function
def test_the_error_is_at_most_twice_the_originals(row, triton):
    for dtype in [torch.float32, *[torch.float16, torch.bfloat16] * row.half]:
        if triton and dtype == torch.bfloat16 and DEVICE == "cpu":
            continue  # The interpreter truncates to this type, where a GPU rounds.
        errors = []
        for seed in range(6 if dtype == torch.float32 else 2):
            options = arrangement(row, draw(row, seed), seed)
            exact = outcome(find(torch, row.path), dtype=torch.float64, rounding=dtype, **options)
            results = [outcome(find(torch, row.path), dtype=dtype, **options)]
            for function, context in list(ways(row, triton))[: 1 if triton else 2]:  # Both ways end in one kernel.
                with context:
                    results.append(outcome(function, dtype=dtype, **options))
                assert_same(results[-1], results[0], 1e-3 if dtype == torch.float32 else 0.25)
            errors.append([sum(map(error, result, exact)) for result in results])
        theirs, *ours = torch.tensor(errors).sum(0).tolist()
        assert max(ours) <= 2 * theirs, dtype


@each_function
def test_under_activation_checkpointing(row):
    function = find(d9m.torch, row.path)

    def recomputed(*args, **kwargs):
        return checkpoint(lambda *inputs: function(*inputs, **kwargs), *args, use_reentrant=False)

    recomputed.__name__ = function.__name__
    for seed in range(3):
        expected = outcome(find(torch, row.path), draw(row, seed), torch.float64)
        with our_code():
            assert_same(outcome(recomputed, draw(row, seed), torch.float64), expected)


@each_row
def test_the_original_reaches_a_kernel_that_varies_and_the_equivalent_does_not(row):
    with substituted() as served:
        for seed in range(8):
            outcome(find(d9m.torch, row.path), draw(row, seed), torch.float32, twice=row.twice)
        assert served == []
        for seed in range(8):
            outcome(find(torch, row.path), draw(row, seed), torch.float32)
        assert bool(served) == row.replaced


SPREADING = [
    row for row in FUNCTIONS if any(word in row.path for word in ("pool", "interpolate", "grid", "pad", "take"))
]


@each_path
@pytest.mark.parametrize("row", SPREADING, ids=[row.label for row in SPREADING])
def test_an_infinite_or_nan_gradient_reaches_its_own_cells_only(row, triton):
    """A loss scaler relies on this to see an overflow."""
    for seed, value in enumerate([math.inf, -math.inf, math.nan]):

        def spoil(gradient, value=value):
            gradient.view(-1)[gradient.numel() // 2 :][:1] = value
            return gradient

        options = {"arguments": draw(row, seed), "dtype": torch.float32, "spoil": spoil}
        expected = outcome(find(torch, row.path), **options)[:2]
        with our_code(triton):
            ours = outcome(find(d9m.torch, row.path), **options)[:2]
        if triton and "interpolate" in row.path:  # At an edge, weights of both signs are added up first.
            ours, expected = ([each.where(each.isfinite(), math.nan) for each in side] for side in (ours, expected))
        assert_same(ours, expected, 1e-3)


@each_function
def test_autocast_gives_the_same_types(row):
    if DEVICE == "cpu" and row.label in ("max_pool3d", "lp_pool3d", "mv-vector"):
        pytest.skip("we follow CUDA's autocast lists, and the CPU's differ for this op")

    def under_autocast(function):
        def run(*args, **kwargs):
            with torch.autocast(DEVICE, torch.bfloat16):
                return function(*args, **kwargs)

        run.__name__ = function.__name__
        return run

    for seed, dtype in enumerate([torch.float32, torch.bfloat16] * 2):
        expected = None
        with contextlib.suppress(RuntimeError):  # Torch lacks some 16-bit kernels.
            expected = outcome(under_autocast(find(torch, row.path)), draw(row, seed), dtype)
        for function, context in ways(row, triton=False) if expected else ():
            with context:
                assert_same(outcome(under_autocast(function), draw(row, seed), dtype), expected, 0.25)
