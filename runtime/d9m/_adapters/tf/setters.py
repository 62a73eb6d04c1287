"""Keep TensorFlow's switch on while a guard is open."""

from contextlib import ExitStack

from tensorflow.python.util import _pywrap_determinism

from d9m._adapters.tf import origins
from d9m._core import report
from d9m._core.wrappers import Function, patch


def hold(undo: ExitStack) -> None:
    """This is under `disable_op_determinism`, which callers may have imported by name."""
    patch(_pywrap_determinism, "enable", _keeping_on, undo)


def _keeping_on(enable: Function) -> Function:
    def keep(on: bool) -> None:
        if on:
            enable(on)
            return
        report.caution(
            "this line turns op determinism off, and the guard has kept the switch as it was",
            "Without it, many GPU kernels add in no fixed order.",
            "Remove this call. To accept one op that varies, use `guard(allow=[...])`.",
            origins.here(),
            topic="switch",
        )

    return keep
