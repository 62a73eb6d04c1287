"""Whether a generator got from one state to another by drawing, as opposed to being seeded or restored."""

import _random
import sys
from collections.abc import Callable, Hashable
from typing import Any

State = tuple[int, ...] | dict[str, Any] | bytes  # Python's, NumPy's or PyTorch's.

NEAR = 2**18  # How many outputs to search when nothing says how many were drawn.


def python_state(generator: _random.Random) -> tuple[int, ...]:
    return _random.Random.getstate(generator)


def state_of(generator: Any) -> State | None:
    if isinstance(generator, _random.Random):
        return python_state(generator)
    if (torch := sys.modules.get("torch")) and isinstance(generator, torch.Generator):
        return bytes(generator.get_state().tolist()) if generator.device.type == "cpu" else None
    bits = getattr(generator, "_bit_generator", generator)
    return dict(bits.state) if hasattr(bits, "random_raw") else None


def mark(state: Any) -> Hashable:
    """A form of a state that can be compared."""
    if isinstance(state, dict):
        return tuple(map(mark, state.values()))
    comparable: Hashable = state.tobytes() if hasattr(state, "tobytes") else state
    return comparable


def follows(before: State, after: Any, reach: int = NEAR) -> bool:
    """A state follows itself. One that lies more than about `reach` outputs on is taken not to."""
    if isinstance(before, bytes):
        return bool(before[:8] == after[:8])  # The seed.
    if isinstance(before, tuple):
        return _occurs(_python_outputs(after)(3), _python_outputs(before), reach)
    name = before["bit_generator"]
    if after["bit_generator"] != name or not hasattr(sys.modules["numpy.random"], name):
        return False
    if name.startswith("PCG64"):  # Each seed has its own increment, which draws leave alone.
        return bool(before["state"]["inc"] == after["state"]["inc"])
    return _occurs(_numpy_outputs(after)(3), _numpy_outputs(before), reach)


def _python_outputs(state: tuple[int, ...]) -> Callable[[int], bytes]:
    generator = _random.Random(0)
    generator.setstate(state)
    return lambda count: generator.getrandbits(32 * count).to_bytes(4 * count, "little")


def _numpy_outputs(state: dict[str, Any]) -> Callable[[int], bytes]:
    bits = getattr(sys.modules["numpy.random"], state["bit_generator"])(0)
    bits.state = state
    return lambda count: bits.random_raw(count).tobytes()


def _occurs(needle: bytes, outputs: Callable[[int], bytes], reach: int) -> bool:
    seen, count = b"", 2048
    while True:
        seen = seen[-len(needle) :] + outputs(count)
        if needle in seen:
            return True
        reach -= count
        if reach <= 0:
            return False
        count = min(2 * count, 2**16)
