"""Programs with no optimizer, each run by a new Python."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import d9mlint, write

MAIN = [sys.executable, "-c", "import sys; from d9mlint.commands.main import main; sys.exit(main())", "verify"]
COUNTING = """
import os
count = os.path.getsize("../count") + 1 if os.path.exists("../count") else 1
with open("../count", "a") as file:
    file.write(".")
"""
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")


def test_identical_output_says_what_was_compared(project):
    result = project.run("import random\nrandom.seed(0)\nprint(random.random())")
    assert result == (0, "Identical: 2 runs agree.\n  compared: standard output (no optimizer step was seen)\n", "")


def test_nothing_to_compare_is_not_a_pass(project):
    result = project.run("import random\nrandom.random()", "--save", "trace")
    assert result.status == 2
    assert result.out.startswith("Nothing to compare")
    assert not (project.folder / "trace").exists()


def test_output_that_is_only_times_is_nothing_to_compare(project):
    assert project.verdict("import datetime\nprint(datetime.datetime.now())")["verdict"] == "nothing-to-compare"


def test_timestamps_are_ignored_and_shown(project):
    verdict = project.identical("""
        import logging, sys, time
        logging.basicConfig(stream=sys.stdout, format="%(asctime)s %(message)s")
        logging.warning("score 0.5, took %.9fs, at %f", time.perf_counter() % 0.1, time.time())
    """)
    assert verdict["masked"] == ["durations", "times"]


def test_the_example_of_a_long_line_shows_the_part_that_was_masked(project):
    (note,) = project.identical("import time\nprint('score 1, ' * 30, 'at', time.time())")["notes"]
    one, other = note.split("`")[1::2]
    assert one != other and one.startswith("...")


@pytest.mark.parametrize(
    ("source", "rule"),
    [
        ("import random\nx = random.random()  # here\ny = x * 2\nprint(y)", "unseeded-rng"),
        ("import random\nx = random.random()  # here\nrandom.seed(0)\nprint(x, random.random())", "late-seed"),
        ("import os, random\nprint(random.random(), flush=True) or os._exit(0)  # here", "unseeded-rng"),
        ("import random, time\nrandom.seed(time.time_ns())  # here\nprint(random.random())", "entropy-seed"),
        ("import random\nrng = random.Random()  # here\nx = rng.random()\nprint(x)", "unseeded-generator"),
        ("names = set('abcdefghijklmnop')\norder = list(names)  # here\nprint(order)", "unordered-iteration"),
    ],
)
def test_the_line_and_the_rule(project, source, rule):
    found = project.difference(source)
    assert found["rule"] == rule
    assert found["printed"][0] != found["printed"][1]


def test_hash_order_inside_a_library(project):
    found = project.difference(
        "import graphlib\nprint(*graphlib.TopologicalSorter({0: {*'abcdefghij'}}).static_order())"
    )
    assert found["cause"] == "hash-order"


def test_a_difference_is_tried_with_a_fixed_hash_seed(project):
    verdict = project.verdict(
        "import os\nprint(os.environ.get('PYTHONHASHSEED'), file=open('../seeds', 'a'))\nprint(os.urandom(8))"
    )
    assert verdict["notes"] == ["The runs differ with `PYTHONHASHSEED` fixed too."]
    assert (project.folder / "../seeds").read_text().split() == ["None", "None", "0", "0"]


def test_more_runs_find_a_rare_difference(project):
    source = COUNTING + "print(count == 5)"
    project.identical(source)
    assert project.difference(None, "--runs", "3")["runs"] == ["run 1", "run 3"]


def test_a_first_run_that_fills_a_cache(project):
    found = project.difference("""
        import os, random
        random.seed(0)
        if not os.path.exists("cache"):
            with open("cache", "w") as file:
                file.write(str(random.random()))
        else:
            open("cache").read()  # here
        print(random.random())
    """)
    assert (found["cause"], found["file"]) == ("first-run", "cache")


def test_each_run_has_its_own_folder_and_caches(project, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    source = """
        import json, os, sys
        folders = [sys.argv[1], os.environ["TRITON_CACHE_DIR"], os.environ["TORCHINDUCTOR_CACHE_DIR"]]
        for folder in folders:
            assert os.listdir(folder) == []
            open(os.path.join(folder, "left"), "w").close()
        print(*folders, sep="\\n", file=open("../folders", "a"))
        assert os.environ["WANDB_MODE"] == "offline" and os.environ["MLFLOW_TRACKING_URI"].startswith("file:")
        print("saved in", sys.argv[1])
    """
    project.identical(source, command=("main.py", "{run}"))
    folders = (project.folder / "../folders").read_text().splitlines()
    assert len(folders) == 6
    assert not any(map(os.path.exists, folders))


def test_output_files(project):
    source = """
        import gzip, random, sys, time, zipfile
        random.seed(eval(sys.argv[2]))
        data = random.randbytes(100)
        with gzip.GzipFile(sys.argv[1] + "/a.gz", "w", mtime=time.time_ns() % 2**31) as file:
            file.write(data)
        with zipfile.ZipFile(sys.argv[1] + "/b.zip", "w") as archive:
            archive.writestr("data", data)
            archive.comment = str(time.time()).encode()
    """
    assert project.identical(source, "--output", "{run}", command=("main.py", "{run}", "0"))["compared"] == ["file"]
    found = project.difference(None, "--output", "b.zip", command=("main.py", ".", "None"))
    assert (found["file"], found["location"]["row"]) == ("a.gz", 2)


def test_an_output_that_the_command_did_not_write_is_an_error(project):
    (project.folder / "old").write_text("from another day")
    assert project.run("print(1)", "--output", "old") == (2, "", "error: --output old: the command did not write it\n")


def test_a_failing_command_shows_its_own_error(project):
    result = project.run("raise ValueError('no such data set')")
    assert (result.status, result.out) == (2, "")
    assert "ValueError: no such data set\n" in result.err
    assert result.err.endswith("exited with status 1 in run 1\n")
    assert "no data\na warning\n" in project.run("import sys\nprint('no data')\nsys.exit('a warning')").err
    assert "{run}" in project.run("import os\nos.mkdir('../out')\nprint(1)").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give the command"),
        (["--", "no-such-program"], "cannot run"),
        (["--", "train.py"], "put `python` before it"),
        (["--", "python train.py"], "without quotes"),
        (["--save", "x" * 300, "--", "x"], "cannot write"),
        (["--steps", "0", "--", "x"], "whole number"),
        (["--runs", "1", "--", "x"], "needs `--save`"),
        (["--steps", "1", "--output", "a", "--", "x"], "only one"),
        (["--resume-with", "--resume", "--", "x"], "needs `--resume-at`"),
        (["--resume-at", "1", "--steps", "2", "--", "x"], "cannot go with"),
        (["--resume-at", "1", "--resume-with", "'a", "--", "x"], "no closing quotation"),
        (["--ignore", "", "--", "x"], "needs a pattern"),
        (["--save", "no/folder", "--", "x"], "does not exist"),
        (["--save", "main.py", "--", "x"], "not a trace"),
        (["--against", "main.py", "--", "x"], "not a trace"),
        (["--against", "missing", "--", "x"], "cannot read"),
    ],
)
def test_wrong_usage(tmp_path, arguments, message):
    write(tmp_path, "print(1)")
    result = d9mlint(tmp_path, "verify", *arguments)
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    assert (tmp_path / "main.py").read_text() == "print(1)"


@posix
def test_a_link_to_itself_is_no_place_for_a_trace(project):
    (project.folder / "loop").symlink_to("loop")
    result = project.run("print(1)", "--save", "loop")
    assert result.status == 2 and "not a trace" in result.err


def test_the_guards_cache_of_verdicts_is_not_blamed(project):
    found = project.difference("""
        import os, pathlib
        cache = pathlib.Path("../kernels-v1/verdict.json")
        print(cache.exists() and cache.read_text())
        os.makedirs(cache.parent, exist_ok=True)
        cache.write_text("{}")
    """)
    assert found["file"] is None


def test_a_trace_holds_digests_and_shows_a_change(project, monkeypatch):
    project.identical("print('a secret')", "--save", "trace")
    assert "secret" not in (project.folder / "trace").read_text()
    project.identical(None, "--against", "trace")
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    verdict = project.verdict("print('another')", "--against", "trace")
    assert verdict["difference"]["cause"] == "change"
    assert verdict["machine"]["OMP_NUM_THREADS"]["here"] == "7"


def test_a_trace_holds_no_arguments_value(project):
    project.identical(
        "import sys\nopen(sys.argv[2], 'w').write('1')", "--save", "trace", command=("main.py", "-t", "swordfish")
    )
    assert "swordfish" not in (project.folder / "trace").read_text()


def test_a_failed_comparison_leaves_the_trace(project):
    project.identical("print(1)", "--save", "trace")
    before = (project.folder / "trace").read_bytes()
    for source, options in ("print(2)", ("--against", "trace")), ("import os\nprint(os.urandom(8))", ()):
        assert "left as it was" in project.verdict(source, "--save", "trace", *options)["notes"][-1]
        assert (project.folder / "trace").read_bytes() == before


def test_a_trace_holds_files_and_standard_error(project):
    source = "import sys, time\nprint(time.time(), 'loss', {}, file=sys.stderr)\nopen('model', 'w').write('{}')"
    project.identical(source.format(1, "a"), "--save", "trace")
    assert project.identical(source.format(1, "a") + "\nsys.stderr.write('a new warning')", "--against", "trace")[
        "compared"
    ] == ["file", "stderr"]
    assert project.difference(source.format(2, "a"), "--against", "trace")["stage"] == "stderr"
    assert project.difference(source.format(1, "b"), "--against", "trace")["file"] == "model"


def test_a_trace_that_the_first_release_saved(project):
    source = """
        import sys, time, zipfile
        print("score {}, took %.6fs" % (time.time() % 1 / 100))
        with zipfile.ZipFile(sys.argv[1] + "/model.zip", "w") as archive:
            archive.writestr("weights", "1 2 {}")
    """
    options = "--against", str(Path(__file__).with_name("version1") / "output.trace"), "--output", "{run}"
    command = "main.py", "{run}"
    assert project.identical(source.format(0.5, 3), *options, command=command)["compared"] == ["stdout", "file"]
    assert project.difference(source.format(0.6, 3), *options, command=command)["stage"] == "stdout"
    assert project.difference(source.format(0.5, 4), *options, command=command)["file"] == "{run}/model.zip"


def test_a_python_without_the_recorder_can_differ_and_cannot_pass(project):
    assert project.verdict("import os\nprint(os.urandom(8))", command=("-I", "main.py"))["verdict"] == "different"
    assert project.verdict("print(1)", command=("-I", "main.py"))["verdict"] == "not-recorded"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's children")
def test_a_recorded_launcher_does_not_vouch_for_what_it_starts(project):
    verdict = project.verdict("""
        import subprocess, sys
        subprocess.run([sys.executable, "-I", "train.py"])
        # file: train.py
        import time
        time.sleep(0.5)
        print(1)
    """)
    assert verdict["verdict"] == "not-recorded" and "-I train.py` ran without" in verdict["message"]


@posix
def test_progress_is_shown_on_a_terminal_only(project):
    write(project.folder, "print(1)")
    reader, terminal = os.openpty()
    command = [*MAIN, "--output-format", "json", "--", sys.executable, "main.py"]
    done = subprocess.run(command, cwd=project.folder, env={**os.environ, "TERM": "xterm"}, stdout=-1, stderr=terminal)
    shown = os.read(reader, 1 << 16)
    os.close(reader)
    os.close(terminal)
    assert b"run 1, 0:00" in shown and b"run 2" in shown and shown.endswith(b"\r\x1b[K")
    assert json.loads(done.stdout)["verdict"] == "identical"


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_an_interruption_leaves_no_process(project, name):
    source = """
        import os, signal, subprocess, sys, time
        if sys.argv[1:]:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.write(held := os.open("../pipe", os.O_WRONLY), b".")
            subprocess.Popen(["sleep", "60"], pass_fds=[held])
            os.write(held, b".")
        else:
            subprocess.Popen([sys.executable, "main.py", "child"], start_new_session=True)
        time.sleep(60)
    """
    write(project.folder, source)
    os.mkfifo(project.folder / "../pipe")
    pipe = os.open(project.folder / "../pipe", os.O_RDONLY | os.O_NONBLOCK)
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  # A background job ignores it.
    with subprocess.Popen([*MAIN, "--", sys.executable, "main.py"], cwd=project.folder, preexec_fn=restore) as verify:
        heard = b""
        while heard != b".." and verify.poll() is None:
            time.sleep(0.05)
            heard += read(pipe) or b""
        assert read(pipe) is None
        verify.send_signal(getattr(signal, name))
    assert verify.returncode == 130
    assert any(read(pipe) == b"" or time.sleep(0.1) for _ in range(50))  # The pipe ends with its last writer.
    os.close(pipe)


def read(pipe):
    try:
        return os.read(pipe, 8)
    except BlockingIOError:
        return None
