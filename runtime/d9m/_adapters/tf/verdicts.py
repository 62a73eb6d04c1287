"""Judge one use of a hazardous op: raise, warn, or let it run."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from d9m._adapters.tf.hazards import Hazard, Kernels, offence_of
from d9m._core import errors, report, scopes
from d9m._core.errors import NondeterminismError, Offence, Place
from d9m._core.scopes import Policy

_OUT_OF_REACH = (
    ' Neither `allow` nor `mode="warn"` can make TensorFlow run it here: they reach only the ops that are traced under '
    "them, and that can move to the CPU."
)


class Suspect(NamedTuple):
    """An op in a graph, with the hazards whose conditions it meets."""

    hazards: Sequence[Hazard]
    place: Place
    device: str  # As the program asked for it. Empty if that is left to the caller.
    watched: bool = False  # It was traced under a guard.
    moved: bool = False  # That guard excused it, and put it on the CPU.


def policy() -> Policy | None:
    scope = scopes.current()
    return scope.policy if scope else None


def is_excused(offence: Offence) -> bool:
    options = policy()
    return options is not None and (options.mode == "warn" or options.allows(offence))


def is_cpu(device: str) -> bool:
    return "CPU" in device.upper()


def reached(hazards: Sequence[Hazard], device: str, options: Policy) -> list[Hazard]:
    """The hazards of the kernels that run on `device`, or would on a machine with a GPU."""
    on_gpu = not is_cpu(device) and (options.preview or _has_gpu())
    return [hazard for hazard in hazards if on_gpu or hazard.kernels is not Kernels.GPU]


def judge(suspect: Suspect, callers_device: str, options: Policy) -> None:
    """Before a graph runs, report what TensorFlow will not."""
    is_mended = suspect.moved and options.mode != "warn"  # A list of offenders must still have it.
    hazards = reached(suspect.hazards, "CPU" if is_mended else suspect.device or callers_device, options)
    if not hazards:
        return
    if hazards[0].silent or suspect.moved:
        report.offend(offence_of(hazards[0]), suspect.place)
    elif options.preview:
        _refuse(suspect, hazards[0])


def blame(suspect: Suspect, callers_device: str, error: Any) -> None:
    """If a graph's error is TensorFlow's refusal of this op, raise ours."""
    hazard = suspect.hazards[0]
    is_spared = hazard.kernels is Kernels.GPU and (suspect.moved or is_cpu(suspect.device or callers_device))
    if hazard.refusal and hazard.refusal in error.message and not is_spared:
        _refuse(suspect, hazard, error)


def _refuse(suspect: Suspect, hazard: Hazard, cause: BaseException | None = None) -> None:
    """Raise for an op that TensorFlow refuses. Once it is in a graph, no option can change that."""
    offence = offence_of(hazard)
    if is_excused(offence):
        offence = offence._replace(remedy=f"{offence.remedy.removesuffix('.')}.{_OUT_OF_REACH}", names=())
    elif not suspect.watched:
        offence = offence._replace(names=())
    raise NondeterminismError(errors.describe(offence, suspect.place)) from cause


@functools.cache
def _has_gpu() -> bool:
    """This is first asked when an op runs, after which the devices cannot change."""
    return bool(tf.config.get_visible_devices("GPU"))
