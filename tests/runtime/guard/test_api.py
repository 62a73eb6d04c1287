"""Nesting, overlap, decoration and seeds, seen through torch's switches and the streams."""

import asyncio
import inspect
import os
import pickle
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import d9m

is_on = torch.are_deterministic_algorithms_enabled


def switches():
    return (
        is_on(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.backends.cudnn.deterministic,
        torch.backends.cudnn.benchmark,
        os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        sys.excepthook,
        threading.excepthook,
        dict(vars(torch.autograd)),
        list(sys.meta_path),
    )


def streams():
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().numpy().tobytes()


def draw():
    return random.random(), np.random.rand(), torch.rand(1).item()


def first_draw(seed):
    generator = torch.Generator().manual_seed(seed)
    return random.Random(seed).random(), np.random.RandomState(seed).rand(), torch.rand(1, generator=generator).item()


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    before = switches()[:5]
    yield
    assert switches()[:5] == before


def test_the_public_names():
    assert d9m.__all__ == ["NondeterminismError", "NondeterminismWarning", "Seeder", "enable", "guard", "seed"]


@pytest.mark.filterwarnings("ignore::d9m.NondeterminismWarning")
def test_without_a_seed_the_streams_are_left_alone():
    before = streams()
    with d9m.guard():
        assert streams() == before
        draw()
        inside = streams()
    assert streams() == inside


@pytest.mark.parametrize("seed", [0, 2**32 - 1, np.int64(7), np.uint8(7)], ids=repr)
def test_a_seed_reaches_each_stream_and_is_undone(seed):
    before = streams()
    with d9m.guard(seed):
        assert draw() == first_draw(int(seed))
    assert streams() == before


@pytest.mark.parametrize("call", [d9m.guard, d9m.enable, d9m.seed])
@pytest.mark.parametrize(
    ("seed", "error"), [(1.0, TypeError), ("1", TypeError), (True, TypeError), (-1, ValueError), (2**32, ValueError)]
)
def test_a_bad_seed_is_refused_before_anything_changes(call, seed, error):
    before = switches(), streams()
    with pytest.raises(error, match="the seed must be"):
        call(seed)
    assert (switches(), streams()) == before


def test_seed_needs_a_number():
    with pytest.raises(TypeError, match="not None"):
        d9m.seed(None)


def test_seed_inside_a_seeded_guard_ends_with_it():
    before = switches(), streams()
    with d9m.guard(1):
        d9m.seed(2)
        assert draw() == first_draw(2)
    assert (switches(), streams()) == before


@pytest.mark.parametrize("error", [RuntimeError("shapes differ"), KeyboardInterrupt(), SystemExit(3)], ids=repr)
def test_an_unrelated_error_passes_untouched_and_all_is_restored(error):
    before = switches(), streams()
    with pytest.raises(type(error)) as caught, d9m.guard(0):
        raise error
    assert caught.value is error
    assert error.__cause__ is None
    assert (switches(), streams()) == before


def test_one_guard_can_be_entered_twice():
    guard = d9m.guard(3)
    with guard:
        draw()
        outer = streams()
        with guard:
            assert draw() == first_draw(3)
        assert is_on()
        assert streams() == outer


def test_a_hook_that_the_program_installs_inside_stays(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with d9m.guard():
        sys.excepthook = print
    assert sys.excepthook is print


@pytest.mark.parametrize("shared", [False, True])
def test_overlapping_guards_in_two_threads_end_with_the_last(shared):
    before = switches(), streams()
    first = d9m.guard(2 if shared else 1)
    second = first if shared else d9m.guard(2)
    with ThreadPoolExecutor(1) as other:
        with first:
            other.submit(second.__enter__).result()
        assert is_on()
        assert draw() == first_draw(2)
        other.submit(second.__exit__, None, None, None).result()
    assert (switches(), streams()) == before


def test_many_threads_never_see_the_mode_off():
    before = switches(), streams()
    check = d9m.guard(0)(lambda _: is_on())
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check, range(200)))
    assert (switches(), streams()) == before


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.none() | st.integers(0, 2**32 - 1), min_size=1, max_size=5), st.data())
def test_guards_may_close_in_any_order(seeds, data):
    before = switches()
    order = data.draw(st.permutations(range(len(seeds))))
    unseeded = None
    guards = []
    for seed in seeds:
        if seed is not None and unseeded is None:
            unseeded = streams()
        guards.append(d9m.guard(seed))
        guards[-1].__enter__()
        assert seed is None or draw() == first_draw(seed)
    for index in order:
        assert is_on()
        guards[index].__exit__(None, None, None)
    assert switches() == before
    assert unseeded is None or streams() == unseeded


def test_a_decorated_function_is_seeded_on_each_call():
    @d9m.guard(seed=5)
    def train(depth, *, tag="a"):
        """Trains."""
        return train(depth - 1, tag=tag) if depth else (is_on(), draw(), tag)

    assert not is_on()
    assert train(0, tag="b") == train(2, tag="b") == (True, first_draw(5), "b")
    assert (train.__name__, train.__doc__, str(inspect.signature(train))) == ("train", "Trains.", "(depth, *, tag='a')")


def test_a_coroutine_is_guarded_across_awaits():
    @d9m.guard()
    async def train(pauses):
        for _ in range(pauses):
            await asyncio.sleep(0)
        return is_on()

    async def both():
        return await asyncio.gather(train(1), train(3))

    assert inspect.iscoroutinefunction(train)
    assert asyncio.run(both()) == [True, True]


def test_a_generator_is_guarded_from_its_first_item_until_it_is_closed():
    @d9m.guard(seed=5)
    def batches():
        yield (yield draw())
        yield draw()

    items = batches()
    assert not is_on()
    assert next(items) == first_draw(5)
    assert items.send("sent") == "sent"
    assert next(items) != first_draw(5)
    assert is_on()
    items.close()


def test_an_async_generator_gets_sent_values_errors_and_its_cleanup():
    cleaned = []

    @d9m.guard()
    async def batches():
        try:
            yield (yield "first")
        except KeyError:
            yield "caught"
        finally:
            cleaned.append(is_on())

    async def use():
        items = batches()
        seen = [await anext(items), await items.asend("sent"), await items.athrow(KeyError())]
        await items.aclose()
        return seen + [item async for item in batches()]

    assert asyncio.run(use()) == ["first", "sent", "caught", "first", None]
    assert cleaned == [True, True]


def test_a_decorator_without_parentheses_is_explained():
    with pytest.raises(TypeError, match="with parentheses"):
        d9m.guard(draw)


def test_a_class_is_not_decorated():
    with pytest.raises(TypeError, match="functions and methods"):
        d9m.guard()(torch.nn.Linear)
