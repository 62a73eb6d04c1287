"""A tree that is parsed in pieces is the tree of the whole file, to the last column."""

import ast
from pathlib import Path

import pytest
from harness import ROOT

from d9mlint.analysis.modules import outline_of
from d9mlint.engine.skeletons import survey_of
from d9mlint.engine.watching import WatchedFile
from d9mlint.source.files import SourceFile

TEXTS = {
    "plain": 'def f():\n """Doc."""\n x = 1\n return x  # Why.\n\nclass A:\n async def g(self):\n  a\n  b',
    "on the header's row": "def é(a='é',\n      b=1): é = 1; return (é,\n 'é');\nx = 1\n",
    "in blocks": "try:\n\tif a:\n\t\tdef f():\n\t\t\ta\n\t\t\tb\nexcept E:\n\tdef f():\n\t\ta\n\t\tb\n",
    "decorated": "@a\ndef f():\n    @b\n    def g():\n        pass\n    return g\n",
    "an odd decorator": "def f():\n    @(\n        b)\n    def g():\n        pass\n    return g\n",
    "strings at the margin": 'class A:\n def f(self):\n  x = """\ndef g():\n"""\n  return f"""{x}\n{x!r}"""\n',
    "other line ends": "class A:\r\n    def f(self):\r\n        a\r        b\r\n\r\ndef g():\r    a\r    b\r",
    "form feeds": "\fdef f():\n    a\n\f\n    b\nclass A:\n\f    def g(self):\n        a\n        b\n",
    "backslashes": "class A:\n    \\\ndef f(self): \\\n  a; b = \\\n 1 \\\n\n    def g(self):\n     a\n     b \\\n\n",
    "real code": (ROOT / "d9mlint/analysis/flow.py").read_text(encoding="utf-8"),
}


def stand_in(text, *, surveyed):
    survey = survey_of(outline_of(ast.parse(text))) if surveyed else None
    return WatchedFile(SourceFile(Path("a.py"), text), survey, frugal=True)


@pytest.mark.parametrize("surveyed", [True, False])
@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_the_pieces_make_the_whole(text, surveyed):
    file = stand_in(text, surveyed=surveyed)
    assert ast.dump(file.tree, include_attributes=True) == ast.dump(ast.parse(text), include_attributes=True)


@pytest.mark.parametrize(
    "use",
    [len, list, tuple, bool, reversed, lambda b: b[0], lambda b: [*b], lambda b: [1] + b, lambda b: 1 in b],  # noqa: RUF005
)
def test_any_use_of_a_body_counts_as_reading_it(use):
    file = stand_in(TEXTS["plain"], surveyed=True)
    assert file.functions_read() is None
    function = file.tree.body[1].body[0]
    assert file.functions_read() == []
    use(function.body)
    assert (file.functions_read(), len(function.body), file.is_read_whole) == ([1], 2, False)


@pytest.mark.parametrize("use", [lambda f: f.text, lambda f: f.lines, lambda f: f.place(1), lambda f: f.content])
def test_any_use_of_the_text_counts_as_reading_all(use):
    file = stand_in(TEXTS["plain"], surveyed=True)
    use(file)
    assert file.is_read_whole
