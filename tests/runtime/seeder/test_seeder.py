"""Keys, ranks, registered generators and DataLoader workers."""

import enum
import functools
import itertools
import os
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
from runtime.seeder.training import Noisy
from torch.utils.data import ConcatDataset, DataLoader, Subset

import d9m
from d9m._core.keys import number


def draws():
    return random.getrandbits(62), int(np.random.randint(2**62, dtype="int64")), int(torch.randint(2**62, ()))


def after(seeder, *arguments, **keywords):
    seeder.reseed(*arguments, **keywords)
    return draws()


def test_derived_seeds_are_pinned():
    """Checkpoints rely on these numbers. A change to them needs a new version of the state."""
    seeder, given = d9m.Seeder(1), []
    named, unnamed = seeder.register(random.Random(), "name"), seeder.register(random.Random(), shared=True)
    seeder.register(given.append)
    found = {
        "reseed": after(seeder, "train", 2),
        "devices": torch.initial_seed(),
        "registered": (named.getrandbits(32), unnamed.getrandbits(32), given[-1]),
        "rank": after(d9m.Seeder(1, rank=3), 0),
        "shared": after(d9m.Seeder(1), 0, shared=True),
        "numpy": int(seeder.generator("job", 4).bit_generator.random_raw()),
        "random": seeder.generator("job", 4, kind="random").getrandbits(32),
        "torch": int(torch.randint(2**62, (), generator=seeder.generator("job", 4, kind="torch"))),
        "worker": (seeder.worker_init_fn(1), draws())[1],
    }
    assert found == {
        "reseed": (3018123211378526142, 2803440160869062183, 1380858829525255303),
        "devices": 6688678074323112004,
        "registered": (1276440984, 3331177116, 1304600146),
        "rank": (3134055400097612187, 3363047965809586729, 1404813971472747788),
        "shared": (1515435522132582295, 4047424187673606199, 1086655316349416884),
        "numpy": 1593505845696535604,
        "random": 1759413906,
        "torch": 1326112095916614670,
        "worker": (2696054185873334170, 2006841690303822933, 3164841058964348004),
    }


def test_keys_do_not_collide():
    keys = itertools.product((0, 1, 2, 2**32 + 1), (0, 1), (0, 1, -1, "1", ""), (0, 1, 2))
    numbers = [each for seed, rank, *key in keys for each in after(d9m.Seeder(seed, rank=rank), *key)]
    parts = [(), (0,), (0, 0), (1,), ("1",), (1, 2), (2, 1), (12,), ("a", "b"), ("ab",), ('a","b',), ("\udc80",)]
    numbers += [d9m.Seeder(0).generator(*key, shared=shared).random() for key in parts for shared in (False, True)]
    assert len(set(numbers)) == len(numbers)


def test_keys_whose_seeds_agree_in_32_bits_get_different_streams_from_torch():
    seen = {}
    for epoch in itertools.count():
        other = seen.setdefault(number(((0, 0, ("task", 0, epoch)), "torch"), 32), epoch)
        if other != epoch:
            break
    ours, theirs = [], []
    for each in (epoch, other):
        ours.append(after(d9m.Seeder(0), 0, each)[2])
        torch.manual_seed(torch.initial_seed())
        theirs.append(draws()[2])
    assert theirs[0] == theirs[1]
    assert ours[0] != ours[1]


def test_equal_numbers_and_strings_of_other_types_are_the_same_key():
    task = enum.Enum("Task", {"TRAIN": "train"}, type=str).TRAIN
    assert after(d9m.Seeder(np.int64(1)), task, torch.tensor(2)) == after(d9m.Seeder(1), "train", 2)


def test_only_reseed_touches_the_global_streams_and_it_leaves_generator_alone():
    seeder = d9m.Seeder(0)
    before, expected = seeder.generator("job").random(), after(seeder, 0)
    seeder.reseed(0)
    for kind in ("numpy", "random", "torch"):
        d9m.Seeder().generator(kind=kind)
    assert draws() == expected
    assert seeder.generator("job").random() == before


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: d9m.Seeder("0"), TypeError, "seed must be an integer"),
        (lambda: d9m.Seeder(True), TypeError, "seed must be an integer"),
        (lambda: d9m.Seeder(-1), ValueError, "seed must not be negative"),
        (lambda: d9m.Seeder(2**128), ValueError, "seed must be from 0"),
        (lambda: d9m.Seeder(0, rank=-1), ValueError, "rank must not be negative"),
        (lambda: d9m.Seeder(0).reseed(0.5), TypeError, "task must be an integer or a string"),
        (lambda: d9m.Seeder(0).reseed(0, "1"), TypeError, "epoch must be an integer"),
        (lambda: d9m.Seeder(0).reseed(0, shared="no"), TypeError, "`shared` must be True or False"),
        (lambda: d9m.Seeder(0).generator(object()), TypeError, "key must be an integer or a string"),
        (lambda: d9m.Seeder(0).generator(kind="jax"), ValueError, "`kind` must be"),
        (lambda: d9m.Seeder(0).register([1]), TypeError, "found no generator in this list"),
        (lambda: d9m.Seeder(0).register([random.choice, np.random.rand]), TypeError, "found no generator"),
        (lambda: d9m.Seeder(0).register(random.SystemRandom()), TypeError, "found no generator"),
        (lambda: d9m.Seeder(0).register(random.Random(), True), TypeError, "name must be a string"),
    ],
)
def test_bad_arguments(call, error, text):
    expected = after(d9m.Seeder(0), "before")
    d9m.Seeder(0).reseed("before")
    with pytest.raises(error, match=text):
        call()
    assert draws() == expected


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ({"RANK": "3", "LOCAL_RANK": "1", "SLURM_PROCID": "0"}, 3),
        ({"SLURM_PROCID": "2"}, 2),
        ({"OMPI_COMM_WORLD_RANK": "2", "SLURM_PROCID": "0"}, 2),
        ({"LOCAL_RANK": "1"}, 1),
        ({"RANK": "-1", "LOCAL_RANK": "", "TF_CONFIG": "{}"}, 0),
        ({"TF_CONFIG": '{"cluster": {"chief": ["a"], "worker": ["b"]}, "task": {"type": "worker", "index": 0}}'}, 1),
    ],
)
def test_the_rank_comes_from_the_launcher(variables, rank):
    shared = after(d9m.Seeder(0), 0, shared=True)
    os.environ.update(variables)
    assert after(d9m.Seeder(0), 0) == after(d9m.Seeder(0, rank=rank), 0) != after(d9m.Seeder(0, rank=rank + 1), 0)
    assert after(d9m.Seeder(0), 0, shared=True) == shared


@pytest.mark.parametrize("name", ["RANK", "TF_CONFIG"])
def test_a_bad_variable_is_named(name):
    os.environ[name] = "first"
    with pytest.raises(ValueError, match=f"variable {name}"):
        d9m.Seeder(0).reseed(0)


def test_a_picked_seed_is_told_and_repeats_the_run(capsys):
    seeder = d9m.Seeder()
    assert f"d9m.Seeder({seeder.seed})" in capsys.readouterr().err
    assert after(seeder, 0) == after(d9m.Seeder(seeder.seed), 0) != after(d9m.Seeder(), 0)


def test_ranks_that_cannot_reach_each_other_do_not_each_pick_a_seed():
    d9m.Seeder()
    os.environ.update(RANK="1", WORLD_SIZE="2")
    seeder = d9m.Seeder()
    with pytest.raises(RuntimeError, match="cannot reach the other ranks"):
        seeder.reseed(0)


def test_a_rank_that_rank_0_starts_inherits_its_seed(run):
    source = """
        import os, subprocess, sys
        import d9m
        print(d9m.Seeder().seed, flush=True)
        if "LOCAL_RANK" not in os.environ:
            subprocess.run([sys.executable, __file__], env={**os.environ, "LOCAL_RANK": "1", "WORLD_SIZE": "2"})
        assert not {"numpy", "torch", "tensorflow", "keras", "lightning"} & set(sys.modules)
    """
    done = run(source)
    first, second = done.stdout.split()
    assert first == second
    assert done.stderr.count("\n") == 1


GENERATORS = {
    "Random": (random.Random, lambda each: each.gauss(0, 1)),
    "Generator": (np.random.default_rng, lambda each: int(each.integers(2**32, dtype="uint32"))),
    "Philox": (lambda: np.random.Generator(np.random.Philox()), lambda each: each.random()),
    "SFC64": (np.random.SFC64, lambda each: each.random_raw()),
    "RandomState": (np.random.RandomState, lambda each: each.randn()),
    "RandomState on PCG64": (lambda: np.random.RandomState(np.random.PCG64()), lambda each: each.randn()),
    "torch": (torch.Generator, lambda each: torch.randn((), generator=each).item()),
}


@pytest.mark.parametrize(("make", "draw"), GENERATORS.values(), ids=GENERATORS)
def test_a_registered_generator_is_seeded_saved_and_restored(make, draw):
    def first_draws(rank, epoch):
        seeder = d9m.Seeder(0, rank=rank)
        generators = [seeder.register(make()), seeder.register(make()), seeder.register(make(), shared=True)]
        for each in generators * rank:
            draw(each)  # It leaves half of a pair of numbers behind.
        seeder.reseed(0, epoch)
        numbers = [draw(each) for each in generators]
        state, following = seeder.state_dict(), [draw(each) for each in generators]
        seeder.load_state_dict(state)
        assert [draw(each) for each in generators] == following != numbers
        return numbers

    first, other_rank = first_draws(0, 0), first_draws(1, 0)
    assert first == first_draws(0, 0)
    assert first[2] == other_rank[2]
    assert len({*first, *other_rank, *first_draws(0, 1)}) == 8


def test_a_name_makes_a_stream_independent_of_other_registrations():
    busy, idle = d9m.Seeder(0), d9m.Seeder(0)
    other = busy.register(random.Random())
    busy.register(other)
    busy.register(random.Random(), "noise")
    assert busy.register(random.Random(), "noise").random() == idle.register(random.Random(), "noise").random()
    assert list(busy.state_dict()["generators"]) == ["#0", "'noise'"]


def test_generators_are_found_wherever_an_object_stores_them():
    class Slotted:
        __slots__ = ("rng", "unset")

    class Holder(list):
        def __iter__(self):
            raise AssertionError

        def __getattr__(self, name):
            raise AssertionError

    rngs = [random.Random(0) for _ in range(7)]
    holder, slotted, captured = Holder([rngs[0]]), Slotted(), rngs[1]
    slotted.rng = rngs[2]
    holder.parts = {"a": slotted, 1: (rngs[3].random,), "closure": lambda: captured.random(), "cycle": holder}
    holder.partial, holder.module = functools.partial(print, rng=rngs[4]), random
    holder.samples = [*range(1000), rngs[5]]
    holder.datasets = [[random.Random(0)] for _ in range(1000)] + [rngs[6]]
    d9m.Seeder(0).register(holder)
    assert [rng.getstate() == random.Random(0).getstate() for rng in rngs] == [False] * 5 + [True, False]
    assert len({rng.random() for rng in rngs}) == 7


def numbers_from(loader):
    return torch.cat(list(loader))[:, 1:].flatten().tolist()


@pytest.mark.parametrize("reseeds", [True, False], ids=["reseeded once", "never reseeded"])
def test_workers_and_passes_get_their_own_numbers(reseeds):
    def two_passes(seeder):
        torch.seed()
        if seeder and reseeds:
            seeder.reseed(0)
        dataset = ConcatDataset([Subset(Noisy(), range(4)), Subset(Noisy(), range(4))])
        loader = DataLoader(dataset, 2, num_workers=2, worker_init_fn=seeder and seeder.worker_init_fn)
        return numbers_from(loader) + numbers_from(loader)

    assert len(set(two_passes(None))) < 64
    numbers = two_passes(d9m.Seeder(0))
    assert len(set(numbers)) == 64
    assert numbers == two_passes(d9m.Seeder(0))


def test_a_shared_generator_on_a_dataset_stays_alike_in_all_workers():
    seeder, dataset = d9m.Seeder(0), Noisy()
    seeder.register(dataset.rng, shared=True)
    seeder.register(dataset)
    seeder.reseed(0)
    first, second = DataLoader(dataset, 4, num_workers=2, worker_init_fn=seeder.worker_init_fn)
    assert (first == second).all(dim=0).tolist() == [False, True, False, False, False]


def test_a_spawned_worker_gets_what_a_forked_one_does():
    seeder = d9m.Seeder(0, rank=1)
    seeder.register(lambda seed: None)
    seeder.register(torch.Generator())
    dataset, found = Noisy(), []
    seeder.register(dataset.rng, shared=True)
    for method in ("fork", "spawn"):
        loader = DataLoader(
            dataset, 2, num_workers=1, worker_init_fn=seeder.worker_init_fn, multiprocessing_context=method
        )
        seeder.register(loader, "loader")
        seeder.reseed("train", 3)
        found.append(numbers_from(loader))
    assert found[0] == found[1]


def test_a_registered_loader_is_freed_with_its_seeder():
    loader = weakref.ref(d9m.Seeder(0).register(torch.utils.data.DataLoader([0])))
    assert loader() is None


def test_a_pickled_seeder_keeps_its_seed_and_position():
    seeder = d9m.Seeder()
    seeder.reseed("train", 2)
    copy = pickle.loads(pickle.dumps(seeder))
    assert copy.register(random.Random()).random() == seeder.register(random.Random()).random()
