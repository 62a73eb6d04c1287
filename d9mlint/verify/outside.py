"""Find the results that a run saves outside the project, where libraries and other jobs write too.

A *place* is a file or folder that the program names or makes. What is written there is its own, whichever code does it.
"""

import contextlib
import itertools
import os
import re
import stat
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from d9mlint.verify.logs import Details
from d9mlint.verify.workspace import End

_PATH = re.compile(r"""(?<![\w./~}])((?:~|\.\.)?/[^\s"'`{}$%*,;:()\[\]\\]+)([{$%]?)""")
_NEXT_SETTING = re.compile(r""",(?=\s*["']?\w+["']?\s*[:=])""")
_VARIABLE = re.compile(r"\b[A-Z][A-Z0-9_]+\b")
_NO_RESULTS = re.compile(r"(?i:cache)|_HOME\b")
_SYSTEM = ("/dev/", "/proc/", "/sys/")

# What goes beyond these is a data set.
_MOST_SETTINGS = 50
_MOST_READ = 1 << 20  # Characters of one source.
_MOST_NAMED = 2_000
_MOST_LISTED = 20_000  # Files of one folder.


class Outside:
    def __init__(self, root: Path, scratch: Path) -> None:
        self._ours = root, scratch
        self._shared = *self._ours, Path.home(), Path(tempfile.gettempdir())
        self._places: set[Path] = set()  # Kept, since a folder that one run has made is there for the next.
        self._ends: dict[Path, End] = {}

    def written(self, command: Sequence[str], details: Details, began: int) -> dict[Path, bool]:
        """The files that may be results, in the order of writing, and whether each can be compared."""
        seen = {Path(each["path"]): False for each in details.files if "start" in each}
        seen |= {Path(each["path"]): True for each in details.files if each.get("own")}
        settings = [each for each in details.paths("settings") if "site-packages" not in each.parts][:_MOST_SETTINGS]
        named = _named(command, [*details.scripts, *sorted(details.modules), *settings])
        self._places |= {
            place
            for place in {*itertools.islice(named, _MOST_NAMED), *details.paths("place")}
            if self._is_outside(place) and not any(each.is_relative_to(place) for each in self._shared)
        }
        found = {
            path: is_own or self._is_placed(path)
            for path, is_own in seen.items()
            if self._is_outside(path) and path.is_file()
        }
        # Compiled code and shells write unseen. A folder further down that the run did not touch may be another job's.
        folders = {*(each.parent for each in found), *details.paths("folder")}
        listed = sorted(each for top in {*self._places, *filter(self._is_placed, folders)} for each in _files(top))
        for modified, path in listed:
            if modified >= began and path not in seen and self._is_placed(path):
                # Where a file only grew, it is unknown which part the first run added, or whether any run did.
                found[path] = not (path in self._ends and self._ends[path].is_passed(path))
                self._ends[path] = End.of(path)
        return {
            path: compared for path, compared in found.items() if compared or not _may_be_a_cache(path, self._places)
        }

    def _is_outside(self, path: Path) -> bool:
        names = (Path(spell(path)) for spell in (str, os.path.realpath))
        return not any(f"{each}/".startswith(_SYSTEM) or any(map(each.is_relative_to, self._ours)) for each in names)

    def _is_placed(self, path: Path) -> bool:
        place = next((each for each in (path, *path.parents) if each in self._places), None)
        return place is not None and not _is_hidden(path.relative_to(place))


def _named(command: Sequence[str], sources: Iterable[Path]) -> Iterator[Path]:
    """The paths in the command and in the program's text, and in the environment variables that they name."""
    lines = [f"{flag} {value}" if flag[:1] == "-" else value for flag, value in itertools.pairwise(["", *command])]
    for path in dict.fromkeys([*(Path(each) for each in command if each.endswith((".ipynb", ".sh"))), *sources]):
        with contextlib.suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
            lines += _NEXT_SETTING.sub("\n", file.read(_MOST_READ)).splitlines()
    text = "\n".join(line for line in lines if not _NO_RESULTS.search(line))
    values = [os.environ.get(name, "") for name in sorted(set(_VARIABLE.findall(text)))]
    values += [each.rpartition("=")[2] for each in command if each in text]  # These may hold spaces.
    values += (os.path.dirname(name) if goes_on else name for name, goes_on in _PATH.findall(text))
    for name in dict.fromkeys(values):
        with contextlib.suppress(ValueError):
            yield Path(os.path.abspath(os.path.expanduser(name)))


def _files(top: Path) -> Iterator[tuple[int, Path]]:
    """A file, or those in a folder itself, each with the time at which it was written."""
    paths = [top]
    with contextlib.suppress(OSError, ValueError), os.scandir(top) as entries:
        paths = [Path(each.path) for each in itertools.islice(entries, _MOST_LISTED) if not each.is_symlink()]
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            if stat.S_ISREG((status := path.stat()).st_mode):
                yield status.st_mtime_ns, path


def _is_hidden(path: Path) -> bool:
    return any(part[0] == "." or "cache" in part for part in path.parts)


def _may_be_a_cache(path: Path, places: set[Path]) -> bool:
    return _is_hidden(path) or (path.is_relative_to(tempfile.gettempdir()) and places.isdisjoint([path, *path.parents]))
