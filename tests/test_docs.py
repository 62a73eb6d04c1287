"""The examples in the README and in docs/ work as written, and the links lead somewhere."""

import argparse
import multiprocessing
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from harness import ROOT, d9mlint, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def blocks(page, *kinds):
    return [text for kind, text in FENCED.findall(page.read_text(encoding="utf-8")) if kind in kinds]


def examples(*kinds):
    return [pytest.param(text, id=f"{page.stem}-{n}") for page in PAGES for n, text in enumerate(blocks(page, *kinds))]


def run_page(page):
    """A page's `python` blocks are one program, which runs in an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        script = Path("train.py").resolve()
        script.write_text("\n".join(blocks(page, "python")), encoding="utf-8")
        exec(compile(script.read_bytes(), script, "exec"), {"__name__": "__main__"})


def run_pages():
    """Each in a process of its own, since `enable()` lasts. A fork saves importing the frameworks again."""
    import keras  # noqa: F401
    import lightning  # noqa: F401

    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    for page in PAGES:
        if blocks(page, "python"):
            process = context.Process(target=run_page, args=[page])
            process.start()
            process.join()
            print(f"\n{page.name} exits with {process.exitcode}", flush=True)


def test_the_python_examples_run():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, timeout=600)
    statuses = dict(re.findall(r"^(\S+) exits with (\S+)$", done.stdout, re.M))
    assert {"guard.md", "ops.md", "resume.md"} <= statuses.keys(), done.stderr
    assert set(statuses.values()) == {"0"}, f"{statuses}\n{done.stderr}"


@pytest.mark.parametrize("text", examples("py"))
def test_an_example_that_cannot_run_here_compiles(text):
    compile(text, "example", "exec")


@pytest.mark.parametrize("text", examples("toml"))
def test_settings_and_tables_are_accepted(tmp_path, text):
    is_table = "[tool." not in text
    settings = '[tool.d9mlint]\nextend-libraries = ["table.toml"]\n' if is_table else text
    write(tmp_path, f"# file: train.py\nprint(1)\n# file: pyproject.toml\n{settings}")
    table = text if is_table else 'library = "acme"\nmodules = ["acme"]\n'
    for name in re.findall(r'"([\w/-]+\.toml)"', settings):
        write(tmp_path, f"# file: {name}\n{table}")
    result = d9mlint(tmp_path)
    assert (result.status, result.err) == (0, "")


class Parsed(Exception):
    pass


COMMANDS = [line for page in PAGES for text in blocks(page, "sh") for line in re.findall(r"^d9mlint .*", text, re.M)]


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_line_is_understood(tmp_path, monkeypatch, line):
    def stopping(parse):
        def parse_and_stop(*arguments):
            parse(*arguments)
            raise Parsed

        return parse_and_stop

    for name in "parse_args", "parse_intermixed_args":
        monkeypatch.setattr(argparse.ArgumentParser, name, stopping(getattr(argparse.ArgumentParser, name)))
    with pytest.raises(Parsed):
        d9mlint(tmp_path, *shlex.split(re.split(r" [<>|] ", line)[0], comments=True)[1:])


def test_the_readme_shows_what_the_command_prints(tmp_path):
    project = shutil.copytree(ROOT / "examples" / "regression", tmp_path / "project")
    shown = blocks(PAGES[0], "console")
    assert shown
    for text in shown:
        command, *lines = text.splitlines()
        printed = iter(d9mlint(project, *command.split()[2:]).out.splitlines())
        assert [line for line in lines if line != "..." and line not in map(str.rstrip, printed)] == []


def anchors(page):
    headings = re.findall(r"^#+ (.+)", FENCED.sub("", page.read_text(encoding="utf-8")), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *sorted((ROOT / "rules").glob("*.md"))], ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"`[^`]*`", "", FENCED.sub("", page.read_text(encoding="utf-8")))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/([\w-]+\.md)", PAGES[0].read_text(encoding="utf-8")))
    assert listed == {page.name for page in PAGES[1:]}


if __name__ == "__main__":
    run_pages()
