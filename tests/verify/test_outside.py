"""Results outside the project are compared, and what others write there is not."""

import pytest

RESULT = "import logging, os, sys\nprint('saved')\ntext = {}\n"
DRAWN, FIXED = RESULT.format("os.urandom(8).hex()"), RESULT.format("'1'")
BY_A_SHELL = "os.system(f'echo {text} > \"{out}/score\"')"


@pytest.fixture
def out(project):
    (folder := project.folder.parent / "out").mkdir()
    return folder


@pytest.mark.parametrize(
    "save",
    [
        BY_A_SHELL,
        "logging.root.addHandler(logging.FileHandler(out + '/score', delay=True))\nlogging.error(text)",
        "import safetensors.numpy as st\nst.save_file({}, out + '/score', {'text': text})",
    ],
)
def test_whichever_code_saves_it(project, out, save):
    if "safetensors" in save:
        pytest.importorskip("safetensors")
    source = f"out = '../out'\n{save}"
    assert "outside" in project.identical(FIXED + source)["compared"]
    assert project.difference(DRAWN + source)["file"] == str(out / "score")


@pytest.mark.parametrize(
    ("find", "argument"),
    [
        ("out = sys.argv[1][6:]", "--out={}"),
        ("out = os.environ['RESULTS']", ""),
        ("out = open('settings.yaml').read().split()[1]", ""),
        ("import json\nout = json.load(open('settings.json'))['out']", ""),
        ("out = os.path.dirname(f'../out/score{1}')", ""),
        ("os.makedirs(out := os.getcwd()[:-7] + 'out', exist_ok=True)", ""),
        ("out = os.getcwd()[:-7] + 'out'\nif not os.path.exists(out := out + '2'):\n    os.mkdir(out)", ""),
    ],
)
def test_wherever_the_program_gets_the_folder(project, out, monkeypatch, find, argument):
    monkeypatch.setenv("RESULTS", str(out))
    (project.folder / "settings.json").write_text(f'{{"out": "{out}", "use_cache": true}}')
    (project.folder / "settings.yaml").write_text(f"out: {out}\n")
    found = project.difference(f"{DRAWN}{find}\n{BY_A_SHELL}", command=["main.py", argument.format(out)])
    assert found["file"].endswith("/score")


def test_a_folder_with_a_space_in_its_name(project, out):
    (out := out / "my runs").mkdir()
    found = project.difference(f"{DRAWN}out = sys.argv[1]\n{BY_A_SHELL}", command=["main.py", str(out)])
    assert found["file"] == str(out / "score")


@pytest.mark.parametrize(
    ("named", "written"),
    [
        ("out = '../out'", "other-job"),
        ("out = '../out'", ".locks"),
        ("cache = out = '../out'", ""),
        ("out = '../'", ""),
    ],
)
def test_what_another_job_or_a_cache_holds_does_not_count(project, out, named, written):
    (out / written).mkdir(exist_ok=True)
    verdict = project.identical(f"{DRAWN}{named}\nout += os.sep + '{written}'\n{BY_A_SHELL}")
    assert verdict["compared"] == ["stdout"]


def test_a_file_that_a_shell_appends_to_is_named(project, out):
    (out / "log").write_text("from another day\n")
    verdict = project.identical(FIXED + "os.system(f'echo {text} >> ../out/log')")
    assert verdict["notes"] == [f"Written outside the project, and compared only with `--output`: `{out / 'log'}`."]


def test_a_file_of_one_run_does_not_hide_the_others(project, out):
    found = project.difference("""
        import os
        print("saved")
        os.mkdir(folder := f"../out/{len(os.listdir('../out'))}")
        open(folder + "/score", "wb").write(os.urandom(8))
        if folder.endswith("0"):
            open(folder + "/first", "w")
    """)
    assert found["file"] == str(out / "0/score")


@pytest.mark.parametrize("words", ["'Warning:', out, 'is not empty.'", "'Warning: it is not empty.'"])
def test_a_warning_that_the_folder_is_in_use(project, out, words):
    """As Lightning's checkpoints do, each file takes a new name, and one holds the name of another."""
    verdict = project.verdict(f"""
        import os
        if count := len(os.listdir(out := os.path.abspath("../out"))):
            print({words})
        open(best := f"{{out}}/best-v{{count}}", "w").write("1")
        open(f"{{out}}/last-v{{count}}", "w").write(best)
        print("score 1 in", best)
    """)
    assert verdict["verdict"] == ("identical" if "out" in words else "different")


def test_runs_that_save_other_numbers_of_files(project, out):
    source = "for _ in range(len(os.listdir('../out')) + 1):\n    open('../out/' + os.urandom(8).hex(), 'w')"
    assert project.difference(FIXED + source)["stage"] == "file"


def test_a_score_in_a_name_is_data(project, out):
    source = "count = len(os.listdir('../out'))\nopen(f'../out/model-{count}-0.{int(text, 16)}', 'w').write('weights')"
    assert "outside" in project.identical(FIXED + source)["compared"]
    assert project.difference(DRAWN + source)["file"].startswith(str(out / "model-2-0."))


def test_a_program_that_moves_to_its_folder(project, out):
    found = project.difference(f"{DRAWN}os.chdir('../out')\nout = '.'\n{BY_A_SHELL}")
    assert found["file"] == str(out / "score")


@pytest.mark.parametrize("ledger", ["older.csv", "../out/new.csv"])
@pytest.mark.parametrize(
    "add",
    [
        "rows = open(ledger).read() if os.path.exists(ledger) else 'name\\n'\nopen(ledger, 'w').write(rows + row)",
        "with open(ledger, 'a') as file:\n    file.write(row if file.tell() else 'name\\n' + row)",
    ],
)
def test_of_a_ledger_only_the_new_rows_count(project, out, ledger, add):
    (project.folder / "older.csv").write_text("name\nfrom another day\n")
    source = f"ledger, row = {ledger!r}, text.translate(dict(zip(b'0123456789', 'ghijklmnop'))) + '\\n'\n{add}"
    project.identical(FIXED + source)
    (out / "new.csv").unlink(missing_ok=True)
    assert project.difference(DRAWN + source)["file"].endswith(ledger.lstrip("."))
