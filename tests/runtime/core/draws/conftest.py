import random
import re
import runpy
import warnings

import numpy as np
import pytest

import d9m
from d9m._adapters import python


@pytest.fixture
def entropy(monkeypatch):
    """Global streams as a new process has them, whatever earlier tests have seeded."""
    torch = pytest.importorskip("torch")
    states = random.getstate(), np.random.get_bit_generator(), torch.get_rng_state()
    random.seed()
    monkeypatch.setattr(python, "_entropy", python.PYTHON.read(random))
    np.random.set_bit_generator(np.random.MT19937())
    torch.default_generator.manual_seed(random.SystemRandom().getrandbits(62) | 2**62)
    for backend in torch.cuda, torch.xpu:
        monkeypatch.setattr(backend, "_lazy_seed_tracker", type(backend._lazy_seed_tracker)())
    yield
    random.setstate(states[0])
    np.random.set_bit_generator(states[1])
    torch.set_rng_state(states[2])


@pytest.fixture
def check(entropy, tmp_path):
    """Run a program, guarded from its line `# guard` on. Each line `# warns: TEXT` must warn once, and no other."""

    def check(source):
        before, _, after = source.rpartition("# guard\n")
        lines = [
            "import copy, pickle, random, time, d9m, numpy as np, torch",
            *before.splitlines(),
            "with d9m.guard():",
            *(f"    {line}" for line in after.splitlines()),
        ]
        (path := tmp_path / "program.py").write_text("\n".join(lines))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            runpy.run_path(str(path), run_name="__main__")
        ours = [each for each in caught if each.category is d9m.NondeterminismWarning]
        found = sorted((each.lineno, each.filename, str(each.message)) for each in ours)
        marks = [(row, match[1]) for row, line in enumerate(lines, 1) if (match := re.search("# warns: (.+)", line))]
        assert [each[:2] for each in found] == [(row, str(path)) for row, _ in marks], found
        for (_, text), (*_, message) in zip(marks, found, strict=True):
            assert text in re.sub("# warns: .+", "", message)

    return check
