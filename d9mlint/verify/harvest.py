"""Gather all that one run has printed and written, with the evidence for what may be masked in it."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from d9mlint.source.errors import InputError
from d9mlint.source.files import display
from d9mlint.verify import contents, version1
from d9mlint.verify.bars import shown_lines
from d9mlint.verify.logs import Details
from d9mlint.verify.masks import Evidence
from d9mlint.verify.outputs import Output
from d9mlint.verify.traces import Trace, Version1
from d9mlint.verify.workspace import Workspace, stamps


class Harvest:
    """Make it before the run. `own` is the folder that `{run}` stands for, and `named` are the `--output` paths."""

    def __init__(self, workspace: Workspace, own: Path, folder: Path, named: Sequence[str]) -> None:
        self._workspace = workspace
        self._own = own
        self._folder = folder
        self._named = {name: Path(os.path.abspath(name.replace("{run}", str(own)))) for name in named}
        self._before = {path: stamps(path) for path in (own, *self._named.values())}
        workspace.read_ends()

    def gather(
        self,
        trace: Trace,
        details: Details,
        in_project: list[Path],
        outside: dict[Path, bool],
        span: tuple[float, float],
    ) -> None:
        named = {file for name in self._named for file in self._of_output(name)}
        files = {*filter(_is_not_our_output, in_project), *self._written(self._own), *named}
        downloads = self._workspace.downloaded(details, files) - named
        starts: dict[Path, int] = {}
        for each in details.files:
            if "start" in each:
                path, start = Path(each["path"]), int(each["start"])
                starts[path] = min(start, starts.get(path, start))
        elsewhere = [path for path in outside if path not in files and _is_not_our_output(path)]
        saved = set(filter(outside.get, elsewhere))
        rewritten = set(details.paths("consumed"))
        replaced = {Path(each["path"]) for each in details.files if each.get("anew")} - rewritten
        changed = {each for each in (*files, *elsewhere) if not each.is_relative_to(self._own)} - replaced - downloads
        has_new_names = bool(self._workspace.elsewhere and saved - self._workspace.elsewhere)
        details.accumulates = has_new_names or self._workspace.keeps_any(changed)
        self._workspace.elsewhere |= saved
        details.elsewhere = list(map(str, elsewhere))
        details.written = {
            name: path
            for path in (*sorted(files), *filter(saved.__contains__, elsewhere))
            if trace.outputs.wants(name := self._name(path))
        }

        paths = (self._folder / f"output-{number}" for number in itertools.count())
        found = []
        for name, path in details.written.items():
            output = Output("file", name, next(paths), is_optional=path in downloads, is_named=path in named)
            output.is_outside = path in saved
            if (path not in starts or path in rewritten) and (start := self._workspace.grown_from(path)):
                starts[path], output.whole = start, Output("", name, next(paths))
                found.append((output.whole, self._lines(name, path, 0)))
            found.append((output, self._lines(name, path, starts.get(path, 0))))
        for stream in "stdout", "stderr":
            for name, sources in self._printed(stream, details).items():
                is_pooled = name.endswith("workers") and len(sources) > 1
                found.append((Output(stream, name, next(paths), is_pooled), _shown(sources)))
        trace.outputs.add(found)
        trace.outputs.evidence = Evidence(
            frozenset([span]),
            frozenset([trace.seconds]),
            frozenset(map(str, [self._workspace.root, self._folder.parent])),
            frozenset([os.getpid(), *details.main_processes]),
            frozenset([os.getpid(), *details.processes]),
            frozenset(details.names["uuid"]),
            frozenset(details.names["temporary"]),
            frozenset(path.name for path in details.paths("folder")),
        )

    def version_1(self, span: tuple[float, float]) -> Version1:
        masks = version1.Masks(*span, str(self._own))
        found = Version1([digest for _, digest in version1.printed(self._folder / "stdout", masks)])
        for name, path in self._named.items():
            found.files[name] = {}
            for file in self._of_output(name):
                shown = name if file == path else f"{name.rstrip('/')}/{file.relative_to(path).as_posix()}"
                found.files[name][masks.apply(shown) or shown] = version1.file_digest(file, masks)
        return found

    def _written(self, top: Path) -> list[Path]:
        return [path for path, stamp in stamps(top).items() if self._before[top].get(path) != stamp]

    def _of_output(self, name: str) -> list[Path]:
        """An older file would always be identical."""
        if not (files := self._written(self._named[name])):
            raise InputError(f"--output {name}: the command did not write it")
        return files

    def _name(self, path: Path) -> str:
        if path.is_relative_to(self._own):
            return f"{{run}}/{path.relative_to(self._own).as_posix()}"
        return Path(display(path)).as_posix()

    def _lines(self, name: str, path: Path, start: int) -> Iterator[str]:
        try:
            if path.is_symlink() and path not in (*self._named.values(), *self._workspace.links.values()):
                yield f"a link to {os.readlink(path)}"
            else:
                lines = contents.lines_of(path, start, str(self._own))
                yield from shown_lines(lines) if path.suffix in (".log", ".out", ".err") else lines
        except OSError as error:
            raise InputError(f"cannot read {name}: {error.strerror}; leave it out with `--ignore`") from None

    def _printed(self, stream: str, details: Details) -> dict[str, list[Path]]:
        found = {"": [self._folder / stream]}
        for log, (rank, is_worker) in details.logs.items():
            if (path := log.with_suffix(f".{stream}")).exists() and path.stat().st_size:
                name = "workers" if rank is None else f"rank {rank}" + " workers" * is_worker
                found.setdefault(name, []).append(path)
        return found


def _shown(paths: Iterable[Path]) -> Iterator[str]:
    for path in paths:
        with path.open(encoding="utf-8", errors="surrogateescape", newline="\n") as file:
            yield from shown_lines(file)


def _is_not_our_output(path: Path) -> bool:
    """As in `d9mlint verify ... > report.txt`."""
    try:
        return not any(os.path.samestat(path.stat(), os.fstat(number)) for number in (1, 2))
    except OSError:
        return True
