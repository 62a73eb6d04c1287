"""Find the files that a run writes in the project, and take the new ones out of the next run's way.

Only what a recorded process was seen to create is ever moved. In the end the project holds the first run's files.
"""

import contextlib
import filecmp
import heapq
import itertools
import math
import os
import shutil
import stat
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from d9mlint.verify.logs import Details

_SKIPPED = {".d9mlint_cache", ".git", ".hg", ".ipynb_checkpoints", "__pycache__", "node_modules", "site-packages"}
_ASIDE = ".d9mlint-runs-"
_MOST_ENDS = 500
_MOST_BEHIND_A_LINK = 20_000  # Files. More are a data set, where only what the recorder saw written is looked at.


class Stamp(NamedTuple):
    """What changes when a file is written."""

    modified: int
    changed: int
    size: int
    inode: int
    is_link: bool


class End(NamedTuple):
    """Where a file ended, which shows later whether it was appended to."""

    size: int
    last: bytes

    @classmethod
    def of(cls, path: Path, size: int | None = None) -> "End":
        with contextlib.suppress(OSError), path.open("rb") as file:
            size = file.seek(0, os.SEEK_END) if size is None else size
            return cls(size, file.read(size - file.seek(max(size - 1024, 0))))
        return cls(0, b"")

    def is_passed(self, path: Path) -> bool:
        """Whether the file now goes on from that line."""
        return self.last.endswith(b"\n") and End.of(path, self.size) == self and End.of(path).size > self.size


def stamps(top: Path, skipped: Iterable[Path] = (), most: float = math.inf) -> dict[Path, Stamp]:
    """Those of a file, or of the files under a folder if there are at most `most`."""
    found: dict[Path, Stamp] = {}
    pending, skipped = [top], set(skipped)
    while pending:
        if len(found) + len(pending) > most:
            return {}
        path = pending.pop()
        with contextlib.suppress(OSError):
            status = os.stat(path, follow_symlinks=path == top)
            if not stat.S_ISDIR(status.st_mode):
                if (is_link := stat.S_ISLNK(status.st_mode)) or stat.S_ISREG(status.st_mode):
                    found[path] = Stamp(status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino, is_link)
            elif path == top or not (path.name in _SKIPPED or path.name.startswith(_ASIDE) or path in skipped):
                names = os.listdir(path)
                if path == top or {"pyvenv.cfg", "conda-meta"}.isdisjoint(names):
                    pending += (path / name for name in names)
    return found


@dataclass
class _Made:
    files: set[Path] = field(default_factory=set)
    folders: set[Path] = field(default_factory=set)
    links: dict[Path, str] = field(default_factory=dict)  # The older ones that it gave another target.
    is_precious: bool = False  # It removed an older file, or read and replaced one, so this may be all that is left.
    is_spare: bool = False  # Copies of files that were left in place, or links to them.


class Workspace:
    def __init__(self, root: Path, scratch: Path) -> None:
        self.root = root
        self.caches: set[Path] = set()  # The files that the last run looked for, did not find, and wrote.
        self.elsewhere: set[Path] = set()  # The results that runs have saved outside the project.
        self._ends: dict[Path, End] = {}  # Of those, and of the newest files.
        self._scratch = scratch
        self._aside: Path | None = None
        inside = stamps(root, [scratch])
        targets = {Path(os.path.realpath(path)): path for path in sorted(inside) if inside[path].is_link}
        self.links = {  # Those that lead out of the project, by their targets. What is behind them is part of it.
            target: link
            for target, link in targets.items()
            if not (target.is_relative_to(root) or root.is_relative_to(target) or scratch.is_relative_to(target))
        }
        self._targets = {path: os.readlink(path) for path in inside if inside[path].is_link}
        self._stamps = inside | self._behind_links()
        self._began: int | None = None
        self._keeps_next = True
        self._made: _Made | None = None
        self._kept: list[tuple[Path, _Made]] = []

    def __enter__(self) -> "Workspace":
        with contextlib.suppress(OSError):  # On another file system, to move a checkpoint would be to copy it.
            is_near = self._scratch.stat().st_dev == self.root.stat().st_dev
            self._aside = Path(tempfile.mkdtemp(prefix=_ASIDE, dir=self._scratch if is_near else self.root))
            (self._aside / ".gitignore").write_text("*\n")
        return self

    def __exit__(self, *_: object) -> None:
        if not self._keeps_next:
            self.clear()
        for folder, made in self._kept:
            for path in sorted(made.folders):
                with contextlib.suppress(FileExistsError, NotADirectoryError):
                    path.mkdir(parents=True, exist_ok=True)
            for path in made.files:
                source = folder / path.relative_to(self.root)
                if made.is_spare and source.stat().st_nlink > 1:
                    source.unlink()
                elif not os.path.lexists(path):
                    _move(source, path)
                elif made.is_precious and not source.is_symlink() and not _are_equal(source, path):
                    names = (Path(f"{path}.d9mlint-{number}") for number in itertools.count(2))
                    _move(source, next(itertools.filterfalse(os.path.lexists, names)))
        for links in (*(made.links for _, made in self._kept), self._targets):
            for path, target in links.items():
                with contextlib.suppress(OSError):
                    if os.readlink(path) != target and not path.exists():  # It leads to what was taken away.
                        path.unlink()
                        path.symlink_to(target)
        if self._aside is not None:
            shutil.rmtree(self._aside, ignore_errors=True)

    def start_over(self) -> None:
        """Let the next run be the one whose files stay."""
        self.clear()
        self._kept = [each for each in self._kept if each[1].is_precious]
        self._keeps_next = True
        self._stamps = stamps(self.root, [self._scratch]) | self._behind_links()

    def clear(self) -> None:
        """Take away what has been made since this was last called."""
        made, self._made = self._made, None
        if made is None or self._aside is None:
            return
        folder = Path(tempfile.mkdtemp(dir=self._aside)) if made.is_precious or self._keeps_next else None
        moved = _Made(folders=made.folders, links=made.links, is_precious=made.is_precious)
        self._keeps_next = False
        if folder is not None:
            self._kept.append((folder, moved))
        for path in made.files:
            with contextlib.suppress(OSError):
                if folder is None:
                    path.unlink()
                else:
                    _move(path, folder / path.relative_to(self.root))
                    moved.files.add(path)
                self._stamps.pop(path, None)
        for path in sorted(made.folders, reverse=True):
            with contextlib.suppress(OSError):
                path.rmdir()

    def read_ends(self) -> None:
        """Before a run. Nothing else would show that a shell appends to a file, or that one is written back longer."""
        recent = heapq.nlargest(_MOST_ENDS, self._stamps.items(), key=lambda each: each[1].modified)
        self._ends = {
            path: End.of(path) for path in (*self.elsewhere, *(path for path, each in recent if not each.is_link))
        }

    def written(self, details: Details, began: int) -> list[Path]:
        """The files that the run which has just ended wrote in the project."""
        for each in details.files if self.links else ():
            path = Path(each["path"])
            if target := next((above for above in (path, *path.parents) if above in self.links), None):
                each["path"] = str(self.links[target] / path.relative_to(target))
        seen = {act: set(self._within(details.paths(act))) for act in ("wrote", "appended", "folder", "missed")}
        before, after = self._stamps, stamps(self.root, [self._scratch]) | self._behind_links()
        self._stamps = dict(after)
        after |= self._unlisted(seen["folder"] - after.keys(), began)
        alone = self._unlisted((seen["wrote"] | seen["appended"]) - after.keys(), began)  # No new folder holds these.
        after |= alone
        written = [path for path, stamp in after.items() if before.get(path) != stamp]

        born = {Path(each["path"]) for each in details.files if each.get("new")} | seen["missed"]
        new = {path for path in written if path not in before and after[path].modified >= began}
        made = self._made = self._made or _Made()
        made.folders |= {path for path in seen["folder"] if path.is_dir()}
        new = {path for path in new if path in born or not (path in alone or made.folders.isdisjoint(path.parents))}
        new -= self.downloaded(details, new)
        self.caches = new & seen["missed"]
        self._began = self._began or began
        older = {path for path in written if path in before and before[path].modified < self._began}
        consumed = {
            Path(each["path"]) for each in details.files if each["act"] == "consumed" and each["modified"] < self._began
        }
        gone = {
            path: before[path]
            for path in before
            if before[path].modified < self._began and after.get(path) != before[path]
        }
        self._keep_copies(_backups(gone, consumed, {path: after[path] for path in written if path not in new}))
        made.is_precious |= (
            not before.keys() - made.files <= after.keys()
            or not consumed <= made.files
            or self._may_hold_a_backup(details, new, {path for path in older if not before[path].is_link})
        )
        made.links |= {path: os.readlink(path) for path in written if after[path].is_link and path not in new}
        made.files |= new
        made.folders |= {each for path in new for each in path.parents if not made.folders.isdisjoint(each.parents)}
        return sorted(written)

    def downloaded(self, details: Details, files: Iterable[Path]) -> set[Path]:
        """A download's neighbours count with it, since they may have been unpacked from it."""
        downloads = set(self._within(details.paths("download")))
        folders = {path.parent for path in downloads if path.parent != self.root or not path.exists()}
        return {path for path in files if path in downloads or not folders.isdisjoint(path.parents)}

    def keeps_any(self, files: set[Path]) -> bool:
        """Whether a later run that did as the last one would leave any of these files, or all of its own."""
        made = self._made or _Made()
        return made.is_precious or not files <= made.files

    def grown_from(self, path: Path) -> int:
        """Where the new part starts, in a file that goes on from the line at which it ended before the run."""
        return end.size if (end := self._ends.get(path)) and end.is_passed(path) else 0

    def _keep_copies(self, files: dict[Path, bool]) -> None:
        """Of files that stay within the next run's reach. One that was only moved may be huge, so it is linked."""
        if files and self._aside is not None:
            kept = _Made(is_precious=True, is_spare=True)
            self._kept.append((folder := Path(tempfile.mkdtemp(dir=self._aside)), kept))
            for path, was_moved in files.items():
                with contextlib.suppress(OSError):
                    (copy := folder / path.relative_to(self.root)).parent.mkdir(parents=True, exist_ok=True)
                    with contextlib.suppress(OSError):
                        if was_moved:
                            os.link(path, copy)
                            self._stamps |= stamps(path)
                    if not copy.exists():
                        shutil.copy2(path, copy)
                    kept.files.add(path)

    def _may_hold_a_backup(self, details: Details, new: set[Path], older: set[Path]) -> bool:
        """Only of the process that replaces an older file is it known whether it has read it."""
        writers: defaultdict[Path, set[int]] = defaultdict(set)
        for each in (each for each in details.files if each["act"] == "wrote"):
            writers[Path(each["path"])].add(each["pid"])
        replaced = (path for path in older.difference(details.paths("appended")) if not self.grown_from(path))
        return any(writers[path].isdisjoint(writers[each]) for path in replaced for each in new)

    def _unlisted(self, paths: Iterable[Path], began: int) -> dict[Path, Stamp]:
        """What was written at or under these paths, which may lie behind a link that is not walked."""
        found = (stamps(path) for path in paths if _SKIPPED.isdisjoint(path.relative_to(self.root).parts))
        return {path: stamp for each in found for path, stamp in each.items() if stamp.modified >= began}

    def _behind_links(self) -> dict[Path, Stamp]:
        found = (stamps(link, most=_MOST_BEHIND_A_LINK) for link in self.links.values())
        return {path: stamp for each in found for path, stamp in each.items()}

    def _within(self, paths: Iterable[Path]) -> Iterable[Path]:
        return (each for each in paths if each.is_relative_to(self.root) and not each.is_relative_to(self._scratch))


def _backups(gone: dict[Path, Stamp], read: set[Path], written: dict[Path, Stamp]) -> dict[Path, bool]:
    """The files to which an older one, now gone, was moved (True) or may have been copied."""
    sizes = Counter(gone[path].size for path in read & gone.keys())
    names = {(stamp.inode, stamp.modified): path for path, stamp in gone.items()}
    found = {}
    for path, stamp in written.items():
        was_moved = names.get((stamp.inode, stamp.modified), path) != path
        counts_itself = path in read and path in gone and gone[path].size == stamp.size
        if not stamp.is_link and (was_moved or sizes[stamp.size] > counts_itself):
            found[path] = was_moved
    return found


def _are_equal(one: Path, other: Path) -> bool:
    with contextlib.suppress(OSError):
        return filecmp.cmp(one, other, shallow=False)
    return False


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, target)
