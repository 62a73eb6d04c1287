"""Reseed each epoch of Lightning's `fit`, and keep every rank's state in its checkpoints."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from d9m._adapters.torch import distributed
from d9m._adapters.torch.workers import retire_workers
from d9m._core import streams

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class _Hooks:
    state_key = "d9m.Seeder"

    def __init__(self, seeder: Any, checked: Callable[[object], dict[str, Any]]) -> None:
        self._seeder, self._checked = seeder, checked
        self._loaded: list[dict[str, Any]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return make, (self._seeder, self._checked)  # The class has no name by which pickle could find it.

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if trainer.world_size > 1:
            self._seeder._group_rank = trainer.global_rank  # Not every strategy has a process group.

    def state_dict(self) -> dict[str, Any]:
        """Every rank is asked, but only what rank 0 returns is written."""
        states = [self._seeder.state_dict()]
        if (group := distributed.process_group()) and group.get_world_size() > 1:
            own, states = states[0], states * group.get_world_size()
            group.all_gather_object(states, own)
        return {"ranks": states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = [self._checked(each) for each in state_dict["ranks"]]

    def on_train_start(self, trainer: Any, module: Any) -> None:
        # No sooner, since Lightning draws as it sets the loaders up.
        loaded, self._loaded = self._loaded, []
        if loaded:
            rank = self._seeder._rank()
            self._seeder.load_state_dict(next((each for each in loaded if each["rank"] == rank), loaded[0]))
        if _skips_the_epoch_hook(trainer.fit_loop):
            _prepare_loaders(trainer)
            self.on_train_epoch_start(trainer, module)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._loaded = []  # `test` reads a checkpoint too, and a later `fit` must not resume from that.

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._seeder.reseed("train", trainer.current_epoch)
        loop = trainer.fit_loop
        # Validation at the end of an epoch draws nothing that training goes on from.
        is_interleaved = trainer.val_check_interval != 1.0 or type(trainer.val_check_interval) is int
        for owner in (loop, loop.epoch_loop.val_loop) if is_interleaved else (loop,):
            for loader in getattr(owner._combined_loader, "flattened", ()):
                retire_workers(loader)
        if _has_begun_its_pass(trainer):
            iter(loop._data_fetcher)


def _skips_the_epoch_hook(loop: Any) -> bool:
    """From a checkpoint at an epoch's last batch, Lightning goes on to the next epoch, and tells no callback."""
    batches = loop.epoch_loop
    is_at_batch_end = getattr(loop, "restarted_mid_epoch", False) and batches.restarted_on_train_batch_end
    return bool(is_at_batch_end and batches.batch_progress.is_last_batch)


def _prepare_loaders(trainer: Any) -> None:
    """What Lightning does before `on_train_epoch_start`."""
    trainer.fit_loop.setup_data()
    for loader in trainer.fit_loop._combined_loader.flattened:
        for owner in loader, getattr(loader, "batch_sampler", None):
            if set_epoch := getattr(getattr(owner, "sampler", None), "set_epoch", None):
                set_epoch(trainer.current_epoch)
    # Before the first batch, it also starts the validation loader to count its batches, and that draws a seed.
    validation = trainer.fit_loop.epoch_loop.val_loop
    count = validation.increment_progress_to_evaluation_end
    validation.increment_progress_to_evaluation_end = functools.partial(_undoing_draws, count)


def _undoing_draws(call: Callable[[], None]) -> None:
    before = streams.read()
    call()
    streams.assign(None, before)


def _has_begun_its_pass(trainer: Any) -> bool:
    """For the first epoch of a run, Lightning starts the loader before this hook, and before the sampler's `set_epoch`.

    For the others it does so after both, so the first epoch after a resume would get other data.
    """
    loop = trainer.fit_loop
    is_first = trainer.current_epoch == 0 or loop.epoch_loop.restarting or getattr(loop, "is_resuming", False)
    return bool(is_first) and loop._data_fetcher.iterator is not None


def make(seeder: Any, checked: Callable[[object], dict[str, Any]]) -> Any:
    imported = tuple(name for name in _PACKAGES if name in sys.modules)
    return _callback_class(imported or (_PACKAGES[importlib.util.find_spec("lightning") is None],))(seeder, checked)


@functools.cache
def _callback_class(packages: tuple[str, ...]) -> type:
    """Lightning comes under two names, and each `Trainer` accepts only its own `Callback`."""
    bases = (importlib.import_module(name).Callback for name in packages)
    return type("SeederCallback", (_Hooks, *dict.fromkeys(bases)), {"__module__": __name__})
