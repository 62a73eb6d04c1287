"""A file's stand-in notes how much of it is read."""

from pathlib import Path

import pytest

from d9mlint.engine.stand_ins import WatchedFile
from d9mlint.source.files import SourceFile

TEXT = 'def f():\n """Doc."""\n x = 1\n return x  # Why.\n\nclass A:\n async def g(self):\n  a\n  b'


@pytest.mark.parametrize(
    "use",
    [len, list, tuple, bool, reversed, lambda b: b[0], lambda b: [*b], lambda b: [1] + b, lambda b: 1 in b],  # noqa: RUF005
)
def test_any_use_of_a_body_counts_as_reading_it(use):
    file = WatchedFile(SourceFile(Path("a.py"), TEXT))
    assert file.functions_read() is None
    function = file.tree.body[1].body[0]
    assert file.functions_read() == []
    use(function.body)
    assert (file.functions_read(), len(function.body), file.is_read_whole) == ([1], 2, False)


@pytest.mark.parametrize("use", [lambda f: f.text, lambda f: f.lines, lambda f: f.place(1), lambda f: f.content])
def test_any_use_of_the_text_counts_as_reading_all(use):
    file = WatchedFile(SourceFile(Path("a.py"), TEXT))
    use(file)
    assert file.is_read_whole
