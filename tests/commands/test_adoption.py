"""Baselines, statistics, ignores and suppressions, and hints for a wrong name."""

import json

import pytest
from harness import assert_findings, d9mlint, findings, fix, write
from notebooks import notebook

OLD = """\
import os, random
def load():
    return os.listdir('a')[0]
print(load(), random.random())
"""
USE = ("--baseline", "known.json")


def entries(folder):
    return [(entry["file"], entry["rule"]) for entry in json.loads((folder / "known.json").read_text())["findings"]]


@pytest.fixture
def adopted(tmp_path):
    write(tmp_path, f"{OLD}# file: pyproject.toml\n")
    assert d9mlint(tmp_path, *USE, "--write-baseline") == (0, "Wrote 2 problems to known.json.\n", "")
    return tmp_path


def test_a_baseline_survives_moved_and_reformatted_lines(adopted):
    moved = 'import os\nimport random\n\nprint(1)\ndef read():\n  return os.listdir(  # Hm.\n"a",\n)[0]\n'
    write(adopted, f"{moved}print(read(), random.random())\n")
    assert d9mlint(adopted, *USE) == (0, "No new nondeterminism found.\nThe baseline hides 2 known problems.\n", "")


@pytest.mark.parametrize("new", ["print(random.gauss(0, 1))", "print(random.random())"])
def test_a_further_draw_from_a_known_stream_is_new(adopted, new):
    write(adopted, f"{OLD}{new}\n")
    assert findings(adopted, *USE) == [("main.py", 5, "unseeded-rng")]
    assert f"`{new[6:].partition('(')[0]}()` draws" in d9mlint(adopted, *USE).out
    assert d9mlint(adopted, *USE, "--write-baseline").out == "Wrote 3 problems to known.json.\n"
    assert findings(adopted, *USE) == []


def test_a_new_draw_is_reported_when_only_its_file_is_named(tmp_path):
    text = "import lib, random\nprint(random.random(), lib.pick())\n# file: lib.py\nimport random\ndef pick():\n"
    write(tmp_path, f"{text}    return 1\n")
    d9mlint(tmp_path, *USE, "--write-baseline")
    write(tmp_path, f"{text}    return random.choice([1, 2])\n")
    assert findings(tmp_path, "lib.py", *USE) == [("lib.py", 3, "unseeded-rng")]


def test_a_further_op_under_a_known_mode_is_new(tmp_path):
    text = "import torch\ntorch.manual_seed(0)\nx = torch.ones(9, device='cuda')\nprint(x.index_add(0, rows, x))\n"
    write(tmp_path, text)
    d9mlint(tmp_path, *USE, "--write-baseline")
    write(tmp_path, f"{text}print(x.scatter_add(0, rows, x))\n")
    assert findings(tmp_path, *USE) == [("main.py", 5, "determinism-off")]


def test_a_baseline_of_the_first_format_hides_the_whole_stream_as_it_did(tmp_path):
    write(tmp_path, "import random\nprint(random.random())\nprint(random.gauss(0, 1))\n# file: other.py\n")
    (tmp_path / "known.json").write_text(
        '{"version": 1, "findings": [{"file": "main.py", "rule": "unseeded-rng", "line": "print(random.random())",'
        ' "code": "random.random()", "subject": "random", "entry": "main.py"}]}'
    )
    hidden = (0, "No new nondeterminism found.\nThe baseline hides 1 known problem.\n", "")
    assert d9mlint(tmp_path, *USE) == hidden
    d9mlint(tmp_path, "other.py", *USE, "--write-baseline")
    assert d9mlint(tmp_path, *USE) == hidden
    d9mlint(tmp_path, *USE, "--write-baseline")
    assert entries(tmp_path) == [("main.py", "unseeded-rng")] * 2


def test_a_comment_covers_its_own_draw_only(tmp_path):
    text = """
        import random
        print(random.choice(["hi", "hello"]))  # d9mlint: ignore[unseeded-rng]
        print(random.sample(range(9), 3))  # finding: unseeded-rng
        """
    assert_findings(tmp_path, text)
    write(tmp_path, text.replace("finding: unseeded-rng", "d9mlint: ignore[unseeded-rng]"))
    assert findings(tmp_path, "--report-unused-suppressions") == []


def test_a_copy_of_a_known_finding_is_new_and_alone_is_fixed(adopted):
    write(adopted, OLD.replace("def load", "def more():\n    return os.listdir('a')[0]\nprint(more())\ndef load"))
    assert findings(adopted, *USE) == [("main.py", 3, "unsorted-listing")]
    assert fix(adopted, *USE) == ["-    return os.listdir('a')[0]", "+    return sorted(os.listdir('a'))[0]"]
    assert findings(adopted, *USE) == []


def test_a_new_script_that_reaches_a_known_draw_is_new(tmp_path):
    library = "# file: lib.py\nimport random\ndef draw():\n    return random.random()\n"
    write(tmp_path, f"import lib\nprint(lib.draw())\n{library}")
    d9mlint(tmp_path, *USE, "--write-baseline")
    write(tmp_path, "# file: other.py\nimport lib\nprint(lib.draw())\n")
    assert "`other.py` never seeds" in d9mlint(tmp_path, *USE).out
    assert len(findings(tmp_path, *USE)) == 1


def test_a_baseline_holds_from_another_folder_and_as_a_setting(adopted):
    write(adopted, "# file: pyproject.toml\ntool.d9mlint.baseline = 'known.json'\n# file: sub/empty.py\n")
    assert d9mlint(adopted / "sub", "..").status == 0
    assert d9mlint(adopted / "sub", "..", "--baseline", "../known.json").status == 0


def test_a_baseline_survives_a_moved_cell(tmp_path):
    (tmp_path / "a.ipynb").write_text(notebook(OLD), encoding="utf-8")
    d9mlint(tmp_path, *USE, "--write-baseline")
    (tmp_path / "a.ipynb").write_text(notebook("## New", "!ls", OLD), encoding="utf-8")
    assert (d9mlint(tmp_path).status, d9mlint(tmp_path, *USE).status) == (1, 0)


def test_writing_keeps_what_was_not_checked_and_drops_what_is_gone(adopted):
    before = entries(adopted)
    write(adopted, "# file: b.py\nimport os\nprint(os.listdir()[0])\n")
    d9mlint(adopted, "b.py", *USE, "--write-baseline")
    d9mlint(adopted, "--select", "late-seed", *USE, "--write-baseline")
    write(adopted, "def f(:\n")
    assert d9mlint(adopted, *USE, "--write-baseline").status == 2
    assert entries(adopted) == [("b.py", "unsorted-listing"), *before]
    write(adopted, OLD.replace("random.random()", "1"))
    (adopted / "b.py").unlink()
    assert "lists 2 problems now gone" in d9mlint(adopted, *USE).out
    d9mlint(adopted, *USE, "--write-baseline")
    assert entries(adopted) == [("main.py", "unsorted-listing")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("print('my script')", "not a d9mlint baseline"),
        ('{"version": 1, "findings": [{"file": 1, "rule": "a"}]}', "not a d9mlint baseline"),
        ("{\n<<<<<<< HEAD\n", "has a merge conflict"),
        ('{"version": 3}', "needs a newer d9mlint"),
    ],
)
def test_a_file_that_is_no_baseline_is_never_overwritten(tmp_path, content, cause):
    write(tmp_path, OLD)
    (tmp_path / "known.json").write_text(content)
    result = d9mlint(tmp_path, *USE, "--write-baseline")
    assert (result.status, cause in result.err) == (2, True)
    assert (tmp_path / "known.json").read_text() == content


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (USE, "known.json: there is no such baseline"),
        (["--write-baseline"], "needs `--baseline FILE`, or the setting `baseline` in pyproject.toml"),
        (["--baseline", "no/known.json", "--write-baseline"], "cannot write: No such file"),
        (["--statistics", "--output-format", "sarif"], "cannot be used with"),
        (["--select", "unseeded_rgn"], "did you mean `unseeded-rng`?"),
        (["rule", "late"], "did you mean `late-seed`?"),
        (["--statistic"], "did you mean `--statistics`?"),
        (["--output-format", "sarf"], "did you mean `sarif`?"),
        (["verfy"], "did you mean `verify`?"),
    ],
)
def test_wrong_usage(tmp_path, arguments, message):
    write(tmp_path, OLD)
    result = d9mlint(tmp_path, *arguments)
    assert (result.status, result.out, message in result.err) == (2, "", True)


@pytest.mark.parametrize(
    ("setting", "comment", "meant"),
    [
        ("per_file_ignores = {}", "", "per-file-ignores"),
        ("per-file-ignores = { a = ['late-sed'] }", "", "late-seed"),
        ("", "# d9mlint: ignore[unsorted-listings]", "unsorted-listing"),
        ("", "# d9mlint: file-ignore[late-seed]", "ignore-file[rule-name]"),
        ("", "# d9mlint: ingore[late-seed]", "ignore[rule-name]"),
    ],
)
def test_did_you_mean(tmp_path, setting, comment, meant):
    write(tmp_path, f"x = 1  {comment}\n# file: pyproject.toml\n[tool.d9mlint]\n{setting}\n")
    assert d9mlint(tmp_path).err.endswith(f"did you mean `{meant}`?\n")


def test_statistics(tmp_path):
    write(tmp_path, f"{OLD}print(os.listdir('b')[1])\n")
    assert d9mlint(tmp_path, "--statistics") == (
        1,
        "2\tunsorted-listing\t[*] 2 fixable\n1\tunseeded-rng    \t[*] 1 fixable\n"
        "Found 3 problems.\n[*] 3 fixable with `--fix`.\n",
        "",
    )
    rows = json.loads(d9mlint(tmp_path, "--statistics", "--output-format", "json").out)
    assert [(row["code"], row["count"], row["fixable"]) for row in rows] == [
        ("unsorted-listing", 2, True),
        ("unseeded-rng", 1, True),
    ]


@pytest.mark.parametrize(
    ("table", "left"),
    [
        ("'plots' = ['unsorted-listing']", ["main.py", "main.py", "plots/deep/a.py"]),
        ("'plots/**/a.py' = ['ALL'], 'm*.py' = ['unseeded-rng']", ["main.py"]),
        ("'!plots/*' = ['ALL']", ["plots/deep/a.py", "plots/deep/a.py"]),
    ],
)
def test_per_file_ignores(tmp_path, table, left):
    settings = f"# file: pyproject.toml\ntool.d9mlint.per-file-ignores = {{ {table} }}\n"
    write(tmp_path, f"{OLD}# file: plots/deep/a.py\n{OLD}{settings}")
    assert [name for name, _, _ in findings(tmp_path)] == left


def test_file_level_suppression(tmp_path):
    assert_findings(
        tmp_path,
        f"""{OLD.rstrip()}  # finding: unseeded-rng
# d9mlint: ignore-file[unsorted-listing] The order is the point.
# file: quiet.py
# d9mlint: ignore-file
{OLD}""",
    )
    assert fix(tmp_path) == ["+SEED = 42", "+random.seed(SEED)"]


def test_a_comment_counts_at_the_end_of_a_blocks_header_but_not_in_its_body(tmp_path):
    assert_findings(
        tmp_path,
        """
        import os
        with open(
            os.listdir()[0]
        ) as f:  # d9mlint: ignore[unsorted-listing]
            # Read it.
            print(f.read())
        with open(os.listdir()[0]) as f:  # finding: unsorted-listing
            # d9mlint: ignore[unsorted-listing]
            print(f.read())  # d9mlint: ignore[unsorted-listing]
        """,
    )


def test_unused_suppressions(tmp_path):
    expected = write(
        tmp_path,
        """
        # d9mlint: ignore-file[worker-rng]  # finding: unused-suppression
        # d9mlint: ignore-file[unseeded-rng]
        import os, random
        print(random.random(), os.listdir()[0])  # d9mlint: ignore[unsorted-listing]
        print('é', sorted(os.listdir()))  # d9mlint: ignore[unsorted-listing]  # finding: unused-suppression
        print(os.listdir()[0])  # d9mlint: ignore[unsorted-listing, late-seed]  # finding: unused-suppression
        print(1)  # d9mlint: ignore[entropy-seed]
        # file: pyproject.toml
        tool.d9mlint.ignore = ["entropy-seed"]
        tool.d9mlint.per-file-ignores = { "old.py" = ["ALL"] }
        # file: old.py
        print(1)  # d9mlint: ignore[late-seed]
        """,
    )
    assert findings(tmp_path) == []
    for _ in ("cold", "cached"):
        assert findings(tmp_path, "--report-unused-suppressions") == expected
    out = d9mlint(tmp_path, "--report-unused-suppressions").out
    assert "main.py:5:35: unused-suppression This line has no `unsorted-listing` finding to suppress" in out
    assert "Remove `late-seed` from the comment" in out
    assert d9mlint(tmp_path, "rule", "unused-suppression").status == 0


GPU = "import torch\ntorch.manual_seed(0)\ntorch.nn.Conv2d(1, 1, 1).cuda()(0).backward()\n"
TABLE = 'library = "a"\nmodules = ["a"]\n[[call]]\nnames = ["a.f"]\nbasis = "docs"\ndraws = "numpy"\n'


@pytest.mark.parametrize(
    ("code", "setting", "without", "under"),
    [
        (GPU, "device = 'cpu'", 1, 0),
        (GPU.replace(".cuda()", ""), "device = 'cuda'", 0, 1),
        ("import random\ndef go():\n    print(random.random())\n", "entry-points = ['main:go']", 0, 1),
        ("import a\nprint(a.f())\n", "extend-libraries = ['a.toml']", 0, 1),
    ],
)
def test_a_setting_changes_what_is_found(tmp_path, code, setting, without, under):
    write(tmp_path, f"{code}# file: a.toml\n{TABLE}")
    assert len(findings(tmp_path)) == without
    write(tmp_path, f"# file: pyproject.toml\ntool.d9mlint.{setting}\n")
    assert len(findings(tmp_path)) == under


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        ("plain-fixes = false", "+d9m.enable()"),
        ("plain-fixes = true", "+torch.use_deterministic_algorithms(True)"),
        ("plain-fixes = true\ntarget-versions.torch = '1.6'", "+torch.backends.cudnn.deterministic = True"),
    ],
)
def test_a_setting_changes_the_fix(tmp_path, settings, line):
    write(tmp_path, f"{GPU}# file: pyproject.toml\n[tool.d9mlint]\n{settings}\n")
    assert line in fix(tmp_path)


def test_no_cache_leaves_nothing_behind(tmp_path):
    write(tmp_path, OLD)
    d9mlint(tmp_path, "--no-cache")
    write(tmp_path, "# file: pyproject.toml\ntool.d9mlint.no-cache = true\n")
    assert d9mlint(tmp_path).status == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["main.py", "pyproject.toml"]


@pytest.mark.parametrize(("ending", "rule"), [("", "unseeded-rng"), ("random.seed(0)", "late-seed")])
@pytest.mark.parametrize("how", ["exclude = ['{}']", "per-file-ignores = {{ '{}' = ['ALL'] }}"])
def test_a_missing_seed_is_ignored_with_its_script_but_not_with_its_first_draw(tmp_path, ending, rule, how):
    script = f"import random, lib\nprint(lib.draw())\nprint(random.random())\n{ending}\n"
    write(tmp_path, f"{script}# file: lib.py\nimport random\ndef draw():\n    return random.random()\n")
    write(tmp_path, f"# file: pyproject.toml\ntool.d9mlint.{how.format('main.py')}\n")
    assert (findings(tmp_path), fix(tmp_path)) == ([], [])
    write(tmp_path, f"# file: pyproject.toml\ntool.d9mlint.{how.format('lib.py')}\n")
    assert findings(tmp_path) == [("main.py", 3, rule)]
    fix(tmp_path)
    assert (tmp_path / "main.py").read_text().splitlines()[1].startswith(("SEED =", "random.seed("))
