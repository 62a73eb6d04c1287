"""`d9mlint run`. It replaces its own process, so all but its usage errors need one."""

import importlib.util
import os
import random
import signal
import subprocess
import sys
import venv

import pytest
from harness import d9mlint, write
from notebooks import notebook

RUN = [sys.executable, "-m", "d9mlint", "run"]

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def start(folder, command, **variables):
    base = {name: value for name, value in os.environ.items() if name not in ("PYTHONHASHSEED", "XLA_FLAGS")}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, cwd=folder, env={**base, **variables}, text=True, **pipes)


def finish(folder, command, stdin="", **variables):
    with start(folder, command, **variables) as process:
        try:
            out, err = process.communicate(stdin, timeout=300)
        finally:
            process.kill()
    return process.returncode, out, err


def run(folder, *arguments, **variables):
    status, out, err = finish(folder, [*RUN, *arguments], **variables)
    assert (status, err) == (0, "")
    return out


@pytest.mark.parametrize("program", [["app/tool.py"], ["-m", "app.tool"]], ids=" ".join)
def test_the_program_sees_what_it_would_under_python(tmp_path, program):
    write(
        tmp_path,
        """
        # file: app/tool.py
        import sys
        print(sys.argv, sys.path, __name__, __file__, __package__, sorted(globals()), input())
        print(sys.modules["__main__"].__dict__ is globals(), file=sys.stderr)
        sys.exit(7)
        """,
    )
    arguments = [*program, "--seed", "x", "--", "-m", "--help", "two words", ""]
    plain = finish(tmp_path, [sys.executable, *arguments], "typed\n")
    assert plain[0] == 7
    assert finish(tmp_path, [*RUN, "--seed", "1", *arguments], "typed\n") == plain


def test_a_traceback_has_no_frame_of_ours(tmp_path):
    write(tmp_path, "1 / 0\n")
    assert finish(tmp_path, [*RUN, "main.py"]) == finish(tmp_path, [sys.executable, "main.py"])


def test_a_seed_makes_a_run_repeat(tmp_path):
    write(tmp_path, "import random, numpy as np\nprint(random.random(), np.random.rand(), hash('a'), sep='\\n')\n")
    first, second = (finish(tmp_path, [sys.executable, "main.py"])[1].split() for _ in range(2))
    assert set(first).isdisjoint(second)
    seeded = run(tmp_path, "--seed", "1", "main.py")
    assert seeded == run(tmp_path, "--seed=1", "--", "main.py")
    assert set(seeded.split()).isdisjoint(run(tmp_path, "--seed", "2", "-mmain").split())


def test_without_a_seed_an_unseeded_draw_is_reported(tmp_path):
    write(tmp_path, "from random import random\nrandom()\n")
    status, _, err = finish(tmp_path, [*RUN, "main.py"])
    assert status == 0
    assert "main.py:2: NondeterminismWarning: this line draws from Python's global stream" in err


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, "0 --xla_gpu_deterministic_ops=true"),
        ({"PYTHONHASHSEED": "random", "XLA_FLAGS": "--a=1"}, "0 --a=1 --xla_gpu_deterministic_ops=true"),
        ({"PYTHONHASHSEED": "9", "XLA_FLAGS": "--xla_gpu_deterministic_ops=0"}, "9 --xla_gpu_deterministic_ops=0"),
    ],
)
def test_the_users_variables_are_kept(tmp_path, given, expected):
    write(tmp_path, "import os\nprint(os.environ['PYTHONHASHSEED'], os.environ['XLA_FLAGS'])\n")
    assert run(tmp_path, "main.py", **given).strip() == expected


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_jax_accepts_the_flag(tmp_path):
    write(tmp_path, "import jax\nprint(jax.numpy.ones(3).sum())\n")
    assert finish(tmp_path, [*RUN, "main.py"])[:2] == (0, "3.0\n")  # XLA aborts on a flag that it does not know.


def test_options_reach_child_pythons_and_the_programs_own_guard(tmp_path):
    write(
        tmp_path,
        """
        import random, subprocess, sys, d9m
        with d9m.guard(allow=["kernel:own"]):
            print(random.random(), tuple(d9m._core.scopes.current().policy), flush=True)
        if len(sys.argv) == 1:
            subprocess.run([sys.executable, "main.py", "child"])
        """,
    )
    flags = ["--seed", "4", "--mode", "warn", "--allow", "put_,kernel:a", "--no-substitute", "--preview"]
    parent, child = (line.split(" ", 1) for line in run(tmp_path, *flags, sys.executable, "main.py").splitlines())
    assert parent[1] == child[1] == "('warn', ('kernel:own', 'put_', 'kernel:a'), False, True)"
    assert float(parent[0]) == random.Random(4).random() != float(child[0])


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a bare Python cannot read TOML")
def test_another_python_needs_no_d9mlint(tmp_path):
    venv.create(tmp_path / "bare", symlinks=os.name == "posix")
    write(tmp_path, "import random, d9m\nwith d9m.guard(allow=['put_']):\n    print(random.random())\n")
    python = os.path.join("bare", "bin" if os.name == "posix" else "Scripts", os.path.basename(sys.executable))
    assert float(run(tmp_path, "--seed", "6", python, "main.py")) == random.Random(6).random()


@pytest.mark.skipif(not importlib.util.find_spec("joblib"), reason="needs joblib")
def test_pool_workers_do_not_share_the_seed(tmp_path):
    write(
        tmp_path,
        """
        import multiprocessing, random
        from joblib.externals import loky

        def draw():
            return random.random()  # d9mlint: ignore[worker-rng]

        if __name__ == "__main__":
            with loky.ProcessPoolExecutor(1) as one, multiprocessing.get_context("spawn").Pool(1) as other:
                print(draw(), one.submit(draw).result(), other.apply(draw))
        """,
    )
    assert len(set(run(tmp_path, "--seed", "0", "main.py").split())) == 3


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_each_rank_of_torchrun_is_guarded(tmp_path):
    write(
        tmp_path,
        """
        import os, pathlib, random, sys
        guards = sys.modules["d9m._core.scopes"].OPEN
        pathlib.Path("rank" + os.environ["RANK"]).write_text(f"{len(guards)} {random.random()}")
        """,
    )
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    status, _, err = finish(tmp_path, [*RUN, "--seed", "3", *launcher, *rendezvous, "main.py"])
    assert status == 0, err
    first, second = ((tmp_path / f"rank{rank}").read_text().split() for rank in (0, 1))
    assert first == ["1", str(random.Random(3).random())]
    assert second[0] == "1" and second[1] != first[1]


@posix
@pytest.mark.parametrize(("name", "status"), [("SIGTERM", -15), ("SIGINT", 5)])
def test_signals_go_to_the_program(tmp_path, name, status):
    write(
        tmp_path,
        """
        import signal, sys, time
        signal.signal(signal.SIGINT, lambda *_: sys.exit(5))
        print(flush=True)
        time.sleep(60)
        """,
    )
    with start(tmp_path, [*RUN, "main.py"]) as process:
        process.stdout.readline()
        process.send_signal(getattr(signal, name))
        assert process.wait(60) == status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name a script"),
        ("-m", "name a script"),
        ("absent.py", "absent.py: no such script"),
        ("--seed -1 main.py", "--seed"),
        ("--seed main.py", "must be a whole number"),
        ("--allow putt_ main.py", "Did you mean 'put_'?"),
        ("--sed 1 main.py", "unrecognized arguments: --sed"),
    ],
)
def test_wrong_usage(tmp_path, arguments, message):
    write(tmp_path, "pass\n")
    result = d9mlint(tmp_path, "run", *arguments.split())
    assert result.status == 2
    assert message in result.err


DRAW = "import random\nprint(random.random())\n"


@posix
@pytest.mark.parametrize("line", ["export PYTHONPATH=src; python main.py", "PYTHONPATH= python3 main.py"])
def test_a_launcher_that_sets_the_path_keeps_the_guard(tmp_path, line):
    write(tmp_path, DRAW)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    assert float(run(tmp_path, "--seed", "6", "sh", "-c", line, PATH=path)) == random.Random(6).random()


@posix
@pytest.mark.parametrize("command", [["env", "-i", sys.executable], [sys.executable, "-uI"]], ids=["cleared", "-I"])
def test_a_command_that_keeps_the_guard_out_is_reported(tmp_path, command):
    write(tmp_path, "raise SystemExit(3)\n")
    status, _, err = finish(tmp_path, [*RUN, *command, "main.py"])
    assert status == 3
    assert "the guard reached no Python process" in err


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a command's processes")
def test_a_launcher_that_hides_only_some_of_its_pythons_is_reported(tmp_path):
    write(tmp_path, "import time\ntime.sleep(0.5)\n")
    status, _, err = finish(tmp_path, [*RUN, "sh", "-c", "$0 main.py & $0 -I main.py; wait", sys.executable])
    assert status == 0
    assert f"the guard did not reach `{os.path.basename(sys.executable)} -I main.py`, so" in err


@posix
def test_a_launcher_gets_signals_and_its_end_is_ours(tmp_path):
    with start(tmp_path, [*RUN, "sh", "-c", "echo; exec sleep 60"]) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM


def test_the_users_modules_are_not_hidden(tmp_path):
    write(
        tmp_path,
        """
        # file: app/main.py
        import sys
        sys.path.insert(0, "late")
        import json, inspect, hashlib, random
        print(json.OWNER, inspect.OWNER, hashlib.sha256().name, random.random())
        # file: app/json.py
        OWNER = "beside"
        # file: late/inspect.py
        OWNER = "late"
        """,
    )
    assert run(tmp_path, "--seed", "6", "app/main.py").split() == [
        "beside",
        "late",
        "sha256",
        str(random.Random(6).random()),
    ]


@pytest.mark.skipif(not importlib.util.find_spec("nbclient"), reason="needs nbclient")
def test_a_notebook_runs_seeded_stops_at_an_error_and_is_not_changed(tmp_path):
    text = notebook("%precision 3\npass", DRAW, "1 / 0", "print('too far')")
    (tmp_path / "fit.ipynb").write_text(text)
    status, out, err = finish(tmp_path, [*RUN, "--seed", "6", "fit.ipynb"])
    assert (status, float(out)) == (1, random.Random(6).random())
    assert "ZeroDivisionError" in err
    assert (tmp_path / "fit.ipynb").read_text() == text


@pytest.mark.skipif(sys.platform != "linux", reason="jobs that run side by side are ranked through /proc")
def test_each_job_of_a_shell_has_a_seed_of_its_own(tmp_path):
    write(tmp_path, "import random, sys\nopen(sys.argv[1], 'w').write(str(random.random()))\n")
    line = "for job in a b; do $0 main.py $job; done; for job in c d; do $0 main.py $job & done; wait; grep . a b c d"
    first, second = (run(tmp_path, "--seed", "6", "sh", "-c", line, sys.executable).split() for _ in range(2))
    assert first == second
    assert first[0] == f"a:{random.Random(6).random()}"
    assert len({each[2:] for each in first}) == 4
