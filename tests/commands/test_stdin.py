"""`d9mlint -`, as an editor calls it."""

import io
import sys

import pytest
from harness import SEEDED_ELSEWHERE, sources, write
from notebooks import notebook

from d9mlint.commands.main import main

FLAKY = b"import random\nprint(random.random())\n"


@pytest.fixture
def pipe(tmp_path, monkeypatch, capsysbinary):
    def run(data, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        before = sources(tmp_path)
        status = main(arguments)
        assert sources(tmp_path) == before
        return status, *capsysbinary.readouterr()

    return run


def test_the_text_takes_the_files_place_in_its_project(tmp_path, pipe):
    write(tmp_path, SEEDED_ELSEWHERE)
    assert (
        pipe(b"import random\ndef sample():\n    return random.gauss()\n", "-", "--stdin-filename", "data.py")[0] == 0
    )
    status, out, _ = pipe(b"import data\nprint(data.sample())\n", "check", "--stdin-filename", "main.py", "-")
    assert (status, out.split()[:2]) == (1, [b"data.py:3:12:", b"unseeded-rng"])


@pytest.mark.parametrize(("arguments", "name"), [(["-"], b"<stdin>.py"), (["--stdin-filename", "new.py"], b"new.py")])
def test_the_file_need_not_exist(pipe, arguments, name):
    assert pipe(FLAKY, *arguments)[1].startswith(name + b":2:7: unseeded-rng")


def test_a_fix_goes_to_standard_output_in_the_texts_own_form(pipe):
    head = b"# coding: latin-1\r\nimport random  # \xe9\r\n"
    status, out, err = pipe(head + b"print(random.random())", "-", "--fix")
    assert (status, out) == (0, head + b"SEED = 42\r\nrandom.seed(SEED)\r\nprint(random.random())")
    assert b"1 fixed" in err


@pytest.mark.parametrize("name", ["--stdin-filename=a.ipynb", "-"])
def test_a_notebook_is_known_by_its_name_or_its_start(pipe, name):
    _, out, _ = pipe(notebook("import random", "random.random()").encode(), "--fix", name)
    assert out.decode() == notebook("import random", "SEED = 42\nrandom.seed(SEED)\nrandom.random()")


@pytest.mark.parametrize(
    ("data", "setting", "status"),
    [
        (b"x = 1", "", 0),
        (b"def f(:\n", "", 2),
        (b"\xff", "", 2),
        (FLAKY, "exclude = ['a.py']", 0),
        (FLAKY, "sed = 1", 2),
    ],
)
def test_what_is_not_fixed_comes_back_whole(tmp_path, pipe, data, setting, status):
    write(tmp_path, f"# file: pyproject.toml\n[tool.d9mlint]\n{setting}\n")
    assert pipe(data, "--fix", "--output-format", "json", "--stdin-filename", "a.py")[:2] == (status, data)


def test_other_paths_are_refused(pipe):
    assert pipe(FLAKY, "-", "a.py") == (2, b"", b"error: standard input cannot be checked together with other paths\n")


def test_with_standard_output_closed_the_status_still_tells(tmp_path, monkeypatch):
    (tmp_path / "a.py").write_bytes(FLAKY)
    monkeypatch.setattr(sys, "stdout", None)
    assert main([str(tmp_path), "--diff"]) == 1
