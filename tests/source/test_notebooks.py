import json
import subprocess

import pytest
from harness import d9mlint, write
from notebooks import notebook, sources_of

from d9mlint.source.disk import read_source
from d9mlint.source.errors import InputError
from d9mlint.source.splice import Splice

DRAW = "print(random.random())"
SEED = "SEED = 42\nrandom.seed(SEED)"
INDENTED = SEED.replace("\n", "\n{0}")


def save(folder, *sources, **options):
    (folder / "a.ipynb").write_bytes(notebook(*sources, **options).encode())
    return folder / "a.ipynb"


def places(folder):
    result = d9mlint(folder, "--output-format", "json")
    assert result.err == ""
    return [(f["cell"], f["location"]["row"], f["location"]["column"], f["code"]) for f in json.loads(result.out)]


def test_a_finding_names_its_cell_and_shows_the_authors_line(tmp_path):
    save(tmp_path, "## Title", "import random", "x = 1\n%time y = random.random(); print(y)", "random.seed(0)")
    assert d9mlint(tmp_path).out.splitlines()[:4] == [
        "a.ipynb:cell 3:2:11: late-seed [*] `random.random()` draws from Python's `random` before `random.seed()` "
        "seeds it at a.ipynb:cell 4:1",
        "  |",
        "2 | %time y = random.random(); print(y)",
        "  |           ^^^^^^^^^^^^^^^",
    ]
    assert places(tmp_path) == [(3, 2, 11, "late-seed")]


def test_magics_are_tolerated(tmp_path):
    magics = [
        "%matplotlib inline\n!pip install 'a>1' # (\n!echo it's",
        "!wget a \\\n  -O b\n%config A.b = \\\n 1",
        "if True:\n    !ls\nelse:\n\t%cd ..",
        "files = !ls *.py\na, b.c = %timeit -o f()\nd[1 + 1] = !pwd\ne = \\\n  !pwd",
        "random.random?\n??random\nnp.*load*?",
        "pip install torch==2.0\ncd ../data\nls -la /tmp\nls",
        "%%bash\nfor i in 1 2; do echo $i; done",
        "#@title Set up\n%%shell\necho $HOME",
        "%%writefile other.py\nrandom.seed(0)",
        "%%timeit\nrandom.random()",
        "%time\n%time !ls\n!\n%",
        "  x = 1\n  if x:\n      y = 2",
        "import asyncio\nawait asyncio.sleep(0)",
        "x = 1 \\\n% 2\ny = (1\n!= 2)\nz = '''\n%%bash\n'''\nrun = 'a=%d' % x\nrun if x else (\n y)",
        "",
    ]
    save(tmp_path, "import random", *magics, DRAW)
    assert places(tmp_path) == [(len(magics) + 2, 1, 7, "unseeded-rng")]


@pytest.mark.parametrize(
    "cell", ["%%time\nrandom.seed(0)", "%time random.seed(0)", "%run setup.ipynb", " random.seed(0)"]
)
def test_a_seed_under_a_magic_counts(tmp_path, cell):
    save(tmp_path, "import random", cell, DRAW)
    assert places(tmp_path) == []


def test_a_variable_that_turns_the_mode_on_counts(tmp_path):
    train = "import keras\nkeras.utils.set_random_seed(0)\nkeras.Sequential([keras.layers.Conv2D(1, 1)]).fit(x)"
    save(tmp_path, "%env A=1", train)
    assert [rule for *_, rule in places(tmp_path)] == ["determinism-off"]
    save(tmp_path, "%env TF_DETERMINISTIC_OPS=1", train)
    assert places(tmp_path) == []


@pytest.mark.parametrize(
    "cell",
    [
        "config InlineBackend.figure_format = 'retina'",
        "uv pip install torch",
        ">>> for x in 1, 2:\n...     print(x)\n...\n>>>",
        "In [1]: if True:\n   ...:     pass",
        "%env TF_DETERMINISTIC_OPS=1",
        "%env TF_DETERMINISTIC_OPS",
    ],
)
def test_valid_ipython_is_no_error_and_hides_no_draw(tmp_path, cell):
    save(tmp_path, "import random", cell, DRAW)
    assert [rule for *_, rule in places(tmp_path)] == ["unseeded-rng"]


def test_code_behind_prompts_is_read(tmp_path):
    save(tmp_path, ">>> import random\n>>> random.seed(\n...     0)", DRAW)
    assert places(tmp_path) == []


def test_what_is_not_python_is_passed_over(tmp_path):
    save(tmp_path, "x <- c(1, 2) %*% 3", language="R")
    (tmp_path / "new.ipynb").touch()
    (tmp_path / ".ipynb_checkpoints").mkdir()
    save(tmp_path / ".ipynb_checkpoints", f"import random\n{DRAW}")
    assert d9mlint(tmp_path) == (0, "No nondeterminism found.\n", "")


def test_a_notebook_imports_the_projects_modules_and_hides_none(tmp_path):
    write(tmp_path, "# file: lib/a.py\nimport random\ndef sample():\n    return random.random()\n")
    path = save(tmp_path, "import a", "a.sample()")
    assert d9mlint(tmp_path, "a.ipynb").out.startswith("lib/a.py:3:12: unseeded-rng")
    d9mlint(tmp_path, "--fix")
    assert sources_of(path.read_bytes()) == ["import random\n\nimport a", f"{SEED}\na.sample()"]


def test_suppressions_work_in_cells(tmp_path):
    save(tmp_path, "import os, random", f"{DRAW}  # d9mlint: ignore[unseeded-rng]", "print(os.listdir()[0])")
    assert places(tmp_path) == [(3, 1, 7, "unsorted-listing")]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["import random", f"%%time\n{DRAW}"], ["import random", f"%%time\n{SEED}\n{DRAW}"]),
        (["import random", "!pip install a", DRAW], ["import random", "!pip install a", f"{SEED}\n{DRAW}"]),
        (["import random", f"%time {DRAW}"], ["import random", f"{SEED}\n%time {DRAW}"]),
        (["import random", f"%%time\n {DRAW}"], ["import random", f"%%time\n {INDENTED.format(' ')}\n {DRAW}"]),
        (["import random", f"  {DRAW}"], ["import random", f"  {INDENTED.format('  ')}\n  {DRAW}"]),
        (
            ["import random", f"#| echo: false\n# Go.\n{DRAW}"],
            ["import random", f"#| echo: false\n{SEED}\n\n# Go.\n{DRAW}"],
        ),
        (["import random\nN = 1", DRAW], [f"import random\nN = 1\n{SEED}", DRAW]),
        (["import random", DRAW, "x = 1\nrandom.seed(0)"], ["import random", f"random.seed(0)\n{DRAW}", "x = 1"]),
        (["import random", DRAW, "random.seed(0)"], ["import random", f"random.seed(0)\n{DRAW}", ""]),
        (["import random\nimport time", "random.seed(time.time())", DRAW], ["import random", SEED, DRAW]),
        (["import random\r\nN = 1", DRAW], ["import random\r\nN = 1\r\n" + SEED.replace("\n", "\r\n"), DRAW]),
    ],
)
def test_where_a_fix_goes(tmp_path, before, after):
    path = save(tmp_path, *before)
    assert d9mlint(tmp_path, "--fix").status == 0
    assert sources_of(path.read_bytes()) == after


@pytest.mark.parametrize(
    "form",
    [
        lambda *cells: notebook(*cells),
        lambda *cells: notebook(*cells, indent="\t", ensure_ascii=True).replace("<", "\\u003C").rstrip(),
        lambda *cells: notebook(*cells, indent=None, separators=(",", ":")),
        lambda *cells: notebook(*cells, indent=None),
        lambda *cells: notebook(*cells, as_lines=False).replace("/", "\\/"),
        lambda *cells: "\ufeff" + notebook(*cells).replace("\n", "\r\n").replace("5\r", "5e0\r"),
    ],
    ids=["jupyter", "escaped", "compact", "one line", "one string", "windows"],
)
def test_a_fix_keeps_every_other_byte(tmp_path, form):
    listing = "print('<é😀/\"', {}[0])\n"
    path = tmp_path / "a.ipynb"
    path.write_bytes(form("## é", "import os, random", listing.format("os.listdir()"), DRAW).encode())
    assert d9mlint(tmp_path, "--fix").status == 0
    fixed = f"{SEED}\n" + listing.format("sorted(os.listdir())")
    assert path.read_bytes() == form("## é", "import os, random", fixed, DRAW).encode()


def test_a_diff_applies_to_the_notebook(tmp_path):
    path = save(tmp_path, "import random", DRAW)
    subprocess.run(["git", "apply"], cwd=tmp_path, input=d9mlint(tmp_path, "--diff").out.encode(), check=True)
    assert sources_of(path.read_bytes()) == ["import random", f"{SEED}\n{DRAW}"]


def test_json_edits_name_their_cell(tmp_path):
    save(tmp_path, "import random\nN = 1", DRAW)
    (found,) = json.loads(d9mlint(tmp_path, "--output-format", "json").out)
    end = {"row": 2, "column": 6}
    assert found["fix"]["edits"] == [{"cell": 1, "content": f"\n{SEED}", "location": end, "end_location": end}]


def test_the_cells_around_a_broken_one_are_checked_and_fixed(tmp_path):
    broken = ["x = '''(", "if x:\n  1\n 2"]
    quiet = "print(os.listdir()[0])  # d9mlint: ignore[unsorted-listing]"
    path = save(tmp_path, "import os, random", *broken, DRAW, quiet)
    status, out, err = d9mlint(tmp_path, "--fix")
    assert (status, "(1 fixed, 0 left)" in out) == (2, True)
    assert err.startswith("error: a.ipynb:cell 2:1:5: syntax error") and err.endswith("without cells 2, 3\n")
    assert sources_of(path.read_bytes()) == ["import os, random", *broken, f"{SEED}\n{DRAW}", quiet]


def test_a_cell_may_be_tagged_as_broken_and_may_have_seeded(tmp_path):
    for broken, found in ("x = (", [(3, 1, 7, "unseeded-rng")]), ("random.seed(0); x = (", []):
        path = save(tmp_path, "import random", broken, DRAW)
        path.write_bytes(path.read_bytes().replace(b'"source": "kept"', b'"tags": ["raises-exception"]'))
        assert places(tmp_path) == found


def test_a_baseline_keeps_the_findings_of_a_broken_cell(tmp_path):
    for cell, status in (DRAW, 0), (f"{DRAW}(", 2):
        save(tmp_path, "import random", cell)
        result = d9mlint(tmp_path, "--baseline", "known.json", "--write-baseline")
        assert result[:2] == (status, "Wrote 1 problem to known.json.\n")


@pytest.mark.parametrize("use", ["%timeit time.sleep(0)", "%%bash -s {time.time()}\nls", "!echo {time.time()}"])
def test_an_import_that_only_a_magic_still_uses_is_kept(tmp_path, use):
    path = save(tmp_path, "import random\nimport time", "random.seed(time.time())", DRAW, use)
    assert d9mlint(tmp_path, "--fix").status == 0
    assert sources_of(path.read_bytes()) == ["import random\nimport time", SEED, DRAW, use]


def test_an_edit_that_breaks_a_cell_is_refused(tmp_path):
    file = read_source(save(tmp_path, "x = 1"))
    with pytest.raises(InputError, match="would break a cell"):
        file.edited([Splice(*file.span(file.tree.body[0]), "x = (")])


BAD = {
    "a.ipynb:cell 2:2:7: syntax error": notebook("x = 1", "!ls\ndef f(:").encode(),
    "a.ipynb:cell 1:1:5: syntax error: '(' was never closed": notebook("x = (", "1)").encode(),
    "a.ipynb:cell 2:1:1: syntax error: unterminated string literal (detected at line 1)": notebook("x", "'").encode(),
    "a.ipynb:cell 1:1:1: syntax error: this looks like Python 2": notebook("print 'a'").encode(),
    "a.ipynb:1:11: not a notebook: not valid JSON": b'{"cells": ',
    "a.ipynb:2:1: not a notebook: it has a merge conflict": b"{\n<<<<<<< HEAD\n",
    "a.ipynb:1:1: not a notebook: it is a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "a.ipynb: not a notebook: it has no list of `cells`": b"[]",
    "a.ipynb: not a notebook: cell 1 is not an object": b'{"cells": [1]}',
    "a.ipynb: not a notebook: the source of cell 1": b'{"cells": [{"cell_type": "code", "source": [1]}]}',
    "a.ipynb: not checked: the notebook is in format 3": b'{"worksheets": [], "nbformat": 3}',
    "a.ipynb:1: wrong encoding: the file is in UTF-16": notebook("x = 1").encode("utf-16"),
    "a.ipynb:1: wrong encoding: byte 0xe9": notebook("x = 1", indent=None).encode("latin-1"),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_notebook_gets_its_cause(tmp_path, message):
    (tmp_path / "a.ipynb").write_bytes(BAD[message])
    result = d9mlint(tmp_path, "--fix")
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert result.err.startswith(f"error: {message}")
    assert (tmp_path / "a.ipynb").read_bytes() == BAD[message]
