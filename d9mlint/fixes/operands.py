"""Turning `x.method(a)` or `x @ a` into `function(x, a)`.

Only the text between the operands is replaced, so that fixes inside them, and along a chain, go into the same round.
"""

import ast
import re

from d9mlint.fixes.syntax import CannotEdit
from d9mlint.source.files import Site
from d9mlint.source.splice import Splice

_BLANK = r"(?:\s|\\|#[^\r\n]*[\r\n])*"
_CLOSING = rf"(?P<closing>(?:{_BLANK}\))*)(?P<gap>{_BLANK})"  # The parentheses around the first operand.
_METHOD = re.compile(rf"{_CLOSING}\.[ \t]*\w+[ \t]*\((?P<inside>{_BLANK})")
_OPERATOR = re.compile(rf"{_CLOSING}@[ \t]*")
_PAST_STATEMENTS = 10  # Beyond the rank of any statement or import that is inserted at the same offset.


def unbind(site: Site, callee: str) -> list[Splice]:
    file, node = site.file, site.node
    start, end = file.span(node)
    if isinstance(node, ast.BinOp):
        found = _OPERATOR.match(file.text, file.span(node.left)[1])
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        found = _METHOD.match(file.text, file.span(node.func.value)[1])
        if any(file.span(argument)[1] == end for argument in node.args):  # A generator that shares the parentheses.
            raise CannotEdit
    else:
        raise CannotEdit
    if found is None:
        raise CannotEdit
    opening = f" {callee}(" if file.text[start - 1 : start].isalnum() else f"{callee}("
    gap, cut, closing = found["gap"], found.end(), []
    if isinstance(node, ast.BinOp):
        is_last_on_line = file.text[cut] in "\r\n"
        between = f",{gap}" if _breaks(gap) else "," if is_last_on_line else ",  " if file.text[cut] == "#" else ", "
        closing = [Splice(end, end, ")", -_PAST_STATEMENTS - start)]
    else:
        inside, cut = found["inside"], found.start("inside")
        if not (node.args or node.keywords):
            between = gap if "#" in gap else ""
        elif _breaks(inside):
            between = f",{gap}" if "#" in gap else ","
            if not _breaks(file.text[start : found.end("gap")]):
                opening += file.newline + re.split(r"[\r\n]", inside)[-1]
        else:
            between = f",{gap}" if _breaks(gap) else ", "
    # Of the calls that start at one offset, the longest opens first.
    opened = Splice(start, start, opening, _PAST_STATEMENTS + len(file.text) - end)
    return [opened, Splice(found.end("closing"), cut, between), *closing]


def _breaks(text: str) -> bool:
    return "\n" in text or "\r" in text
