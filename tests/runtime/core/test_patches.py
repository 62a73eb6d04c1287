"""A patch that fails takes itself out, says so once, and stops no training."""

import importlib
import sys
import warnings
from contextlib import ExitStack

import pytest
import tensorflow as tf
import torch
from renames import remove
from tensorflow.python.framework.config import disable_op_determinism

import d9m
from d9m._adapters.cuda import patches as audit
from d9m._adapters.registry import STREAMS
from d9m._core import patches
from d9m._core.patches import Patch, Patcher, wrap
from d9m._guard.process import patcher


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "acme").mkdir()
    (tmp_path / "acme" / "__init__.py").write_text("def double(x):\n    return x.real * 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("acme")
    del sys.modules["acme"]


def losses(patch, use=lambda: None):
    told = []
    own = Patcher([patch], tell=lambda what, why: told.append(f"{what}: {why}"))
    own.start()
    own.stop()
    use()
    return told


def test_a_patch_that_raises_half_way_leaves_nothing_behind(library):
    original = library.double

    def install(module, undo):
        wrap(module, "double", lambda _: lambda x: 0, undo)
        raise OSError("no")

    (told,) = losses(Patch("acme", install, "doubling", tried="acme 1"))
    assert told == "doubling: this release of `acme` made a patch fail with OSError('no'). It was tried on acme 1"
    assert library.double is original


def test_a_wrapper_that_fails_in_a_call_is_taken_out_but_not_for_the_callers_mistake(library):
    original = library.double

    def install(module, undo):
        wrap(module, "double", lambda double: lambda x: module._gone if x == 2 else double(x) + 1, undo)

    def use():
        for mistake in ["text"], []:
            with pytest.raises((AttributeError, TypeError)):
                library.double(*mistake)
        assert [library.double(x) for x in (1, 2, 1, 2)] == [3, 4, 2, 4]

    (told,) = losses(Patch("acme", install, "doubling"), use)
    assert "_gone" in told
    assert library.double is original


def test_a_module_that_has_moved_is_reported(library):
    assert losses(Patch("acme.tuner", None, "tuning")) == ["tuning: this release of `acme` has no module `acme.tuner`"]
    assert losses(Patch("acme.tuner", None, "tuning", optional=True)) == []


def test_a_mode_that_cannot_be_turned_on_raises(monkeypatch):
    monkeypatch.delattr(tf.config.experimental, "enable_op_determinism")
    with pytest.raises(d9m.NondeterminismError, match="cannot turn TensorFlow's deterministic mode on"), d9m.guard():
        pass
    assert not torch.are_deterministic_algorithms_enabled()


DECLARED = {
    record.module + name if name[0] == "." else name: record
    for record in reversed([*STREAMS, *patcher.patches])
    for name in record.needs.split()
}
GUARDS = [d9m.guard(substitute=False, preview=True), d9m.guard(0, mode="warn")]
# Without these the library's own public calls fail, as they would not if a release had renamed them.
LIBRARYS_OWN = (
    "_set_global_seed",
    "determinism.enable",
    "_algorithms",
    "._config",
    "_bad_fork",
    "_tracker",
    "get_calls",
    "_seed_seq",
)


def train():
    torch.nn.functional.dropout(torch.nn.Linear(2, 2)(torch.rand(3, 2))).sum().backward()
    weight = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        loss = weight * tf.random.stateless_uniform([], [1, 2])
    return tape.gradient(loss, weight)


@pytest.mark.parametrize("name", sorted(DECLARED))
def test_each_declared_name_is_missed_aloud_and_stops_no_training(name, monkeypatch):
    record = DECLARED[name]
    pytest.importorskip(record.module)
    assert patches.lacking(record.module, name) is None
    is_for_gpus = record.module != "triton.runtime.interpreter" and record in audit.PATCHES
    if is_for_gpus or name.endswith(LIBRARYS_OWN):
        with monkeypatch.context() as change:
            remove(name, change)
            assert patches.lacking(record.module, record.needs) == name
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for guard in GUARDS:
            guard(lambda: None)()  # Our own modules are imported while they can be.
            with ExitStack() as stack:
                stack.callback(disable_op_determinism)
                with monkeypatch.context() as change:  # The library needs it back, as if it had been renamed.
                    remove(name, change)
                    stack.enter_context(guard)
                assert train() is not None
    assert any(f"lacks `{name}`" in str(each.message) for each in caught)
