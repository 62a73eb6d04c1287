"""The readers give a result or an `InputError`, whatever they are fed. A short seeded run, and what long ones found."""

import json
import random
from pathlib import Path

import pytest
from harness import d9mlint, write
from notebooks import notebook

from d9mlint.checks import RULES
from d9mlint.source.disk import read_source
from d9mlint.source.errors import InputError
from d9mlint.source.splice import Splice
from d9mlint.source.suppressions import read_suppressions

COMMON = ["x", " ", "\t", "\f", "\n", "\n", "\r", "\r\n", "\\\n", '"', "'''", "(", ")", "#", "é", "if x:", "\u2028"]
IN_CELLS = [*COMMON, "%", "!", "?", "%time ", "%%time\n", "%run ", "x = ", "pip install ", "\0", "\ud800", "😀"]
IN_COMMENTS = [*COMMON, "# d9mlint: ", "ignore", "-file", "[", "]", ",", "late-seed", "[late-seed]"]
HUGE = "9" * 5000


def test_a_line_can_be_added_to_any_notebook_that_is_read():
    rng, edited = random.Random(0), 0
    for _ in range(1500):
        cells = ["".join(rng.choices(IN_CELLS, k=rng.randint(0, 5))) for _ in range(2)]
        data = bytearray(notebook(*cells, "x", ensure_ascii=True, as_lines=rng.random() < 0.5).encode())
        if rng.random() < 0.3:
            data[rng.randrange(len(data))] = rng.choice(b'\xff\\"[]{},0')
        try:
            file = read_source(Path("a.ipynb"), bytes(data))
            last = file.tree.body[-1:]
        except InputError:
            continue
        for node in last:
            end = file.line_starts[node.end_lineno]
            new = json.loads(file.edited([Splice(end, end, f"pass{file.newline}")]).content)
            assert "pass" in "".join(new["cells"][file.line(node.lineno).cell - 1]["source"]).splitlines()
            edited += 1
    assert edited > 200


def test_any_suppression_that_is_read_lies_on_a_comment():
    rng, found = random.Random(0), 0
    for _ in range(1500):
        text = "x  # d9mlint: ignore" + "".join(rng.choices(IN_COMMENTS, k=rng.randint(0, 4)))
        file = read_source(Path("a.py"), text.encode())
        for comment in read_suppressions(file, RULES, lambda _: None):
            assert file.lines[comment.row - 1][comment.start : comment.end].startswith("# d9mlint: ignore")
            found += 1
    assert found > 50


@pytest.mark.parametrize(
    ("line", "status"),
    [
        (f'tool.poetry.dependencies.torch = "{HUGE}"', 0),
        (f"tool.poetry.dependencies.torch = [0x{HUGE}]", 0),
        (f"tool.d9mlint.seed = 0x{HUGE}", 2),
        (f"tool.d9mlint.seed = {HUGE}", 2),
        (f'tool.d9mlint.target-versions.torch = "{HUGE}"', 2),
        ('tool.d9mlint.extend-libraries = ["\\u0000"]', 2),
        ('tool.d9mlint.extend-libraries = ["."]', 2),
        ('tool.d9mlint.exclude = ["[z-a]", "!", ""]', 0),
        ("a = " + "[" * 40_000, 2),
    ],
    ids=lambda value: str(value)[:45],
)
def test_odd_settings(tmp_path, line, status):
    write(tmp_path, f"x = 1\n# file: pyproject.toml\n{line}\n")
    result = d9mlint(tmp_path, "--no-cache")
    assert (result.status, result.err.count("\n")) == (status, status // 2)
    assert "a bug" not in result.err


def test_commands_with_open_brackets_do_not_swallow_the_lines_after_them():
    file = read_source(Path("a.ipynb"), notebook("!a(\npip b(\n%time (\n" * 50 + "x = 1").encode())
    assert [file.segment(node) for node in file.tree.body] == ["x = 1"]
