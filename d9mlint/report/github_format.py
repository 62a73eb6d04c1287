"""The `github` format: workflow commands, which GitHub Actions shows as annotations."""

from pathlib import Path

from d9mlint.checks.finding import Finding
from d9mlint.report.outcome import Outcome
from d9mlint.report.terminal import place_of
from d9mlint.report.text import plain
from d9mlint.source.discovery import repository_top
from d9mlint.source.location import StoredRanges, place_of_error

_IN_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = _IN_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def render(outcome: Outcome) -> str:
    ranges, top = StoredRanges(), repository_top()
    errors = [_error(error, top) for error in outcome.errors]
    found = [_annotation(reported.finding, ranges, top) for reported in outcome.left]
    return "".join([*errors, *found, *(_annotation(doubt, ranges, top, "notice") for doubt in outcome.unchecked)])


def _error(error: str, top: Path) -> str:
    properties: dict[str, object] = {"title": "d9mlint"}
    if place := place_of_error(error):
        properties |= {"file": _name(place[0], top), **dict(zip(("line", "col"), place[1], strict=False))}
    return _command(properties, plain(error))


def _name(path: Path, top: Path) -> str:
    return (path.relative_to(top) if path.is_relative_to(top) else path).as_posix()


def _annotation(finding: Finding, ranges: StoredRanges, top: Path, level: str = "error") -> str:
    place, path = ranges.of_site(finding.site), finding.site.file.path
    properties = {
        "title": f"d9mlint ({finding.rule})",
        "file": _name(path, top),
        "line": place.row,
        "endLine": place.end_row,
    }
    if place.row == place.end_row:  # GitHub drops an annotation that has columns and spans lines.
        properties |= {"col": place.column, "endColumn": place.end_column}
    # The log shows only the message, so it repeats the place.
    message = f"{place_of(finding.site)}: {finding.rule} {finding.message}"
    return _command(properties, f"{plain(message)}\nhelp: {plain(finding.help)}", level)


def _command(properties: dict[str, object], message: str, level: str = "error") -> str:
    listed = ",".join(f"{key}={plain(str(value).translate(_IN_PROPERTY))}" for key, value in properties.items())
    return f"::{level} {listed}::{message.translate(_IN_MESSAGE)}\n"
