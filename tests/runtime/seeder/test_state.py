"""Saving and loading, and libraries that are imported afterwards."""

import io
import json
import random

import numpy as np
import pytest
import torch

import d9m
from d9m._seeder import _seal


def draws(*generators):
    return [random.gauss(0, 1), np.random.randn(), torch.randn(()).item(), *(each.random() for each in generators)]


def in_mid_epoch(rank=0, seed=0, shared=False):
    seeder = d9m.Seeder(seed, rank=rank)
    generators = seeder.register(np.random.default_rng(), "own"), seeder.register(random.Random(), shared=True)
    seeder.reseed("train", 1, shared=shared)
    return seeder, generators, draws(*generators)


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("store", [through_torch, lambda state: json.loads(json.dumps(state))], ids=["torch", "json"])
def test_a_stored_state_goes_on_where_it_was_saved(store):
    seeder, generators, _ = in_mid_epoch(seed=2**100)
    state, following = seeder.state_dict(), draws(*generators)
    other, generators, _ = in_mid_epoch(seed=5)
    other.load_state_dict(store(state))
    assert other.seed == 2**100
    assert other.state_dict() == state
    assert draws(*generators) == following


@pytest.mark.parametrize("shared", [False, True])
def test_rank_0s_state_does_not_make_the_ranks_alike(shared):
    seeder, generators, _ = in_mid_epoch(shared=shared)
    state, on_rank_0 = seeder.state_dict(), draws(*generators)
    found = []
    for _ in range(2):
        other, generators, earlier = in_mid_epoch(rank=1, shared=shared)
        other.load_state_dict(state)
        found.append(draws(*generators))
    assert found[0] == found[1]
    assert [a == b for a, b in zip(found[0], on_rank_0, strict=True)] == [shared] * 3 + [False, True]
    assert set(found[0]).isdisjoint(earlier)


def resealed(state, **fields):
    return _seal({name: value for name, value in {**state, **fields}.items() if name != "checksum"})


@pytest.mark.parametrize(
    ("spoil", "error", "text"),
    [
        (lambda state: None, TypeError, "must be a dict"),
        (lambda state: {"seeder": state}, ValueError, "not one from `Seeder.state_dict"),
        (lambda state: {"version": 2}, ValueError, "version 2.*upgrade d9mlint"),
        (lambda state: {**state, "seed": 9}, ValueError, "damaged or edited"),
        (lambda state: {**state, "streams": {"torch": torch.ones(1)}}, ValueError, "damaged or edited"),
        (lambda state: resealed(state, generators={"'lost'": {"": 1}}), ValueError, "register 'lost' first"),
        (
            lambda state: resealed(state, streams={**state["streams"], "torch": {"seed": 0, "cpu": "00"}}),
            ValueError,
            "does not fit",
        ),
        (
            lambda state: resealed(state, generators={**state["generators"], "#0": state["generators"]["'own'"]}),
            ValueError,
            "does not fit",
        ),
    ],
    ids=["none", "wrapped", "newer", "edited", "foreign", "unregistered", "another torch", "another kind"],
)
def test_a_refused_state_changes_nothing(spoil, error, text):
    spoiled = spoil(in_mid_epoch(seed=1)[0].state_dict())
    seeder = in_mid_epoch()[0]
    before = seeder.state_dict()
    with pytest.raises(error, match=text):
        seeder.load_state_dict(spoiled)
    assert seeder.state_dict() == before


def test_a_library_that_is_imported_later_gets_its_state_or_its_seed(run, tmp_path):
    seeder = d9m.Seeder(0)
    seeder.reseed("train", 1)
    from_the_start = draws()[2]
    state, following = seeder.state_dict(), draws()
    del state["streams"]["torch"]
    (tmp_path / "state.json").write_text(json.dumps(resealed(state)))
    source = """
        import json, random, sys
        import d9m
        d9m.seed(1)
        seeder, state = d9m.Seeder(2), json.load(open("state.json"))
        seeder.load_state_dict(state)
        assert seeder.state_dict() == state and "numpy" not in sys.modules
        import numpy as np, torch
        print([random.gauss(0, 1), np.random.randn(), torch.randn(()).item()])
        seeder.load_state_dict(seeder.state_dict())
        assert not torch.cuda.is_initialized()
    """
    assert json.loads(run(source).stdout) == [*following[:2], from_the_start]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a GPU.")
def test_cuda_goes_on_where_it_was_saved_whether_or_not_it_has_started(run, tmp_path):
    def draw(generator=None):
        return torch.rand((), device="cuda", generator=generator).item()

    seeder = d9m.Seeder(0)
    seeder.reseed(0)
    first = draw()
    state, second = seeder.state_dict(), draw()
    seeder.load_state_dict(state)
    assert draw() == second != first
    (tmp_path / "state.json").write_text(json.dumps(state))
    source = """
        import json, torch, d9m
        d9m.Seeder(0).load_state_dict(json.load(open("state.json")))
        assert not torch.cuda.is_initialized()
        print(torch.rand((), device="cuda").item())
    """
    assert float(run(source).stdout) == second

    own = seeder.register(torch.Generator("cuda"))
    seeder.reseed(0)
    assert draw() == first != draw(own)
    state, following = seeder.state_dict(), draw(own)
    seeder.load_state_dict(state)
    assert draw(own) == following
