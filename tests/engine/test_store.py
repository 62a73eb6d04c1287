"""The cache's folder, whatever state it is in."""

import json
import os
import pickle
import subprocess
import sys
import threading

import pytest
from harness import SEEDED_ELSEWHERE, commit_all, d9mlint, git, write

from d9mlint.engine import store
from d9mlint.engine.store import FOLDER, Store

UNSEEDED = SEEDED_ELSEWHERE.replace("random.seed(0)", "pass")


def entries(folder):
    return [path for path in (folder / FOLDER).iterdir() if len(path.name) == 32]


class Touch:
    def __reduce__(self):
        return open, ("ran", "w")


def forge(path, **changes):
    body = json.dumps(json.loads(path.read_bytes().partition(b"\n")[2]) | changes).encode()
    path.write_bytes(store._header(path.name, body) + b"\n" + body)


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "one word changed": lambda path: path.write_bytes(path.read_bytes().replace(b"unseeded", b"reseeded")),
    "a pickle": lambda path: path.write_bytes(pickle.dumps(Touch())),
    "a later format": lambda path: path.write_bytes(path.read_bytes().replace(b"cache 1", b"cache 2")),
    "sound, but no record": lambda path: forge(path, texts=1),
    "sound, but names a function": lambda path: forge(path, findings={"list": ["list", ["open", "ran", "w"]]}),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_replaced(tmp_path, analysed, damage):
    write(tmp_path, UNSEEDED)
    first = d9mlint(tmp_path)
    damage(*entries(tmp_path))
    assert d9mlint(tmp_path) == d9mlint(tmp_path) == first
    assert (first.status, len(analysed), (tmp_path / "ran").exists()) == (1, 2, False)


def test_git_does_not_see_it(tmp_path):
    write(tmp_path, UNSEEDED)
    commit_all(tmp_path)
    d9mlint(tmp_path)
    (tmp_path / FOLDER / ".gitignore").write_text("")  # As a killed run may leave it.
    d9mlint(tmp_path, "--seed", "1")
    assert entries(tmp_path)
    assert git(tmp_path, "status", "--porcelain") == ""


def test_no_cache_neither_reads_nor_writes(tmp_path):
    write(tmp_path, UNSEEDED)
    first = d9mlint(tmp_path, "--no-cache")
    assert not (tmp_path / FOLDER).exists()
    d9mlint(tmp_path)
    forge(*entries(tmp_path), findings={"list": ["list"]})
    assert d9mlint(tmp_path).status == 0
    assert d9mlint(tmp_path, "--no-cache") == first


@pytest.mark.parametrize("call", ["mkdir", "replace", "utime"])
def test_a_checkout_that_refuses_writes(tmp_path, monkeypatch, call):
    """Root may write anywhere, so the refusal cannot come from a file's mode."""

    def refuse(*_, **__):
        raise PermissionError(30, "Read-only file system")

    write(tmp_path, UNSEEDED)
    expected = d9mlint(tmp_path, "--no-cache")
    monkeypatch.setattr(os, call, refuse)
    assert d9mlint(tmp_path) == d9mlint(tmp_path) == expected
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_file_or_a_link_in_its_place_is_left_alone(tmp_path):
    write(tmp_path, UNSEEDED)
    (tmp_path / FOLDER).write_text("mine")
    assert d9mlint(tmp_path).status == 1
    assert (tmp_path / FOLDER).read_text() == "mine"
    (tmp_path / FOLDER).unlink()
    (tmp_path / "elsewhere").mkdir()
    try:
        (tmp_path / FOLDER).symlink_to(tmp_path / "elsewhere")
    except OSError:
        pytest.skip("this user cannot make links")
    assert d9mlint(tmp_path).status == 1
    assert not list((tmp_path / "elsewhere").iterdir())


def test_it_keeps_the_entries_used_last(tmp_path, monkeypatch, analysed):
    monkeypatch.setattr(store, "_SPARE", 1)
    write(tmp_path, UNSEEDED)
    d9mlint(tmp_path)
    abandoned, other = tmp_path / FOLDER / f"{'0' * 32}.{'0' * 16}.tmp", tmp_path / FOLDER / "notes.txt"
    abandoned.touch(), other.touch()
    for seed in range(5):
        for path in (*entries(tmp_path), *(tmp_path / FOLDER).glob("*.t*")):
            os.utime(path, (0, path.stat().st_mtime - 10_000))
        d9mlint(tmp_path), d9mlint(tmp_path, "--seed", str(seed))
    assert (len(entries(tmp_path)), len(analysed), abandoned.exists(), other.exists()) == (3, 6, False, True)


def test_a_reader_among_writers_sees_whole_entries(tmp_path):
    key, values, seen = "a" * 32, [[number] * 20_000 for number in range(4)], []
    Store(tmp_path, "").save(key, values[0])

    def work(value):
        for _ in range(10):
            Store(tmp_path, "").save(key, value)
            seen.append(Store(tmp_path, "").load(key))

    threads = [threading.Thread(target=work, args=(value,)) for value in values]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    # Windows refuses to open a file that is being replaced, which is a miss.
    assert len(seen) == 40 and all(value in values or (value is None and os.name == "nt") for value in seen)


def test_two_runs_at_once_and_a_third_without_the_interpreter(tmp_path):
    write(tmp_path, UNSEEDED)
    script = "import sys; from d9mlint.commands.main import main; main([]); print(*sys.modules, file=sys.stderr)"

    def start():
        return subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=-1, stderr=-1, text=True)

    (first, loaded), (second, too) = (run.communicate() for run in [start(), start()])
    third, later = start().communicate()
    assert "Found 1 problem" in first and first == second == third
    heavy = {"d9mlint.analysis.program", "d9mlint.tables.index"}
    assert heavy.isdisjoint(later.split()) and heavy <= {*loaded.split(), *too.split()}
