"""The jobs of a Hydra sweep, which may all run in one process."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from d9m._core.patches import intercept
from d9m._core.recorder import Recorder

SWEEPERS = "hydra.plugins.sweeper"


def watch_sweeps(recorder: Recorder, undo: ExitStack) -> None:
    def validate(original: Callable[..., None], sweeper: Any, batch: Sequence[Sequence[str]]) -> None:
        recorder.jobs += batch
        original(sweeper, batch)

    intercept(sys.modules[SWEEPERS].Sweeper, "validate_batch_is_legal", validate, undo)
