"""PyTorch's global streams, read and written without starting a device."""

import functools
from types import ModuleType
from typing import Any

from d9m._seeder.generators import Kind, from_hex, to_hex, whole_twister
from d9m._seeder.keys import Key, number

_STARTED_LAZILY = ("cuda", "xpu")


def _seed(torch: ModuleType, key: Key) -> None:
    torch.manual_seed(number(key, 63))
    torch.set_rng_state(whole_twister(torch.get_rng_state(), key))


def _read(torch: ModuleType) -> dict[str, Any]:
    state = {"seed": torch.initial_seed(), "cpu": to_hex(torch.get_rng_state())}
    for name in _STARTED_LAZILY:
        if hasattr(torch, name) and getattr(torch, name).is_initialized():
            state[name] = [to_hex(each) for each in getattr(torch, name).get_rng_state_all()]
    if _has_mps(torch):
        state["mps"] = to_hex(torch.mps.get_rng_state())
    return state


def _write(torch: ModuleType, state: dict[str, Any]) -> None:
    torch.manual_seed(state["seed"])  # For the devices that had not started, and so had drawn nothing.
    torch.set_rng_state(from_hex(state["cpu"]))
    for name in _STARTED_LAZILY:
        if name in state and hasattr(torch, name):
            # As a device starts, it runs the queued `set_rng_state` calls and then the latest seed, which would undo
            # them. So the states take the seed's place in the queue, where a later seed replaces them in turn.
            backend = getattr(torch, name)
            backend._lazy_call(functools.partial(_write_devices, backend, state["seed"], state[name]), seed_all=True)
    if "mps" in state and _has_mps(torch):
        torch.mps.set_rng_state(from_hex(state["mps"]))


def _write_devices(backend: ModuleType, seed: int, states: list[str]) -> None:
    for index, generator in enumerate(backend.default_generators):
        if index < len(states):
            generator.set_state(from_hex(states[index]))
        else:
            generator.manual_seed(seed)


def _has_mps(torch: ModuleType) -> bool:
    return hasattr(torch, "mps") and torch.backends.mps.is_available() and not torch.mps._is_in_bad_fork()


STREAMS = Kind(_seed, _read, _write)
