"""What was there before `verify` is still there after it, wherever the runs have put it."""

import sys
import zipfile

import pytest
from harness import d9mlint, write

from d9mlint.verify import workspace

OLD = "from another day\n"
DRAW = "\nimport random\nprint(random.random())"


def fix(project, source, redirect=""):
    """The shell hides the script from the first round, whose files the second one then supersedes."""
    write(project.folder, source + DRAW)
    result = d9mlint(project.folder, "verify", "--fix", "--", "sh", "-c", f"{sys.executable} main.py {redirect}")
    assert "round 2: running" in result.err, result


def texts(folder):
    return "".join(
        each.read_text() for each in folder.glob("**/[!.]*") if each.is_file() and ".d9mlint_" not in str(each)
    )


@pytest.fixture
def store(project, monkeypatch):
    """A folder behind a link, with too many files to list."""
    monkeypatch.setattr(workspace, "_MOST_BEHIND_A_LINK", 1)
    (folder := project.folder.parent / "store").mkdir()
    (folder / "old").write_text(OLD)
    (folder / "other").touch()
    (project.folder / "big").symlink_to(folder)
    return folder


def test_a_log_that_a_shell_appends_to(project, store):
    fix(project, "", ">> big/old")
    assert (store / "old").read_text().startswith(OLD)


def test_a_log_behind_a_link_in_a_new_folder(project):
    (old := project.folder.parent / "old").write_text(OLD)
    source = "import logging, os\nos.mkdir('run')\n"
    source += "for at in range(20): os.symlink('../..', f'run/{at}'); logging.FileHandler(f'run/{at}/old')\n"
    source += "logging.basicConfig(filename='run/0/old')\nlogging.error('loss 1')"
    fix(project, source)
    assert old.read_text().startswith(OLD)


@pytest.mark.parametrize("folder", ["", "big/"])
@pytest.mark.parametrize(
    "source",
    [
        "logging.root.addHandler(logging.handlers.RotatingFileHandler(old, maxBytes=30, backupCount=3))\n"
        "logging.error('loss 1'), logging.error('then comes a line that is too long')",
        "open(f'{old}.{os.getpid()}', 'w').write(open(old).read() + 'archived')\nopen(old, 'w')",
    ],
)
def test_a_log_that_is_rotated_or_archived(project, store, source, folder):
    (project.folder / "old").write_text(OLD)
    fix(project, f"import logging.handlers, os\nold = '{folder}old'\n{source}")
    assert OLD in texts(project.folder / folder)


@pytest.mark.parametrize(
    ("inbox", "remove"),
    [("inbox", "os.remove(job)"), ("../inbox", "os.remove(job)"), ("../inbox", "shutil.rmtree(job[:-4])")],
)
def test_inputs_that_each_run_consumes_into_one_file(project, inbox, remove):
    for number in range(8):
        (project.folder / inbox / str(number)).mkdir(parents=True)
        (project.folder / inbox / f"{number}/job").write_text(f"<{number}>")
    project.difference(f"""
        import glob, os, shutil
        job = min(glob.glob("{inbox}/*/job"))
        open("archive", "a").write(open(job).read())
        {remove}
    """)
    left = texts(project.folder.parent)
    assert [left.count(f"<{number}>") for number in range(8)] == [1] * 8


def test_a_link_to_the_latest_run_leads_to_the_one_that_stays(project):
    (project.folder / "latest").symlink_to("main.py")
    project.identical("""
        import os, uuid
        open(name := uuid.uuid4().hex, "w").write("score 1")
        os.remove("latest")
        os.symlink(name, "latest")
    """)
    assert (project.folder / "latest").read_text() == "score 1"


def test_a_link_gets_its_target_back_when_no_run_stays(tmp_path):
    (root := tmp_path / "project").mkdir()
    (root / "old").write_text(OLD)
    (latest := root / "latest").symlink_to("old")
    with workspace.Workspace(root, tmp_path):
        latest.unlink()
        latest.symlink_to("gone")
    assert latest.read_text() == OLD


def test_a_namesake_in_a_temporary_folder_keeps_no_files(project):
    (project.folder / "settings").write_text(OLD)
    project.identical("""
        import os, shutil, tempfile
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copy("settings", scratch)
        print("pid", os.getpid(), "score 1", file=open("log", "w"))
    """)
    assert sorted(each.name for each in project.folder.glob("[!.]*")) == ["log", "main.py", "settings"]


@pytest.mark.parametrize("pack", ["cat old old > backup/old", f"{sys.executable} -m zipfile -c backup/old old"])
def test_a_backup_that_another_process_makes(project, pack):
    (project.folder / "old").write_text(OLD)
    fix(project, f"import os\nos.makedirs('backup', exist_ok=True)\nos.system({pack!r})\nopen('old', 'w').write('new')")
    backup = project.folder / "backup/old"
    assert OLD in (zipfile.Path(backup, "old") if "zipfile" in pack else backup).read_text()


@pytest.mark.parametrize("back_up", ["shutil.copy", "os.replace"])
def test_a_backup_that_takes_the_place_of_the_last_one(project, back_up):
    (project.folder / "model").write_text(OLD)
    (project.folder / "model.bak").write_text("older still")
    source = f"import os, shutil\n{back_up}('model', 'model.bak')\nopen('model', 'w').write('new')"
    for _ in range(2):
        project.run(source)
        assert {each.name: each.read_text() for each in project.folder.glob("model*")} == {
            "model": "new",
            "model.bak": "new",
            "model.bak.d9mlint-2": OLD,
        }


def test_a_folder_that_each_run_sets_aside_in_place_of_the_last(project):
    (project.folder / "out").mkdir()
    (project.folder / "out/model").write_text(OLD)
    source = "import os, shutil\nshutil.rmtree('old', ignore_errors=True)\nos.rename('out', 'old')\n"
    project.run(source + "os.mkdir('out')\nopen('out/model', 'w').write('new')")
    assert texts(project.folder).count(OLD) == 1


def test_an_older_file_that_each_run_moves_on_is_there_once(project):
    (project.folder / "0.job").write_text(OLD)
    project.run("import glob, os\n[job] = glob.glob('*.job')\nos.rename(job, f'{int(job[:-4]) + 1}.job')")
    assert texts(project.folder).count(OLD) == 1
