"""What a check produces: findings, and the edits that would mend them."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from d9mlint.source.files import Site

if TYPE_CHECKING:  # A cached run has no need of the interpreter.
    from d9mlint.analysis.flow import Visit
    from d9mlint.analysis.program import Run

NAME_MARK = "\0"  # Encloses a qualified name in a fix's code. No Python source can hold it.
# The note of a fix that makes random values repeat. The gate holds such a fix to more conditions.
REPEATS = "Runs that should differ from each other now need different seeds."


def code(template: str, **fields: object) -> str:
    """Fill in a template. Any other `{name}` is a qualified name, to be spelled as the file spells it."""
    return re.sub(r"\{([\w.]+)\}", lambda m: str(fields.get(m[1], f"{NAME_MARK}{m[1]}{NAME_MARK}")), template)


def shown(text: str) -> str:
    """Code as it appears in a message."""
    return text.replace(NAME_MARK, "")


@dataclass(frozen=True)
class Replace:
    site: Site
    code: str


@dataclass(frozen=True)
class Wrap:
    """Pass an expression to a function: `callee(expression, extra)`."""

    site: Site
    callee: str
    extra: str = ""


@dataclass(frozen=True)
class Unbind:
    """Make a method call or a binary operation into a call of `callee`, with the receiver or left operand first."""

    site: Site
    callee: str


@dataclass(frozen=True)
class SetArgument:
    """Replace an argument of a call, or add it: by keyword unless it comes next in order and `bare` is set."""

    site: Site
    keyword: str
    position: int | None
    code: str
    bare: bool = False


@dataclass(frozen=True)
class Insert:
    """New statements before or after the one at the site. One that `defines` a name goes before others there."""

    site: Site
    lines: tuple[str, ...]
    after: bool = False
    defines: bool = False


@dataclass(frozen=True)
class Remove:
    site: Site


Edit = Replace | Wrap | Unbind | SetArgument | Insert | Remove


def texts_of(edit: Edit) -> tuple[str, ...]:
    """The code that an edit adds."""
    return (*getattr(edit, "lines", ()), *(getattr(edit, name, "") for name in ("code", "callee", "extra")))


def names_in(edit: Edit) -> list[str]:
    return [name for text in texts_of(edit) for name in text.split(NAME_MARK)[1::2]]


@dataclass(frozen=True)
class Fix:
    """Edits to one file. `note` tells the user what changes for them, and `risk` why the fix is unsafe, if it is.

    The fixes in `also` go with this one where they can be made, in any file, and without those in `needs` it is not
    made. `awaits` are the ops at which the program would raise after this fix: it is safe only together with a fix for
    the `nondeterministic-op` finding at each. A fix that can be better once others are made `goes_last`.
    """

    title: str
    edits: tuple[Edit, ...]
    note: str = ""
    risk: str = ""
    also: tuple[Fix, ...] = ()
    awaits: frozenset[ast.AST] = frozenset()
    goes_last: bool = False
    needs: tuple[Fix, ...] = ()
    seeds_entry: bool = False  # It seeds all the streams that it can, so a file gets one such fix in a round.

    @property
    def unsafe(self) -> bool:
        return bool(self.risk)

    @property
    def pins(self) -> bool:
        return REPEATS in self.note

    @property
    def path(self) -> Path:
        return self.edits[0].site.file.path


@dataclass
class Finding:
    """`fixes` are alternatives, the best first. `subject` tells apart two findings of one rule at one place."""

    site: Site
    message: str
    help: str
    fixes: list[Fix] = field(default_factory=list)
    subject: str = ""
    run: Run | None = None
    related: set[Path] = field(default_factory=set)
    rule: str = ""
    entry: Path | None = None  # The script of `run`, which does not outlast the analysis.
    imported: frozenset[Path] = frozenset()  # For a rule about seeding, all that the entry point imports.
    is_minor: bool = False  # For a doubt: its entry point does not train, so a summary names it last.
    others: list[tuple[Site, str]] = field(default_factory=list)  # For a baseline, its other places and their messages.

    def concerning(self, run: Run, *visits: Visit[Any] | None) -> Finding:
        """Tie the finding to an entry point, and to the files on the way to these visits."""
        self.run = run
        for visit in filter(None, visits):
            self.related.update(frame.site.file.path for frame in visit.context.stack)
            self.related.add(visit.effect.site.file.path)
        return self


class Change(NamedTuple):
    """A fix that was made, and where it is in the file as that now stands."""

    path: Path
    place: str
    title: str
    note: str


def mended_ops(findings: Iterable[Finding]) -> set[ast.AST]:
    """What `Fix.awaits` is held against."""
    safe = (finding for finding in findings if any(not fix.unsafe for fix in finding.fixes))
    return {finding.site.node for finding in safe if finding.rule == "nondeterministic-op"}


def settle_safety(findings: list[Finding]) -> None:
    """A fix is unsafe if it awaits one that will not be made: the op is suppressed, say, or its file is not named."""
    known, risk = None, "the program would raise at an op that is not replaced"
    while known != (known := mended_ops(findings)):
        for finding in findings:
            finding.fixes = [fix if fix.awaits <= known else replace(fix, risk=risk) for fix in finding.fixes]


def some(*fixes: Fix | None) -> list[Fix]:
    return [fix for fix in fixes if fix is not None]


def first_of_each(findings: Iterable[Finding]) -> list[Finding]:
    """One finding per cause, however many entry points lead to it."""
    found: dict[object, Finding] = {}
    for finding in findings:
        kept = found.setdefault((finding.site.node, finding.subject), finding)
        kept.related |= finding.related
        if finding.run and finding.run.entry and kept is not finding:
            kept.related.add(finding.run.entry.file.path)
    return list(found.values())
