"""Child processes and the tasks of pools get streams of their own, which repeat."""

import ast
import multiprocessing
import os
import random

import pytest

from d9m._guard import children

DRAW = "print(random.random(), np.random.rand(), np.random.default_rng().random(), flush=True)"


@pytest.mark.skipif(os.name != "posix", reason="needs fork and a shell")
def test_each_kind_of_child(run, tmp_path):
    for name in "child.py", "other.py":
        (tmp_path / name).write_text(f"import random, numpy as np\n{DRAW}\n")
    source = f"""
        import multiprocessing, os, random, subprocess, sys, numpy as np, d9m

        def draw():
            {DRAW}

        if __name__ == "__main__":
            if sys.argv[1] == "guarded":
                d9m.enable(0)
            if sys.argv[2:]:
                subprocess.run(["true"])  # As a compiler is, which only a cold run needs.
            for method in "fork", "fork", "spawn":
                (child := multiprocessing.get_context(method).Process(target=draw)).start()
                child.join(60)
            subprocess.run([sys.executable, "child.py"])
            subprocess.run([sys.executable, "child.py"], env={{"PYTHONPATH": "elsewhere"}})
            os.system(f"{{sys.executable}} child.py; {{sys.executable}} other.py")
            os.spawnv(os.P_WAIT, sys.executable, [sys.executable, "child.py"])
            os.waitpid(os.posix_spawn(sys.executable, [sys.executable, "child.py"], os.environ), 0)
            draw()
    """
    first = run(source, "guarded").stdout.split()
    assert len(set(first)) == 30
    assert float(first[-3]) == random.Random(0).random()
    assert run(source, "guarded", "cold").stdout.split() == first
    assert set(run(source, "plain").stdout.split()).isdisjoint(first)


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
@pytest.mark.parametrize(
    ("library", "seed", "draw"), [("numpy", "random.seed", "random.rand"), ("torch", "manual_seed", "rand")]
)
def test_the_programs_own_seed_reaches_its_children(run, library, seed, draw):
    source = f"""
        import multiprocessing, d9m, {library}

        def draw():
            print({library}.{draw}(1).item(), flush=True)

        for own in 1, 2, 1, 0, None:
            with d9m.guard(0):
                if own is not None:
                    {library}.{seed}(own)
                {library}.{draw}(3)
                (child := multiprocessing.get_context("fork").Process(target=draw)).start()
                child.join(60)
                with multiprocessing.get_context("fork").Pool(2) as pool:
                    pool.apply(draw), pool.apply(draw)
    """
    drawn = run(source).stdout.split()
    one, two, one_again, same_as_the_guards, none = (drawn[start : start + 3] for start in range(0, 15, 3))
    assert len({*one, *two, *none}) == 9
    assert (one_again, same_as_the_guards) == (one, none)


def test_a_seed_at_the_top_level_does_not_give_spawned_children_the_same_entropy(run):
    source = """
        import multiprocessing, random, d9m

        d9m.enable(0)
        EARLY = random.Random()

        def draw():
            print(random.random(), EARLY.random(), random.Random().random(), flush=True)

        def reseed_and_draw():
            d9m.enable(0)
            print(random.Random().random(), flush=True)

        if __name__ == "__main__":
            for target in draw, draw, reseed_and_draw, reseed_and_draw:
                (child := multiprocessing.get_context("spawn").Process(target=target)).start()
                child.join(60)
            draw()
    """
    output = run(source).stdout
    one, two, three, four, parent = map(str.split, output.splitlines())
    assert one[0] == two[0] == parent[0] == str(random.Random(0).random())  # The program has set this one.
    assert len({*one[1:], *two[1:], *parent[1:]}) == 6
    assert three == four
    assert run(source).stdout == output


def test_a_command_may_be_any_iterable(run):
    source = """
        import subprocess, sys, d9m

        d9m.enable(0)
        subprocess.run(map(str, [sys.executable, "-c", "import random; print(random.random())"]))
    """
    first, second = run(source), run(source)
    assert (first.stderr, float(first.stdout)) == ("", float(second.stdout))


@pytest.mark.skipif(os.name != "posix", reason="needs a shell")
def test_each_job_of_a_shell_has_streams_of_its_own_whatever_else_is_running(run, tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text("import random, sys\nprint(random.random(), flush=True)\nsys.stdin.read()\n")
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    result = run("""
        import subprocess, sys, d9m
        from subprocess import PIPE

        for is_over in True, False:
            with d9m.guard(0), subprocess.Popen([sys.executable, "job.py"], stdin=PIPE, stdout=PIPE) as other:
                other.communicate() if is_over else other.stdout.readline()
                subprocess.run([sys.executable, "job.py"], input=b"")
                subprocess.run(["sh", "-c", "$0 job.py; $0 job.py", sys.executable], input=b"")
    """)
    drawn = result.stdout.split()
    assert len(set(drawn[:3])) == 3
    assert drawn[3:] == drawn[:3]
    assert list(temporary.iterdir()) == []


POOLS = """
    import multiprocessing, random, sys, numpy as np, d9m
    from concurrent.futures import ProcessPoolExecutor
    from joblib import Parallel, delayed

    def draw(*_):
        return random.random(), float(np.random.rand()), float(np.random.default_rng().random())

    def own(seed):
        random.seed(seed)
        return random.random()

    if __name__ == "__main__":
        workers, context = int(sys.argv[1]), multiprocessing.get_context(sys.argv[2])
        with context.Pool(workers) as older, d9m.guard(0):
            drawn = older.map(draw, range(8))
            with context.Pool(workers, initializer=np.random.seed) as pool:
                drawn += pool.map(draw, range(9)) + pool.starmap(draw, [(1, 2)] * 4) + [pool.apply(draw)]
                drawn += pool.imap(draw, iter(range(4)), chunksize=workers)
                assert pool.map(own, [5, 5]) == [random.Random(5).random()] * 2
            with ProcessPoolExecutor(workers, context) as pool:
                drawn += pool.map(draw, range(4))
            drawn += Parallel(workers + 1)(delayed(draw)() for _ in range(40))
            assert Parallel(1)([delayed(draw)()])[0][0] == random.Random(0).random()
        print(drawn)
"""


def test_a_task_is_seeded_by_its_place_whichever_worker_takes_it(run):
    methods = multiprocessing.get_all_start_methods()
    first, second = run(POOLS, "1", "spawn"), run(POOLS, "2", methods[0])
    assert first.stdout == second.stdout
    assert first.stderr == second.stderr == ""
    assert len({number for task in ast.literal_eval(first.stdout) for number in task}) == 3 * 70


def test_the_seed_of_an_initializer_wins_and_is_reported_where_workers_race(run):
    result = run("""
        import multiprocessing, random, sys, d9m

        def draw(_):
            return random.random()

        def seed():
            random.seed(7)
            random.Random()  # That this takes entropy does not make the seed a bare one.

        if __name__ == "__main__":
            d9m.enable(0)
            expected = random.Random(7)
            with multiprocessing.Pool(1, seed) as pool:
                assert pool.map(draw, range(3)) == [expected.random() for _ in range(3)]
            print("several", file=sys.stderr, flush=True)
            with multiprocessing.Pool(2, seed) as pool:
                pool.map(draw, range(3))
    """)
    alone, several = result.stderr.split("several\n")
    assert alone == ""
    assert "a pool's tasks draw from Python's global stream" in several


def test_the_seed_of_an_initializer_wins_in_keras_and_tensorflow(run):
    result = run("""
        import multiprocessing, d9m

        def seed():
            import keras
            keras.utils.set_random_seed(7)

        def draws():
            import keras, tensorflow as tf
            return float(tf.random.uniform([])), float(keras.random.uniform([]))

        def is_seeded():
            first = draws()
            seed()
            return first == draws()

        if __name__ == "__main__":
            d9m.enable(0)
            with multiprocessing.Pool(1, seed) as pool:
                print(pool.apply(is_seeded))
    """)
    assert result.stdout == "True\n"


def test_the_seed_of_an_initializer_wins_in_a_library_that_it_imports(run):
    result = run("""
        import multiprocessing, d9m

        def seed():
            import numpy as np
            np.random.seed(7)

        def is_seeded():
            import numpy as np
            return np.random.rand() == np.random.RandomState(7).rand()

        if __name__ == "__main__":
            d9m.enable(0)
            with multiprocessing.Pool(1, seed) as pool:
                print(pool.apply(is_seeded))
    """)
    assert result.stdout == "True\n"


KEPT = """
    import multiprocessing, random, sys, types, warnings, numpy as np, d9m

    class Worker:
        rng = None

    def make():
        global held
        held = types.SimpleNamespace(python=random.Random(), legacy=np.random.RandomState(), unused=random.Random(1))
        Worker.rng = np.random.default_rng(*{"seeded": [5]}.get(sys.argv[2], []))

    def draw(_):
        if Worker.rng is None:
            make()
        return Worker.rng.random(), held.python.random(), held.legacy.rand()

    warnings.simplefilter("error", d9m.NondeterminismWarning)  # In the workers too, however they start.
    if __name__ == "__main__":
        d9m.enable(0)
        with multiprocessing.Pool(int(sys.argv[1]), None if sys.argv[2] == "lazy" else make) as pool:
            try:
                print(*(number for task in pool.map_async(draw, range(9), 1).get(60) for number in task))
            except d9m.NondeterminismWarning as warning:
                print(warning)
"""


def test_a_generator_that_an_initializer_leaves_to_entropy_is_seeded_for_each_task(run):
    alone = run(KEPT, "1", "entropy").stdout
    assert len(set(map(float, alone.split()))) == 27
    assert run(KEPT, "3", "entropy").stdout == alone


@pytest.mark.parametrize("way", ["seeded", "lazy"])
def test_any_other_generator_that_workers_keep_is_reported(run, way):
    assert "a pool's tasks draw from `Worker.rng`" in run(KEPT, "2", way).stdout


@pytest.mark.skipif(os.name != "posix", reason="needs a shell")
def test_a_python_that_keeps_the_guard_out_is_reported(run):
    result = run("""
        import os, subprocess, sys, d9m
        d9m.enable(0)
        subprocess.run([sys.executable, "-X", "utf8", "-uI", "-c", ""])
        os.system(f"env -i A=1 {sys.executable} -c ''")
        subprocess.run([sys.executable, "-u", "-c", "", "-I"])
    """)
    warned = [line.split(":")[1] for line in result.stderr.splitlines() if "the guard cannot reach" in line]
    assert warned == ["3", "4"]


def test_a_child_that_may_not_read_the_folder_of_arrivals_still_starts(tmp_path, monkeypatch):
    def refuse(folder):
        raise PermissionError(folder)

    monkeypatch.setattr(os, "listdir", refuse)  # As for another user's process. No mode keeps root out.
    assert children._arrive(str(tmp_path), "command", ()) == 0


def test_the_seed_of_lokys_initializer_wins_and_a_generator_that_joblibs_tasks_share_is_reported(run):
    source = """
        import random, d9m
        from joblib import Parallel, delayed
        from joblib.externals import loky

        def seed():
            random.seed(7)

        def draw(rng=None):
            return (rng or random).random()

        d9m.enable(0)
        with loky.ProcessPoolExecutor(1, initializer=seed) as pool:
            assert pool.submit(draw).result() == random.Random(7).random()
        own, shared = [random.Random(1), random.Random(2)], [random.Random(1)] * 2
        Parallel(2, prefer="threads")(delayed(draw)(each) for each in own)
        Parallel(1)(delayed(draw)(each) for each in shared)
        Parallel(2, prefer="threads")(delayed(draw)(rng=each) for each in shared)
    """
    lines = run(source).stderr.splitlines()
    (warning,) = (line for line in lines if "Warning" in line and "as another thread does" not in line)
    assert ":17: NondeterminismWarning: this line gives one generator to several of joblib's tasks" in warning
