"""Digests, on the host and by the sums that a GPU makes."""

import random

import numpy as np
import pytest
import torch

from d9m._adapters.torch import digests as torch_digests
from d9m._core import digests
from d9m._core.digests import Digest

DTYPES = (torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.float64, torch.complex64)


@pytest.fixture(params=["host", "sums", "cuda"])
def device(request, monkeypatch):
    monkeypatch.setattr(digests, "readers", dict.fromkeys((torch.Tensor, list), torch_digests.read))
    if request.param != "host":
        monkeypatch.setattr(torch_digests, "_CHUNK", 1 << 15)
        monkeypatch.setattr(torch_digests, "_SMALL", 1 << 12)
    if request.param == "sums":
        monkeypatch.setattr(torch_digests, "_is_summed_in_place", lambda tensor: True)
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return "cuda" if request.param == "cuda" else "cpu"


def of(value):
    return Digest(value).hex()


def test_the_digests_of_the_trace_format_stay(device):
    assert of({"b": np.arange(3, dtype="<i4"), "a": [1, 2.5, "x", None]}) == "8a3a39763fbeded0"
    is_summed = torch_digests._is_summed_in_place(torch.ones(1, device=device))
    assert of([torch.arange(5.0, device=device), None]) == ("ad997aa92958ef71" if is_summed else "3c0c821acb35364a")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 3, 4097, 40_001])
def test_every_element_counts(device, dtype, size):
    found = {of(torch.zeros(size, dtype=dtype, device=device))}
    places = {0, size // 2, size - 1}
    for place in places:
        tensor = torch.zeros(size + 1, dtype=dtype, device=device)[1:]  # Its memory is not aligned.
        tensor[place] = 1
        assert of(tensor) == of(tensor.clone())
        found.add(of(tensor))
    assert len(found) == len(places) + 1


def test_order_and_signs_count(device):
    x = torch.arange(1.0, 3 * 4096 + 1, device=device)
    flipped = torch.cat([-x[:4], x[4:]])
    variants = [x, x.flip(0), x.roll(4096), x.view(3, -1), x.view(3, -1).T, flipped, -x, x.view(torch.int32)]
    assert len(set(map(of, variants))) == len(variants)


def test_each_tensor_of_a_model_counts(device):
    sizes = [(1,), (), (0,), (2000,), *[(30, 30)] * 12]
    weights = [torch.zeros(size, dtype=DTYPES[2 + n % 2], device=device) for n, size in enumerate(sizes)]
    found = {of(weights)}
    for weight in weights:
        weight += 1
        found.add(of(weights))
    assert len(found) == len(weights)  # The empty one cannot change.
    assert of([weights[0], None]) != of([None, weights[0]])


def test_a_digest_is_of_the_values_at_the_time(device):
    x = torch.ones(10, device=device)
    before, taken = of(x), Digest(x)
    x += 1
    assert taken.hex() == before != of(x)


@pytest.mark.parametrize(
    ("make", "state"),
    [
        (random.Random, digests.python_state),
        (np.random.RandomState, lambda generator: digests.numpy_state(generator._bit_generator)),
        (np.random.default_rng, lambda generator: digests.numpy_state(generator.bit_generator)),
    ],
)
def test_a_generators_state_follows_its_seed_and_its_draws(make, state):
    generators = make(0), make(0), make(1)
    seen = set()
    for _ in range(700):
        one, twin, other = map(state, generators)
        assert one == twin
        seen |= {one, other}
        for generator in generators:
            generator.random()
    assert len(seen) == 1400


def test_strides_do_not_count(device):
    x = torch.arange(120.0, device=device).view(2, 3, 4, 5)
    assert of([x, x]) == of([x.contiguous(memory_format=torch.channels_last), torch.nn.Parameter(x)])
    assert of(x[:1, :1, :1, 1:2].expand(3, 1, 1, 1)) == of(torch.ones(3, 1, 1, 1, device=device))
    assert of((x * 1j).conj()) == of((x * 1j).conj().resolve_conj()) != of(x * 1j)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda x: torch.nested.nested_tensor([x, x[:1]]),
        lambda x: torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged),
    ],
)
def test_other_layouts(device, make):
    x = torch.eye(3, device=device)
    assert of(make(x)) == of(make(x.clone())) != of(make(x * 2))


def test_tensors_without_values_are_passed_over(device):
    freed = torch.ones(100, device=device)
    freed.untyped_storage().resize_(0)
    for tensor in freed, torch.ones(3, device="meta"), torch.nn.UninitializedParameter():
        assert of([tensor, torch.ones(1, device=device)]) != of([tensor, torch.zeros(1, device=device)])


def test_the_program_sees_none_of_our_ops(device):
    class Refusing(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, *_, **__):
            raise AssertionError(op)

    weights = [torch.ones(3, 3, device=device, requires_grad=True).T] * 2
    expected, nodes = of(weights), torch.autograd._get_sequence_nr()
    with Refusing():
        assert of(weights) == expected
    assert torch.autograd._get_sequence_nr() == nodes
    assert torch.is_grad_enabled()
