"""Rewriting one expression or statement with libcst."""

import libcst as cst

_TIGHT = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


class CannotEdit(Exception):
    """This fix cannot be made here. The finding stays."""


def parses(text: str) -> bool:
    """Whether libcst, which knows the newest grammar, accepts a file."""
    if len(text) > 500_000 or max(map(len, text.split("\n"))) > 2000:
        return False  # libcst is slow, and very long expressions crash it.
    try:
        cst.parse_module(text)
    except Exception:  # Besides its own errors, it lets those of `ast.literal_eval` and of recursion through.
        return False
    return True


def statement(text: str) -> str:
    try:
        return _render(cst.parse_statement(text)).rstrip("\n")
    except cst.ParserSyntaxError as error:
        raise CannotEdit from error


def wrap(text: str, callee: str, extra: str) -> str:
    call = _call(f"{callee}(_, {extra})" if extra else f"{callee}(_)")
    return _render(call.with_deep_changes(call.args[0], value=_expression(text)))


def set_argument(text: str, keyword: str, position: int | None, code: str, *, bare: bool) -> str:
    call, value = _call(text), _expression(code)
    arguments = list(call.args)
    plain = [argument for argument in arguments if not argument.keyword and argument.star != "**"]
    existing = next((a for a in arguments if a.keyword and a.keyword.value == keyword), None)
    if existing is None and position is not None and position < len(plain):
        if any(argument.star for argument in plain[: position + 1]):
            raise CannotEdit
        existing = plain[position]
    if existing is not None:
        return _render(call.with_deep_changes(existing, value=value))
    if bare and len(arguments) == len(plain) == position:
        new = cst.Arg(value)
    elif keyword:
        new = cst.Arg(value, cst.Name(keyword), _TIGHT)
    else:
        raise CannotEdit
    if arguments:
        arguments[-1], new = _follow(arguments[-1], new, call)
    return _render(call.with_changes(args=[*arguments, new]))


def _follow(last: cst.Arg, new: cst.Arg, call: cst.Call) -> tuple[cst.Arg, cst.Arg]:
    """Add an argument after the last one, in the same layout."""
    if isinstance(last.value, cst.GeneratorExp) and not last.value.lpar:
        last = last.with_changes(value=last.value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()]))
    closing = last.comma.whitespace_after if isinstance(last.comma, cst.Comma) else last.whitespace_after_arg
    opening = call.whitespace_before_args
    shares_line = any(isinstance(a.comma, cst.Comma) and "\n" not in _render(a.comma) for a in call.args[:-1])
    if (
        isinstance(closing, cst.ParenthesizedWhitespace)
        and isinstance(opening, cst.ParenthesizedWhitespace)
        and not shares_line
    ):
        # A comment stays with the argument that it follows.
        between: cst.BaseParenthesizableWhitespace = closing.with_changes(last_line=opening.last_line)
        closing = closing.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=())
    elif len(call.args) > 1 and not shares_line and isinstance(comma := call.args[-2].comma, cst.Comma):
        between = comma.whitespace_after  # The call ends on its last argument's line.
        if isinstance(between, cst.ParenthesizedWhitespace):
            between = between.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=())
        if isinstance(closing, cst.ParenthesizedWhitespace):
            between = cst.SimpleWhitespace(" ")
    else:
        between = cst.SimpleWhitespace(" ")
    if isinstance(last.comma, cst.Comma):
        new = new.with_changes(comma=cst.Comma(whitespace_after=closing))
    else:
        new = new.with_changes(whitespace_after_arg=closing)
    return last.with_changes(
        comma=cst.Comma(whitespace_after=between), whitespace_after_arg=cst.SimpleWhitespace("")
    ), new


def _expression(text: str) -> cst.BaseExpression:
    """An expression may span lines only because of brackets around it, so it is parsed inside a pair."""
    try:
        holder = cst.parse_expression(f"[{text}]")
    except cst.ParserSyntaxError as error:
        raise CannotEdit from error
    if not isinstance(holder, cst.List) or len(holder.elements) != 1 or _render(holder) != f"[{text}]":
        raise CannotEdit
    return holder.elements[0].value


def _call(text: str) -> cst.Call:
    call = _expression(text)
    if not isinstance(call, cst.Call):
        raise CannotEdit
    return call


def _render(node: cst.CSTNode) -> str:
    return cst.Module([]).code_for_node(node)
