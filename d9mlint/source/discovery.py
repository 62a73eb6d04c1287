"""Which project a path belongs to, and which files that project has."""

import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from d9mlint.source.documents import FORMATS
from d9mlint.source.errors import Complain, InputError
from d9mlint.source.files import display, working_directory

SUFFIXES = (".py", ".ipynb")
_MOST_DOCUMENTS = 500  # In one folder. More are data.
_SHEBANG = re.compile(rb"#![^\n]*?\bpython[\d.]*(\s|$)")
_SKIPPED = {
    ".d9mlint_cache",
    ".git",
    ".hg",
    ".ipynb_checkpoints",
    ".nox",
    ".tox",
    "__pycache__",
    "dist-packages",
    "node_modules",
    "site-packages",
}


def has_manifest(folder: Path) -> bool:
    """A broken link counts, so that it is reported."""
    path = os.path.join(folder, "pyproject.toml")
    return os.path.lexists(path) and not os.path.isdir(path)


def is_root(folder: Path) -> bool:
    return has_manifest(folder) or os.path.exists(folder / ".git")


def project_root(path: Path) -> Path:
    folder = path.parent if os.path.isfile(path) else path
    for candidate in (folder, *folder.parents):
        if is_root(candidate):
            return candidate
        if _is_foreign(candidate):  # An installed library is no part of the project around its environment.
            return folder
    here = working_directory()
    return here if folder.is_relative_to(here) else folder


def repository_top() -> Path:
    """That of the working directory, which stands in for it outside a repository."""
    here = working_directory()
    return next((folder for folder in (here, *here.parents) if os.path.exists(folder / ".git")), here)


def source_files(folder: Path, complain: Complain) -> list[Path]:
    """The code and settings files below a folder. The folder is taken even if it would be skipped from above."""
    ignored = _ignored_by_git(folder)

    def walk(directory: Path) -> Iterator[Path]:
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            complain(InputError(f"{display(directory)}: cannot read: {error.strerror}"))
            return
        documents = tuple(FORMATS)
        is_data = sum(entry.name.endswith(documents) for entry in entries) > _MOST_DOCUMENTS
        suffixes = SUFFIXES if is_data else (*SUFFIXES, *documents)
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                path = Path(entry.path)
                if path not in ignored and not _is_foreign(path):
                    if os.path.exists(path / ".git"):
                        ignored.update(_ignored_by_git(path))
                    yield from walk(path)
            elif _is_source(entry, suffixes) and Path(entry.path) not in ignored:
                yield Path(entry.path)

    return list(walk(folder))


def git(folder: Path, *arguments: str) -> str | None:
    """What a git command prints, or None where there is no git, no repository or an error."""
    # Git sets these for a hook, at the top of the checkout. They would make any other folder pass for that top.
    for_hooks = () if "GIT_WORK_TREE" in os.environ else ("GIT_DIR", "GIT_INDEX_FILE")
    env = {name: value for name, value in os.environ.items() if name not in for_hooks}
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, env=env, capture_output=True, stdin=subprocess.DEVNULL)
    except OSError:
        return None
    return os.fsdecode(done.stdout) if done.returncode == 0 else None


def _is_source(entry: os.DirEntry[str], suffixes: tuple[str, ...]) -> bool:
    """A broken link counts, so that it is reported. Emacs makes one on purpose, and macOS leaves `._` files about."""
    if "." not in entry.name:
        return _is_script(entry.path)
    if not entry.name.endswith(suffixes) or entry.name.startswith((".#", "._")):
        return False
    return entry.is_file(follow_symlinks=False) or os.path.isfile(entry.path) or not os.path.exists(entry.path)


def _is_script(path: str) -> bool:
    """As pre-commit tells a Python file that has no suffix: it is executable, and its first line names Python."""
    if not (os.access(path, os.X_OK) and os.path.isfile(path)):
        return False
    try:
        with open(path, "rb") as stream:
            return bool(_SHEBANG.match(stream.readline(200)))
    except OSError:
        return False


def _is_foreign(folder: Path) -> bool:
    return folder.name in _SKIPPED or os.path.isfile(folder / "pyvenv.cfg") or os.path.isdir(folder / "conda-meta")


def _ignored_by_git(folder: Path) -> set[Path]:
    if git(folder, "check-ignore", "-q", ".") is not None:
        return set()
    listed = git(folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory") or ""
    return {folder / name for name in listed.split("\0") if name}
