"""Durations and speeds with no unit or label, which runs with made-up clocks tell from results."""

import re
import shlex
import textwrap
import time
from pathlib import Path

import pytest

from d9mlint.verify.masks import Evidence, Masks, Measure, split_numbers

# No two runs have one `count`. Its fraction of a nanosecond keeps their durations from being equal by chance.
TIMED = """
import os, time
os.mkdir(f"../{(count := len(os.listdir('..')))}")
began = time.perf_counter()
spent = time.perf_counter() - began + 1.37e-10 * (count + 1)
"""


def timed(source):
    return TIMED + textwrap.dedent(source)


def test_numbers_that_follow_the_clock_are_masked(project):
    source = """
        print(f"| ms/batch {spent * 1000:12.8f} | loss 0.5 | {8e6 / spent:,.4f}")
        open("log.csv", "w").write(f"epoch,rate,loss\\n1,{8 / spent},0.5\\n")
    """
    verdict = project.identical(timed(source))
    assert (verdict["masked"], verdict["runs"]) == (["durations", "speeds"], 3)


def test_a_result_beside_a_duration_still_counts(project):
    found = project.difference(timed("print('lap', spent)\nprint('lap', spent, 'score', count)"))
    assert "score" in found["printed"][0]


def test_a_place_that_holds_a_result_in_another_line_is_not_masked(project):
    project.difference(timed("print('lap', spent)\nprint('lap', 0.5)"))


def test_what_a_time_limit_allows_is_a_result(project):
    source = """
        is_made_up = time.time() < os.stat(".").st_mtime - 86400  # A true clock would make the test wait.
        began = time.perf_counter()
        tries = 0 if is_made_up else count
        while is_made_up and time.perf_counter() - began < 100:
            tries += 1
        print("tries", tries)
    """
    project.difference(timed(source))


def test_a_trace_holds_no_such_duration(project):
    project.identical(timed("print('lap', spent, 'score', 1)"), "--save", "../trace")
    project.identical(None, "--against", "../trace")
    assert project.difference(timed("print('lap', spent, 'score', 2)"), "--against", "../trace")["cause"] == "change"


def test_a_prediction_that_is_called_a_duration_is_a_result(project):
    source = """
        import functools, random

        model = functools.partial(float, random.random() / 10)  # here
        predicted = model()
        open("submission.csv", "w").write(f"id,duration\\n1,{predicted}\\n")
    """
    assert project.difference(source)["rule"] == "unseeded-rng"


def test_the_remedy_for_a_line_that_is_no_result_works(project):
    source = """
        with open("../used", "a") as file:
            file.write("1")
            print("score 1\\npeak memory:", file.tell(), "MB")
    """
    found = project.difference(source)
    project.identical(None, *shlex.split(found["help"].split("`")[-2]))


def test_the_other_masks_still_know_a_line_with_such_a_number():
    measures = frozenset([Measure(split_numbers("took 0m 1.5s, 7")[0], at, "durations") for at in (1, 2)])
    masks = Masks(Evidence(seconds=frozenset([100]), measures=measures))
    assert masks.apply("took 0m 59.5s,  9") == masks.apply("took 1m 0.5s, 10") != masks.apply("took 9m 0.5s, 10")


@pytest.mark.parametrize(
    "save",
    [
        "print(now, file=open('older.log', 'a'))",
        "print(now, file=open(f'../logs/{count}.log', 'w'))",
        "old = open('older.log').read()\nopen('older.log', 'w').write(now + old)",
        "os.system(f'echo {now} >> ../logs/all')",
        "import sqlite3\nwith sqlite3.connect('../logs/db') as db:\n    db.execute(f'create table t{count}_{now}(a)')",
    ],
)
def test_no_made_up_time_goes_into_a_file_that_stays(project, save):
    (project.folder / "older.log").write_text("from another day\n")
    (project.folder / "../logs").mkdir()
    project.difference(timed(f"print('lap', spent)\nnow = f'at{{time.time() // 1e8:.0f}}'\n{save}"))
    logs = [*project.folder.glob("*.log"), *project.folder.glob("../logs/*")]
    assert {*re.findall(rb"at(\d\d)", b"".join(map(Path.read_bytes, logs)))} == {b"%d" % (time.time() // 1e8)}


def test_an_older_file_that_each_run_replaces_ends_with_a_true_time(project):
    (log := project.folder / "older.log").write_text("from another day\n")
    project.identical(timed("print('lap', spent)\nopen('older.log', 'w').write(str(time.time() // 1e8))"))
    assert float(log.read_text()) == time.time() // 1e8
