"""Import order, `enable()` and `seed()`: each needs a process of its own."""

import importlib.util

import pytest


def test_nothing_heavy_is_imported(run):
    run("""
        import sys, d9m
        with d9m.guard(0):
            pass
        d9m.enable(0)
        heavy = {"numpy", "torch", "tensorflow", "keras", "d9mlint", "d9mlint_rules", "libcst"}
        assert not heavy & set(sys.modules)
    """)


def test_a_late_import_gets_the_seed_in_force_and_restarts_no_other_stream(run):
    run("""
        import random, d9m
        d9m.seed(1)
        with d9m.guard(2):
            d9m.seed(3)
            random.random()
            state = random.getstate()
            import numpy as np
            assert np.random.rand() == np.random.RandomState(3).rand()
            assert random.getstate() == state
        assert np.random.rand() == np.random.RandomState(1).rand()
    """)


def test_a_late_import_gets_the_seed_given_last_and_not_an_earlier_seeders(run):
    run("""
        import d9m
        d9m.enable()
        d9m.Seeder(0).reseed("first")
        d9m.seed(3)
        import numpy as np
        assert np.random.rand() == np.random.RandomState(3).rand()
    """)


def test_a_missing_framework_and_a_folder_of_its_name_import_as_usual(run, tmp_path):
    (tmp_path / "torch").mkdir()
    run("""
        import sys, d9m
        with d9m.guard(0):
            sys.path[:] = [path for path in sys.path if "-packages" not in path]
            import torch
            try:
                import tensorflow
            except ModuleNotFoundError as error:
                assert error.name == "tensorflow"
            else:
                raise AssertionError
    """)


def test_torch_imported_inside_the_guard(run):
    run("""
        import importlib.util, os, sys, d9m
        variable = os.environ.get("CUBLAS_WORKSPACE_CONFIG")
        with d9m.guard(1, substitute=False, allow=["acme::mark"]):
            assert importlib.util.find_spec("torch") and "torch" not in sys.modules
            with d9m.guard(2, allow=["acme::mark"]):
                import torch
                assert torch.initial_seed() == 2
            assert torch.initial_seed() == 1
            assert torch.are_deterministic_algorithms_enabled()
            assert "torch._inductor" not in sys.modules

            @torch.library.custom_op("acme::mark", mutates_args=())
            def mark(x: torch.Tensor) -> torch.Tensor:
                return x.clone().put_(torch.tensor([0]), torch.ones(1))

            assert mark(torch.zeros(1)) == 1

            @torch.compile(backend="eager")
            def step(x):
                (x * x).sum().backward()
                return x.grad

            assert step(torch.ones(1, requires_grad=True)) == 2
            assert torch._inductor.config.deterministic
        assert not torch._inductor.config.deterministic
        assert not torch.are_deterministic_algorithms_enabled()
        assert os.environ.get("CUBLAS_WORKSPACE_CONFIG") == variable
        assert not [each for each in [*sys.meta_path, torch.__loader__, torch.__spec__.loader] if "d9m." in repr(each)]
    """)


def test_enable_lasts_repeats_and_reports_uncaught_refusals(run):
    result = run(
        """
        import sys, threading, d9m

        def put():
            torch.zeros(3).put_(torch.tensor([0]), torch.ones(1))

        with d9m.guard():
            d9m.enable(substitute=False)
        import torch
        assert torch.are_deterministic_algorithms_enabled()

        hooks = sys.excepthook, threading.excepthook, list(sys.meta_path)
        d9m.enable(4)
        torch.rand(1)
        state = torch.get_rng_state()
        torch.backends.cudnn.benchmark = True
        d9m.enable(substitute=False)
        with d9m.guard(5):
            pass
        assert torch.initial_seed() == 4 and torch.equal(torch.get_rng_state(), state)
        assert not torch.backends.cudnn.benchmark
        assert (sys.excepthook, threading.excepthook, sys.meta_path) == hooks

        for target in put, lambda: 1 / 0:
            thread = threading.Thread(target=target)
            thread.start()
            thread.join()
        print("main thread", file=sys.stderr)
        put()
        """,
        status=1,
    )
    threads, main = result.stderr.split("main thread\n")
    for report in threads, main:
        assert report.count("\nd9m.NondeterminismError: `") == 1
        assert "\n  train.py:4, in put\n    torch.zeros(3).put_(" in report
        assert "direct cause" in report
    assert "ZeroDivisionError" in threads


def test_a_refusal_in_a_spawned_worker_reaches_the_parent(run):
    result = run(
        """
        import torch, d9m

        def work(rank):
            d9m.enable(rank, substitute=False)
            torch.zeros(3).put_(torch.tensor([0]), torch.ones(1))

        if __name__ == "__main__":
            d9m.enable(substitute=False)
            torch.multiprocessing.spawn(work)
        """,
        status=1,
    )
    assert "\n  train.py:5, in work\n" in result.stderr.partition("\nd9m.NondeterminismError: ")[2]


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_keras_on_another_backend(run, backend):
    run(
        """
        import sys, d9m
        sys.modules["tensorflow"] = None  # As where it is not installed.
        with d9m.guard(0):
            import keras
            first = float(keras.random.normal([]))
        assert float(keras.random.normal([])) != first
        with d9m.guard(0):
            assert float(keras.random.normal([])) == first
        """,
        KERAS_BACKEND=backend,
    )


@pytest.mark.skipif(not importlib.util.find_spec("tf_keras"), reason="needs tf_keras, which is Keras 2")
def test_keras_2(run):
    run("""
        import d9m
        with d9m.guard(0):
            import tf_keras
            draw = lambda: float(tf_keras.initializers.HeNormal()([1])[0])
            first = draw()
        assert draw() != first
        tf_keras.utils.set_random_seed(1)
        expected = draw()
        tf_keras.utils.set_random_seed(1)
        assert d9m.guard(0)(draw)() == first
        assert draw() == expected
    """)
