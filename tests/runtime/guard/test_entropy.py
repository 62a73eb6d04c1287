"""Under a seed, what would take entropy repeats, and ids and secrets do not."""

import copy
import os
import pickle
import random
import secrets
import ssl
import sys
import tempfile
import threading
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.pool import ThreadPool
from random import seed as seed_by_name

import numpy as np
import pytest
import torch

import d9m

pytestmark = pytest.mark.filterwarnings("error::d9m.NondeterminismWarning")


def environment():
    made = pytest.importorskip("gymnasium").make("CartPole-v1")
    return made.reset()[0].tobytes(), made.observation_space.sample().tobytes()


def trial():
    return pytest.importorskip("optuna").create_study().ask().suggest_float("rate", 0, 1)


def in_threads():
    with ThreadPoolExecutor(3) as pool:
        return tuple(pool.map(lambda _: np.random.default_rng().random(), range(6)))


SOURCES = {
    "default_rng": lambda: np.random.default_rng().random(),
    "RandomState": lambda: np.random.RandomState().rand(),
    "Philox": lambda: np.random.Philox().random_raw(),
    "SeedSequence": lambda: np.random.SeedSequence().entropy,
    "Random": lambda: random.Random().random(),
    "a subclass": lambda: type("Own", (random.Random,), {})().random(),
    "random.seed": lambda: (seed_by_name(), random.random()),
    "np.random.seed": lambda: (np.random.seed(), np.random.rand()),
    "torch.seed": lambda: (torch.seed(), torch.rand(1).item()),
    "Gymnasium": environment,
    "Optuna": trial,
    "threads": in_threads,
}


@pytest.mark.parametrize("draw", SOURCES.values(), ids=SOURCES)
def test_entropy_follows_from_the_seed(draw):
    def twice(seed):
        with d9m.guard(seed):
            return draw(), draw()

    assert twice(0) == twice(0)
    assert len({*twice(0), *twice(1), draw(), draw()}) == 6


def temporary_name():
    return next(tempfile._RandomNameSequence())


@pytest.mark.parametrize(
    "make", [uuid.uuid4, secrets.token_hex, random.SystemRandom().random, temporary_name, lambda: ssl.RAND_bytes(16)]
)
def test_ids_and_secrets_stay_random(make):
    assert d9m.guard(0)(make)() != d9m.guard(0)(make)()


def test_the_programs_seeds_and_the_global_streams_are_untouched():
    def own():
        return random.Random(5).random(), np.random.default_rng(5).random(), np.random.RandomState(5).rand()

    with d9m.guard(3):
        inside = own()
        random.Random(), np.random.default_rng()
        assert (random.random(), np.random.rand()) == (random.Random(3).random(), np.random.RandomState(3).rand())
    assert inside == own()


def test_a_seeders_task_restarts_the_derived_seeds():
    def second_epoch(made_before):
        with d9m.guard(0):
            [np.random.default_rng() for _ in range(made_before)]
            d9m.Seeder(1).reseed("train", 2)
            return np.random.default_rng().random()

    assert second_epoch(0) == second_epoch(3)


def test_threads_of_one_name_that_are_older_than_the_seed_differ_and_repeat():
    def draw():
        seeded, drawn = threading.Event(), [0.0] * 3

        def work(place):
            seeded.wait(60)
            drawn[place] = random.Random().random()

        threads = [threading.Thread(target=work, args=[place], name="loader") for place in range(3)]
        [each.start() for each in threads]
        with d9m.guard(0):
            seeded.set()
            [each.join(60) for each in threads]
        return drawn

    first = draw()
    assert len(set(first)) == 3
    assert draw() == first


def test_numba_is_seeded_and_put_back():
    draw = pytest.importorskip("numba").njit(lambda: (np.random.rand(), random.random()))
    first, outside = d9m.guard(0)(draw)(), draw()
    assert d9m.guard(0)(draw)() == first
    assert len({*first, *outside, *draw(), *d9m.guard(1)(draw)(), np.random.RandomState(0).rand()}) == 9


def test_numba_is_seeded_in_each_thread_and_task_unless_the_program_does_that():
    njit = pytest.importorskip("numba").njit
    draw, seed = njit(lambda: np.random.rand()), njit(lambda: np.random.seed(5))

    def in_threads(workers):
        drawn = []
        (thread := threading.Thread(target=lambda: drawn.append(draw()))).start()
        thread.join(60)
        with ThreadPoolExecutor(workers) as pool:
            return [*drawn, *pool.map(lambda _: draw(), range(4))]

    first = d9m.guard(0)(in_threads)(2)
    assert len({*first, *d9m.guard(1)(in_threads)(2), *in_threads(2), *in_threads(2)}) == 20
    assert d9m.guard(0)(in_threads)(3) == first
    with d9m.guard(0), ThreadPoolExecutor(2, initializer=seed) as pool, ThreadPoolExecutor(1) as lone:
        lone.submit(seed)
        assert pool.submit(draw).result() == lone.submit(draw).result() == np.random.RandomState(5).rand()


def test_polars_is_seeded_as_it_is_imported_and_keeps_an_earlier_seed(run):
    def sample(before):
        return run(
            f"import d9m\n{before}\nimport polars\nprint(polars.Series(range(10**6)).sample(3).to_list())"
        ).stdout

    zero, own = sample("d9m.enable(0)"), "import polars; polars.set_random_seed(5)"
    assert len({zero, sample("d9m.enable(1)"), sample("d9m.enable()"), sample("d9m.enable()")}) == 4
    assert sample("d9m.enable(0)") == zero
    assert sample(f"{own}; d9m.enable(0)") == sample(f"d9m.enable(0); {own}") == sample(own) != zero


def test_a_polars_that_is_older_than_the_guard_is_seeded_by_each(run):
    source = """
        import polars as pl, d9m

        def set_random_seed():
            pass

        for seed in None, 0, 1, 0, None:
            with d9m.guard(seed):
                print(*pl.Series(range(10**6)).sample(3))
    """
    first, second = (run(source).stdout.splitlines() for _ in range(2))
    assert [one == other for one, other in zip(first, second, strict=True)] == [False, True, True, True, False]
    assert first[1] == first[3] != first[2]


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_forked_children_do_not_share_the_seed_of_polars(run):
    source = """
        import os, polars, d9m

        def fork_twice():
            for _ in range(2):
                if not os.fork():
                    print(polars.Series(range(1000)).sample(8).to_list(), flush=True)
                    os._exit(0)
                os.wait()

        d9m.guard(0)(fork_twice)()
        fork_twice()
    """
    first, second = (run(source).stdout.splitlines() for _ in range(2))
    assert first[:2] == second[:2]
    assert len({*first, *second}) == 6


@pytest.mark.parametrize("folder", ["project", "site-packages"])
def test_a_seed_that_another_module_gave_polars_wins(run, tmp_path, folder):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "setup_run.py").write_text("import polars as pl\ndef start():\n    pl.set_random_seed(5)\n")
    source = """
        import polars, setup_run, d9m

        for guard in d9m.guard(), d9m.guard(0):
            setup_run.start()
            with guard:
                print(*polars.Series(range(10**6)).sample(3))
    """
    own, guarded = run(source, PYTHONPATH=folder).stdout.splitlines()
    assert own == guarded


def test_polars_is_seeded_for_each_task_of_a_pool(run):
    source = """
        import multiprocessing, sys, polars, d9m

        def sample(_):
            return tuple(polars.Series(range(10**6)).sample(3))

        if __name__ == "__main__":
            d9m.enable(0)
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                drawn = pool.map(sample, range(4), int(sys.argv[1]))
            print(len(set(drawn)), drawn)
    """
    first = run(source, "1").stdout
    assert first.startswith("4 ")
    assert run(source, "4").stdout == first


GLOBAL = {"Python": lambda: random.random(), "NumPy": lambda: np.random.rand(), "PyTorch": lambda: torch.rand(1)}


@pytest.mark.parametrize(("title", "draw"), GLOBAL.items(), ids=GLOBAL)
def test_threads_that_share_a_stream_are_reported(title, draw):
    both = threading.Barrier(2, timeout=60)
    with warnings.catch_warnings(record=True) as caught, d9m.guard(0), ThreadPoolExecutor(2) as pool:
        warnings.simplefilter("always")
        list(pool.map(lambda _: (both.wait(), draw(), both.wait()), range(2)))
    (warning,) = caught
    assert f"draws from {title}'s global stream, as another thread does" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.parametrize("draw", GLOBAL.values(), ids=GLOBAL)
def test_threads_that_take_turns_are_quiet_and_draw_as_one(draw):
    with d9m.guard(0):
        expected = [draw() for _ in range(6)]
    drawn = []
    with d9m.guard(0), ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            drawn.append(pool.submit(draw).result())
            drawn.append(draw())
            (thread := threading.Thread(target=lambda: drawn.append(draw()))).start()
            thread.join(60)
    assert drawn == expected


OWN = {"Generator": np.random.default_rng, "RandomState": np.random.RandomState, "Random": random.Random}


def in_executor(work, items):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, items))


def in_pool(work, items):
    with ThreadPool(2) as pool:
        pool.map(work, items, 1)


def in_plain_threads(work, items):
    threads = [threading.Thread(target=work, args=[each]) for each in items]
    [each.start() for each in threads]
    [each.join(60) for each in threads]


def in_joblib(work, items):
    joblib = pytest.importorskip("joblib")
    joblib.Parallel(2, prefer="threads")(joblib.delayed(work)(each) for each in items)


@pytest.mark.parametrize("spread", [in_executor, in_pool, in_plain_threads, in_joblib])
@pytest.mark.parametrize("make", OWN.values(), ids=OWN)
def test_threads_that_share_a_generator_are_reported(make, spread):
    both, rng = threading.Barrier(2, timeout=60), make(0)
    with warnings.catch_warnings(record=True) as caught, d9m.guard(0):
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", d9m.NondeterminismWarning)
        spread(lambda _: (both.wait(), rng.random(), both.wait()), range(2))
    (warning,) = caught
    assert ".rng`, as another thread does" in str(warning.message)
    assert warning.filename == __file__


def test_a_shared_generator_is_found_in_a_modules_variable_and_in_arguments(run):
    result = run("""
        import random, threading, d9m
        from concurrent.futures import ThreadPoolExecutor

        RNG, both = random.Random(0), threading.Barrier(2, timeout=60)

        def draw(given):
            both.wait(), RNG.random(), given.random(), both.wait()

        with d9m.guard(0), ThreadPoolExecutor(2) as pool:
            list(pool.map(draw, [random.Random(1)] * 2))
    """)
    assert result.stderr.count("as another thread does") == 2
    assert "from `RNG`" in result.stderr
    assert "from `args[0]`" in result.stderr


@pytest.mark.parametrize("make", OWN.values(), ids=OWN)
def test_a_generator_for_each_task_is_quiet_and_keeps_its_numbers(make):
    def train():
        both, rngs, parent, drawn = threading.Barrier(2, timeout=60), [make(0), make(1)], make(2), []

        def normal(rng):
            return rng.gauss(0, 1) if make is random.Random else rng.normal()  # Some keep a spare number.

        def work(place, offset):
            return both.wait() * 0, normal(rngs[place]), offset, both.wait() * 0

        [normal(each) for each in rngs]
        with ThreadPoolExecutor(2) as pool:
            for places in (0, 1), (1, 0):
                drawn += [each.result() for each in [pool.submit(work, at, parent.random()) for at in places]]
        return drawn, [normal(each) for each in (*copy.deepcopy(rngs), *pickle.loads(pickle.dumps(rngs)), *rngs)]

    assert d9m.guard(0)(train)() == train()


@pytest.mark.filterwarnings("ignore::d9m.NondeterminismWarning")
def test_a_generator_keeps_its_numbers_if_its_thread_draws_while_the_guard_takes_it_up():
    rng = np.random.RandomState(0)
    drawn, tasks = [rng.normal()], []  # It now holds a spare number.

    def interrupt(frame, event, _):
        if frame.f_locals.get("generator") is rng and frame.f_code.co_name == "_listen":
            tasks.append(submit(rng.normal, size=2))
            wait(tasks, 0.02)
            return interrupt
        return None

    with ThreadPoolExecutor(1) as owner:
        submit, tracer = owner.submit, sys.gettrace()
        submit(int).result()
        with d9m.guard(0):
            sys.settrace(interrupt)
            try:
                in_plain_threads(lambda _: rng, [0])
            finally:
                sys.settrace(tracer)
    drawn += [number for each in tasks for number in each.result()]
    assert len(drawn) > 1
    assert [*drawn, rng.normal()] == list(np.random.RandomState(0).normal(size=len(drawn) + 1))


def test_generators_on_one_bit_generator_keep_their_common_lock():
    rngs = [np.random.Generator(bits) for bits in [np.random.MT19937(0)] * 2]
    with d9m.guard(0), ThreadPoolExecutor(1) as pool:
        pool.submit(len, rngs).result()
        with rngs[1].bit_generator.lock:
            assert wait([pool.submit(rngs[0].random)], 0.2).not_done
