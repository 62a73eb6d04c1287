"""PyTorch's global streams."""

from contextlib import ExitStack
from types import ModuleType


def seed(torch: ModuleType, seed: int, undo: ExitStack) -> None:
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_initialized():
        undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    else:
        _save_queued_seeds(torch.cuda, undo)
    torch.manual_seed(seed)


def _save_queued_seeds(cuda: ModuleType, undo: ExitStack) -> None:
    """Reading CUDA's state would start CUDA and break a later fork. Until it starts, its state is a queue of seeds."""
    queue = getattr(cuda, "_lazy_seed_tracker", None)
    if queue is None:
        return
    saved = dict(vars(queue))

    @undo.callback
    def restore() -> None:
        vars(queue).update(saved)
        if cuda.is_initialized():
            for apply_seed, _ in filter(None, queue.get_calls()):
                apply_seed()
