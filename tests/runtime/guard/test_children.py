"""Child processes and the tasks of pools get streams of their own, which repeat."""

import ast
import multiprocessing
import os
import random

import pytest

DRAW = "print(random.random(), np.random.rand(), np.random.default_rng().random(), flush=True)"


@pytest.mark.skipif(os.name != "posix", reason="needs fork and a shell")
def test_each_kind_of_child(run, tmp_path):
    (tmp_path / "child.py").write_text(f"import random, numpy as np\n{DRAW}\n")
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
            os.system(sys.executable + " child.py")
            draw()
    """
    first = run(source, "guarded").stdout.split()
    assert len(set(first)) == 21
    assert float(first[-3]) == random.Random(0).random()
    assert run(source, "guarded", "cold").stdout.split() == first
    assert set(run(source, "plain").stdout.split()).isdisjoint(first)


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
    assert "a pool's initializer seeds Python's global stream" in several
