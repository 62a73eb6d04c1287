"""SARIF and GitHub annotations, and text that stays text in every format."""

import json
import os
import re
import subprocess
import sys
from urllib.parse import unquote

import pytest
from harness import d9mlint, findings, write
from notebooks import notebook

FLAKY = "import random\nprint('😀', random.random())\n"
ODD_NAME = "a\n::error::b,c%0A\x1b[2J\u202e{0}[d](e) #é.py"
any_name = pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids these characters in a name")


def sarif(folder):
    document = json.loads(d9mlint(folder, "--output-format", "sarif").out)
    assert document["version"] == "2.1.0"
    (run,) = document["runs"]
    return run


def span(text, region):
    starts = [0, *(found.end() for found in re.finditer(r"\r\n?|\n", text))]
    return slice(*(starts[region[f"{end}Line"] - 1] + region[f"{end}Column"] - 1 for end in ("start", "end")))


@pytest.mark.parametrize(
    ("name", "text", "start"),
    [
        ("a b.py", "from numpy.random import rand\r\nprint('😀', rand())", "`rand()` draws"),
        ("a.ipynb", notebook("## Title", "from numpy.random import rand", "print('😀', rand())"), "Cell 3, line 1: `"),
    ],
    ids=["script", "notebook"],
)
def test_sarif_points_at_the_code_and_its_fix_is_that_of_the_command(tmp_path, name, text, start):
    (tmp_path / name).write_bytes(text.encode())
    run = sarif(tmp_path)
    (result,) = run["results"]
    assert run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == result["ruleId"] == "unseeded-rng"
    assert result["message"]["text"].startswith(start)
    place = result["locations"][0]["physicalLocation"]
    assert unquote(place["artifactLocation"]["uri"]) == name
    assert run["originalUriBaseIds"][place["artifactLocation"]["uriBaseId"]]["uri"] == f"{tmp_path.as_uri()}/"
    assert text[span(text, place["region"])] == "rand()"
    (change,) = result["fixes"][0]["artifactChanges"]
    fixed = list(text)
    for replacement in reversed(change["replacements"]):
        fixed[span(text, replacement["deletedRegion"])] = replacement["insertedContent"]["text"]
    assert d9mlint(tmp_path, "--fix").status == 0
    assert "".join(fixed).encode() == (tmp_path / name).read_bytes()
    assert sarif(tmp_path)["results"] == []


def test_paths_in_ci_start_from_the_top_of_the_repository(tmp_path):
    write(tmp_path, f"# file: .git/HEAD\n# file: part/pyproject.toml\n# file: part/a.py\n{FLAKY}")
    assert ",file=part/a.py," in d9mlint(tmp_path / "part", "--output-format", "github").out
    (result,) = sarif(tmp_path / "part")["results"]
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "part/a.py"


def test_a_file_that_was_not_checked_shows_in_ci(tmp_path):
    write(tmp_path, "def f(:\n")
    (invocation,) = sarif(tmp_path)["invocations"]
    assert invocation["executionSuccessful"] is False
    assert invocation["toolExecutionNotifications"][0]["message"]["text"].startswith("main.py:1:7: syntax error")
    assert d9mlint(tmp_path, "--output-format", "github").out.startswith(
        "::error title=d9mlint,file=main.py,line=1,col=7::main.py:1:7: syntax"
    )


def test_github_annotations(tmp_path):
    write(tmp_path, f"{FLAKY}import os\nprint(os.listdir(\n)[0])\n")
    status, out, _ = d9mlint(tmp_path, "--output-format", "github")
    first, second = out.splitlines()
    assert (status, first) == (
        1,
        "::error title=d9mlint (unseeded-rng),file=main.py,line=2,endLine=2,col=12,endColumn=27::main.py:2:12: "
        "unseeded-rng `random.random()` draws from Python's `random`, which `main.py` never seeds"
        "%0Ahelp: Call `random.seed(seed)` once, at the start of `main.py`",
    )
    assert second.startswith("::error title=d9mlint (unsorted-listing),file=main.py,line=4,endLine=5::")


@pytest.fixture
def odd(tmp_path):
    (tmp_path / ODD_NAME).write_text(FLAKY.replace("😀", "\x1b]0;title\x07\x9b\u2028\u2066"), encoding="utf-8")
    (tmp_path / f"bad {ODD_NAME}").write_text("(")
    return tmp_path


@any_name
@pytest.mark.parametrize("output_format", ["full", "concise", "json", "github", "sarif"])
def test_no_control_character_gets_out(odd, output_format):
    _, out, err = d9mlint(odd, "--output-format", output_format)
    assert "unseeded-rng" in out
    assert (out + err).replace("\n", "").isprintable()
    assert err.count("\n") == 1
    assert len(re.findall(r"^\s*::", out + err, re.MULTILINE)) == 2 * (output_format == "github")


@any_name
def test_an_odd_name_is_kept_where_a_program_reads_it(odd):
    (found,) = json.loads(d9mlint(odd, "--output-format", "json").out)
    assert found["filename"] == str(odd / ODD_NAME)
    (result,) = sarif(odd)["results"]
    uri = result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]
    assert re.fullmatch(r"[\w%.]+", uri, re.ASCII) and unquote(uri) == ODD_NAME
    assert r"{{0}}\[d\](e)" in result["message"]["text"]
    assert ",file=a%0A%3A%3Aerror%3A%3Ab%2Cc%250A" in d9mlint(odd, "--output-format", "github").out
    subprocess.run(["git", "apply"], cwd=odd, input=d9mlint(odd, "--diff").out.encode(), check=True)
    assert "seed" in (odd / ODD_NAME).read_text(encoding="utf-8")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse a name that is not Unicode")
def test_a_name_that_is_not_utf_8(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9.py")).write_text(FLAKY, encoding="utf-8")
    assert d9mlint(tmp_path).out.startswith("caf?.py:2:12")
    assert sarif(tmp_path)["results"][0]["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "caf%E9.py"
    d9mlint(tmp_path, "--baseline", "b.json", "--write-baseline")
    assert d9mlint(tmp_path, "--baseline", "b.json").status == 0


def test_a_very_long_line_is_cut_around_the_finding(tmp_path):
    write(tmp_path, f"import random\nprint({'1, ' * 500}random.random(){', 1' * 500})\n")
    line, marks = d9mlint(tmp_path).out.splitlines()[2:4]
    assert len(line) < 300
    assert line[marks.index("^") : len(marks)] == "random.random()"


def test_an_annotation_names_its_file_whatever_the_locale(tmp_path):
    (tmp_path / "模型.py").write_text(FLAKY, encoding="utf-8")
    command = [sys.executable, "-m", "d9mlint", "--output-format", "github"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert ",file=模型.py," in done.stdout.decode()


def test_a_syntax_error_has_a_location(tmp_path):
    write(tmp_path, "# file: a/b.py\nx = 1\ny = = 2\n")
    (problem,) = sarif(tmp_path)["invocations"][0]["toolExecutionNotifications"]
    place = problem["locations"][0]["physicalLocation"]
    assert (place["artifactLocation"]["uri"], place["region"]) == ("a/b.py", {"startLine": 2, "startColumn": 5})
    assert d9mlint(tmp_path, "--output-format", "github").out.startswith(
        "::error title=d9mlint,file=a/b.py,line=2,col=5::"
    )


def test_fingerprints_tell_findings_apart_and_outlast_a_move(tmp_path):
    def prints(text):
        write(tmp_path, text)
        return [result["partialFingerprints"] for result in sarif(tmp_path)["results"]]

    text = "import random\n" + "print(random.Random().random())\n" * 2
    first, second = prints(text)
    assert first != second
    assert prints(f"import os\n\n{text.replace('Random()', 'Random( )')}") == [first, second]


@any_name
@pytest.mark.parametrize(
    "flags", [[], ["--output-format", "concise"], ["--diff"], ["--fix"], ["--output-format", "json"]]
)
def test_a_file_s_name_starts_no_workflow_command(tmp_path, flags):
    (tmp_path / "::notice::x.py").write_text(FLAKY, encoding="utf-8")
    (tmp_path / " ::error::y.py").write_text("= =")
    result = d9mlint(tmp_path, *flags)
    assert "::error::y.py" in result.err
    assert not re.search(r"^\s*::", result.out + result.err, re.MULTILINE)


@any_name
def test_a_script_with_no_suffix_is_found_as_the_hook_finds_it(tmp_path):
    for name, first_line, mode in (("train", "python3", 0o755), ("notes", "python3", 0o644), ("launch", "bash", 0o755)):
        (tmp_path / name).write_text(f"#!/usr/bin/env {first_line}\n{FLAKY}", encoding="utf-8")
        (tmp_path / name).chmod(mode)
    assert findings(tmp_path) == findings(tmp_path, "train") == [("train", 3, "unseeded-rng")]
