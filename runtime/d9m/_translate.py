"""Turn a framework's refusal into a `NondeterminismError`."""

import textwrap
from collections.abc import Callable
from traceback import FrameSummary
from typing import Any

from d9m import _frames, _tables
from d9m._errors import NondeterminismError, Refusal
from d9m.tf import _refusals as tf_refusals
from d9m.torch import _refusals as torch_refusals

_WIDTH = 100


def translate(error: BaseException) -> BaseException:
    """Return a `NondeterminismError` caused by `error` if that is a refusal, and otherwise `error` itself."""
    if isinstance(error, NondeterminismError):
        if error.__cause__ is None and error.__suppress_context__:
            error.__cause__ = error.__context__  # Keras re-raises whatever passes through it `from None`.
        return error
    refusal = torch_refusals.recognise(error) or tf_refusals.recognise(error)
    if refusal is None:
        return error
    frames = _frames.leading_to(error)
    place = _frames.users_frame(frames)
    translated = NondeterminismError(_message(_tables.explain(refusal, frames, place), place))
    translated.__cause__ = error
    return translated


def translating(function: Callable[..., Any], when: Callable[[], bool] = lambda: True) -> Callable[..., Any]:
    """Wrap a framework's function so that its callers can catch a refusal as a `NondeterminismError`."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if when() and (translated := translate(error)) is not error:
                raise translated from error
            raise

    return wrapper


def _message(refusal: Refusal, place: FrameSummary | None) -> str:
    blocks = [f"`{refusal.op}` {refusal.problem}"]
    if place is not None:
        heading = f"  {_frames.short_path(place.filename)}:{place.lineno}, in {place.name}"
        blocks.append(f"{heading}\n    {place.line}" if place.line else heading)
    blocks.append(f"{_paragraph('  why:  ', refusal.why)}\n{_paragraph('  help: ', refusal.remedy)}")
    return "\n\n".join(blocks)


def _paragraph(label: str, text: str) -> str:
    return textwrap.fill(
        text.removesuffix(".") + ".",
        _WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )
