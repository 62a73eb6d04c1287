"""Each `py` block of a rule's page is a program, and the `diff` block after it is what `--fix` does to it."""

import re

import pytest
from harness import ROOT, assert_findings, d9mlint, fix

from d9mlint.checks import RULES


def examples(rule):
    blocks = re.findall(r"^```(py|diff)\n(.*?)^```", (ROOT / "rules" / f"{rule}.md").read_text(), re.M | re.S)
    for (kind, program), (following, diff) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        if kind == "py":
            yield program, diff.splitlines() if following == "diff" else []


@pytest.mark.parametrize(
    ("program", "diff"),
    [pytest.param(*example, id=f"{rule}-{n}") for rule in RULES for n, example in enumerate(examples(rule), 1)],
)
def test_example(tmp_path, program, diff):
    assert_findings(tmp_path, program)
    assert sorted(fix(tmp_path)) == sorted(diff)
    if diff:
        assert d9mlint(tmp_path).status == 0


@pytest.mark.parametrize("rule", RULES)
def test_a_page_shows_its_rule_reported_and_silent(tmp_path, rule):
    page = d9mlint(tmp_path, "rule", rule).out
    assert page.startswith(f"# {rule}\n\n")
    assert f"# finding: {rule}" in page
    assert "## Fix" in page or "## No fix" in page
    assert (ROOT / "d9mlint" / "checks" / f"{rule.replace('-', '_')}.py").is_file()


def test_every_page_belongs_to_a_rule():
    assert {path.stem for path in (ROOT / "rules").glob("*.md")} == set(RULES)
