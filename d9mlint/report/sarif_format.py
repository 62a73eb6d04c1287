"""The `sarif` format: SARIF 2.1.0, with the fixes."""

import json
import os
import re
from collections import Counter
from pathlib import Path
from urllib.parse import quote

from d9mlint import __version__
from d9mlint.checks.finding import Finding
from d9mlint.report import pages
from d9mlint.report.baseline import fingerprint
from d9mlint.report.edits import Editor, Edits
from d9mlint.report.outcome import Outcome
from d9mlint.report.terminal import sentence_of
from d9mlint.report.text import plain
from d9mlint.source.discovery import repository_top
from d9mlint.source.location import Range, StoredRanges, place_of_error

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_BASE = "SRCROOT"


def render(outcome: Outcome) -> str:
    rules = sorted({reported.finding.rule for reported in outcome.left})
    editor, ranges, top = Editor(), StoredRanges(), repository_top()
    results = []
    seen: Counter[str] = Counter()
    for reported in outcome.left:
        result, edits = _result(reported.finding, rules, ranges, top), editor.edits(reported)
        seen[mark := fingerprint(reported.finding, top)] += 1
        result["partialFingerprints"] = {"d9mlint/v1": f"{mark}:{seen[mark]}"}
        results.append(result | {"fixes": [_fix(edits, ranges, top)]} if edits else result)
    problems = [_problem(error, top) for error in outcome.errors]
    notes = [_notification(doubt, ranges, top) for doubt in outcome.unchecked]
    run = {
        "tool": {"driver": {"name": "d9mlint", "version": __version__, "rules": [_rule(rule) for rule in rules]}},
        "invocations": [{"executionSuccessful": not problems, "toolExecutionNotifications": problems + notes}],
        "originalUriBaseIds": {_BASE: {"uri": top.as_uri().removesuffix("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "newlineSequences": ["\r\n", "\n", "\r"],
        "results": results,
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(rule: str) -> dict[str, object]:
    summary = _message(pages.summary(rule))
    return {
        "id": rule,
        "shortDescription": _message(rule.replace("-", " ").capitalize().replace("rng", "RNG")),
        "fullDescription": summary,
        "help": {**summary, "markdown": _without_placeholders(pages.page(rule))},
    }


def _result(finding: Finding, rules: list[str], ranges: StoredRanges, top: Path) -> dict[str, object]:
    rule = {"ruleId": finding.rule, "ruleIndex": rules.index(finding.rule)}
    return rule | {"level": "error"} | _located(finding, ranges, top)


def _problem(error: str, top: Path) -> dict[str, object]:
    problem: dict[str, object] = {"level": "error", "message": _message(error)}
    if found := place_of_error(error):
        region = dict(zip(("startLine", "startColumn"), found[1], strict=False))
        place = {"artifactLocation": _artifact(found[0], top), **({"region": region} if region else {})}
        problem["locations"] = [{"physicalLocation": place}]
    return problem


def _notification(doubt: Finding, ranges: StoredRanges, top: Path) -> dict[str, object]:
    return {"descriptor": {"id": doubt.rule}, "level": "warning", **_located(doubt, ranges, top)}


def _located(finding: Finding, ranges: StoredRanges, top: Path) -> dict[str, object]:
    site = finding.site
    place = {"artifactLocation": _artifact(site.file.path, top), "region": _region(ranges.of_site(site))}
    return {"message": _message(sentence_of(finding)), "locations": [{"physicalLocation": place}]}


def _fix(edits: Edits, ranges: StoredRanges, top: Path) -> dict[str, object]:
    file = edits.file
    replacements = [
        {"deletedRegion": _region(ranges.of_span(file, s.start, s.end)), "insertedContent": {"text": s.text}}
        for s in file.stored_splices(edits.splices)
    ]
    return {
        "description": _message(edits.fix.title),
        "artifactChanges": [{"artifactLocation": _artifact(file.path, top), "replacements": replacements}],
        "properties": {"applicability": edits.applicability},
    }


def _artifact(path: Path, top: Path) -> dict[str, str]:
    if not path.is_relative_to(top):
        return {"uri": path.as_uri()}
    return {"uri": quote(os.fsencode(path.relative_to(top).as_posix())), "uriBaseId": _BASE}


def _region(place: Range) -> dict[str, int]:
    return dict(zip(("startLine", "startColumn", "endLine", "endColumn"), place, strict=True))


def _message(text: str) -> dict[str, str]:
    """Even in plain text, SARIF reads `[text](target)` as a link."""
    text = _without_placeholders(plain(text))
    return {"text": re.sub(r"[\\\[\]]", r"\\\g<0>", text) if "](" in text else text}


def _without_placeholders(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
