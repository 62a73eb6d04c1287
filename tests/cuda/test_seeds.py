"""A guard's seed on the device."""

import pytest
import torch

import d9m


@pytest.mark.parametrize("name", ["seed", "seed_all"])
def test_a_bare_seed_follows_from_the_guards(name):
    def reseed():
        assert getattr(torch.cuda, name)() is None
        return torch.cuda.initial_seed()

    def twice(seed):
        with d9m.guard(seed):
            return reseed(), reseed()

    torch.cuda.init()
    assert twice(0) == twice(0)
    assert len({*twice(0), *twice(1), reseed(), reseed()}) == 6
