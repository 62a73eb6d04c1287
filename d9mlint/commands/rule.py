"""`d9mlint rule`."""

from importlib.resources import files

from d9mlint.checks import RULES
from d9mlint.source.settings import require_rules


def show_rule(name: str | None) -> int:
    if name is None:
        for rule in RULES:
            summary = _page(rule).split("\n\n")[1]
            print(f"{rule:<21}{' '.join(summary.split())}")
    else:
        require_rules([name], RULES, "d9mlint rule")
        print(_page(name), end="")
    return 0


def _page(rule: str) -> str:
    return files("d9mlint_rules").joinpath(f"{rule}.md").read_text(encoding="utf-8")
