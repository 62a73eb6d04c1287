"""A trace as a file: a line of JSON for each event, as `docs/reference.md` describes."""

import contextlib
import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from d9mlint import __version__
from d9mlint.source.disk import cause_of, replace_file
from d9mlint.source.errors import InputError
from d9mlint.verify.outputs import KINDS
from d9mlint.verify.stored import Stored, stored
from d9mlint.verify.traces import STAGES, Event, Trace, Version1

FORMAT = "d9mlint-trace"
VERSION = 2
_LONGEST_HEADER = 1 << 22
_DIGEST = re.compile(r"[0-9a-f]{16}")


def require_writable(path: Path) -> None:
    """Fail before the runs and not after them, and never replace a file that is not a trace."""
    target = Path(os.path.realpath(path))
    try:
        if problem := _obstacle(target):
            raise InputError(f"--save {path}: {problem}")
        tempfile.TemporaryFile(dir=target.parent).close()
        with contextlib.suppress(FileNotFoundError):  # The name may be too long.
            target.lstat()
    except OSError as error:
        raise InputError(f"--save {path}: {cause_of(error)}") from None


def save(trace: Trace, path: Path) -> None:
    """It holds nothing of the command line, on which tokens are passed."""
    require_writable(path)
    try:
        replace_file(path, "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in _events(trace)).encode())
    except OSError as error:
        raise InputError(f"--save {path}: {cause_of(error)}") from None


def _obstacle(target: Path) -> str | None:
    if target.is_dir():
        return "it is a folder"
    if not target.parent.is_dir():
        return "its folder does not exist"
    if not os.path.lexists(target):
        return None
    if not target.is_file() or (target.stat().st_size and _header(target) is None):
        return "the file exists and is not a trace; choose another name"
    return None if os.access(target, os.W_OK) else "it cannot be written"


def load(path: Path, folder: Path) -> Trace:
    """Read a trace, and keep its steps under `folder`."""
    number = 1
    try:
        header = _header(path)
        if header is None:
            raise InputError(f"{path}: not a trace; make one with `d9mlint verify --save`")
        if (version := header.get("version")) not in (1, VERSION):
            raise InputError(
                f"{path}: the trace has format version {version!r}, and this d9mlint reads 1 and {VERSION}"
            )
        folder.mkdir()
        trace = Trace(folder, _typed(header["stopped_at"], int | None))
        stored = trace.stored = []
        old = Version1()
        if version == 1:
            trace.version1 = old
        else:
            trace.seconds = _typed(header["seconds"], int | float)
            trace.outputs.patterns = [_typed(each, str) for each in _typed(header["ignore"], list)]
        _require(trace.stopped_at is None or trace.stopped_at > 0)
        trace.machine = {name: _typed(value, str) for name, value in header["machine"].items()}
        track: Any = None
        with path.open(encoding="utf-8") as file:
            for number, line in enumerate(itertools.islice(file, 1, None), 2):  # noqa: B007
                if not line.endswith(("\n", '"end"}')):
                    break
                event = json.loads(line)
                match event.pop("type"):
                    case "track":
                        names = _typed(event["process"], str), _typed(event["thread"], str)
                        track = *names, _typed(event["rank"], int | None)
                    case "step":
                        trace.add_step(track[0], track[1], track[2], _step(event))
                        _require(event["step"] == trace.tracks[track[:2]].length)
                    case "stdout" if version == 1:
                        old.lines += map(_digest, event["lines"])
                    case "output" if version == 1:
                        files = {name: _digest(digest) for name, digest in event["files"].items()}
                        old.files[_typed(event["name"], str)] = files
                    case "ending":
                        digests = {stage: _digest(digest) for stage, digest in event.items()}
                        trace.endings.setdefault(digests.pop("after"), []).append(digests)
                    case "output":
                        _require(event["kind"] in KINDS)
                        stored.append(Stored(event["kind"], _digest(event["name"]), [*map(_digest, event["digests"])]))
                    case "lines":
                        stored[-1].lines += [(_digest(words), _digest(whole)) for words, whole in event["lines"]]
                    case "end":
                        return trace
                    case unknown:
                        raise ValueError(unknown)
    except OSError as error:
        raise InputError(f"{path}: cannot read: {error.strerror}") from None
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise InputError(f"{path}:{number}: the trace is damaged") from None
    raise InputError(f"{path}: the trace is cut short")


def _events(trace: Trace) -> Iterator[Event]:
    yield {
        "format": FORMAT,
        "version": VERSION,
        "d9mlint": __version__,
        "seconds": trace.seconds,
        "ignore": trace.outputs.patterns,
        "stopped_at": trace.stopped_at,
        "machine": trace.machine,
    }
    for track in trace.tracks.values():
        yield {"type": "track", "process": track.process, "thread": track.thread, "rank": track.rank}
        yield from ({"type": "step", **step} for step in track.steps())
    yield from ({"type": "ending", "after": after, **each} for after, some in trace.endings.items() for each in some)
    for output in stored(trace.outputs):
        yield {"type": "output", "kind": output.kind, "name": output.name, "digests": output.digests}
        yield from (
            {"type": "lines", "lines": output.lines[at : at + 1000]} for at in range(0, len(output.lines), 1000)
        )
    yield {"type": "end"}


def _header(path: Path) -> Event | None:
    with path.open("rb") as file:
        try:
            header = json.loads(file.readline(_LONGEST_HEADER))
        except (RecursionError, ValueError):
            return None
    return header if isinstance(header, dict) and header.get("format") == FORMAT else None


def _step(step: Event) -> Event:
    _typed(step["step"], int)
    for stage in {"weights", *(stage for stage in STAGES if stage in step)}:
        _digest(step[stage])
    float(step.get("loss_value", 0))
    _typed(step["generators"], dict)
    for parameter in step.get("parameters", ()):
        _typed(parameter["name"], str)
        _digest(parameter["digest"])
    for site in filter(None, [*step["sites"].values(), *(each["site"] for each in step.get("parameters", ()))]):
        file, line = site
        _typed(file, str)
        _typed(line, int)
    return step


def _digest(value: Any) -> str:
    _require(_DIGEST.fullmatch(value))
    return str(value)


def _typed(value: Any, kind: Any) -> Any:
    _require(isinstance(value, kind))
    return value


def _require(condition: object) -> None:
    if not condition:
        raise ValueError
