"""`d9mlint rule`."""

from d9mlint.checks import RULES
from d9mlint.report.pages import page, summary
from d9mlint.source.settings import require_rules
from d9mlint.source.suppressions import UNUSED


def show_rule(name: str | None) -> int:
    if name is None:
        for rule in RULES:
            print(f"{rule:<21}{summary(rule)}")
    else:
        require_rules([name], [*RULES, UNUSED], "d9mlint rule")
        print(page(name), end="")
    return 0
