"""PyTorch's generators and global streams, read and written without starting a device.

Every random op ends in one of a few kernels. They are listened to in the dispatcher, where TorchScript and compiled
code pass too, and no Python function has to change.
"""

import functools
import importlib
import struct
import sys
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from d9m._core import digests, draws
from d9m._core.keys import Key, material, number
from d9m._core.patches import Function, intercept
from d9m._core.streams import Kind, Listener, Stream
from d9m._core.uncompiled import uncompiled

_STARTED_LAZILY = ("cuda", "xpu")
_TWISTER = struct.Struct("=624Q")  # PyTorch stores each 32-bit word of its Mersenne Twister in 64 bits.
_TWISTER_OFFSET = 24
_LEAST_ENTROPY = 2**40  # PyTorch takes 64 bits, and 53 for CUDA.
_KEY = "BackendSelect"  # Every call passes it, on its way to any device.
_OPS = (
    *("_sample_dirichlet", "_standard_gamma", "bernoulli.out", "bernoulli_.Tensor", "bernoulli_.float", "binomial"),
    *("cauchy_", "exponential_", "geometric_", "log_normal_", "multinomial", "multinomial.out", "native_dropout"),
    *("normal_", "poisson", "random_", "random_.from", "random_.to", "randperm.generator_out", "uniform_"),
    *(f"normal.{kinds}{out}" for kinds in ("Tensor_Tensor", "Tensor_float", "float_Tensor") for out in ("", "_out")),
)

_retired: list[Any] = []  # Torch frees a kernel even if it is running, unless something else holds it.


def make(key: Key) -> Any:
    generator = importlib.import_module("torch").Generator()
    _seed_generator(generator, key)
    return generator


def _seed_generator(generator: Any, key: Key) -> None:
    generator.manual_seed(number(key, 63))
    if generator.device.type == "cpu":
        generator.set_state(_whole_twister(generator.get_state(), key))


def _whole_twister(state: Any, key: Key) -> Any:
    """Fill the state of a CPU generator that was just seeded from `key`. `manual_seed` keeps 32 bits of its seed."""
    data = bytearray(state.tolist())
    if len(data) < _TWISTER_OFFSET + _TWISTER.size or _TWISTER.unpack_from(data, _TWISTER_OFFSET)[0] != number(key, 32):
        raise LookupError(f"d9m does not know the generator of torch {sys.modules['torch'].__version__}")
    _TWISTER.pack_into(data, _TWISTER_OFFSET, *struct.unpack("<624I", material((key, "twister"), 624 * 4)))
    return _from_hex(data.hex())


def _to_hex(state: Any) -> str:
    return bytes(state.tolist()).hex()


def _from_hex(text: str) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)


def _seed(torch: ModuleType, key: Key) -> None:
    torch.manual_seed(number(key, 63))
    torch.set_rng_state(_whole_twister(torch.get_rng_state(), key))


def _read(torch: ModuleType) -> dict[str, Any]:
    state = {"seed": torch.initial_seed(), "cpu": _to_hex(torch.get_rng_state())}
    for name in _STARTED_LAZILY:
        if hasattr(torch, name) and getattr(torch, name).is_initialized():
            state[name] = [_to_hex(each) for each in getattr(torch, name).get_rng_state_all()]
    if _has_mps(torch):
        state["mps"] = _to_hex(torch.mps.get_rng_state())
    return state


def _write(torch: ModuleType, state: dict[str, Any]) -> None:
    torch.manual_seed(state["seed"])  # For the devices that had not started, and so had drawn nothing.
    torch.set_rng_state(_from_hex(state["cpu"]))
    for name in _STARTED_LAZILY:
        if name in state and hasattr(torch, name):
            # As a device starts, it runs the queued `set_rng_state` calls and then the latest seed, which would undo
            # them. So the states take the seed's place in the queue, where a later seed replaces them in turn.
            backend = getattr(torch, name)
            backend._lazy_call(functools.partial(_write_devices, backend, state["seed"], state[name]), seed_all=True)
    if "mps" in state and _has_mps(torch):
        torch.mps.set_rng_state(_from_hex(state["mps"]))


def _write_devices(backend: ModuleType, seed: int, states: list[str]) -> None:
    for index, generator in enumerate(backend.default_generators):
        if index < len(states):
            generator.set_state(_from_hex(states[index]))
        else:
            generator.manual_seed(seed)


def _has_mps(torch: ModuleType) -> bool:
    return hasattr(torch, "mps") and torch.backends.mps.is_available() and not torch.mps._is_in_bad_fork()


def _start(torch: ModuleType, seed: int, undo: ExitStack) -> None:
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_initialized():
        undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    else:
        _save_queued_seeds(torch.cuda, undo)
    torch.manual_seed(seed)


def _save_queued_seeds(cuda: ModuleType, undo: ExitStack) -> None:
    """Reading CUDA's state would start CUDA and break a later fork. Until it starts, its state is a queue of seeds."""
    queue = cuda._lazy_seed_tracker
    saved = dict(vars(queue))

    @undo.callback
    def restore() -> None:
        vars(queue).update(saved)
        if cuda.is_initialized():
            for apply_seed, _ in filter(None, queue.get_calls()):
                apply_seed()


def _holds_entropy(torch: ModuleType) -> bool:
    """`torch.manual_seed` leaves a seed queued for each kind of device that has not started, in any build."""
    return torch.initial_seed() >= _LEAST_ENTROPY and not all(
        backend.is_initialized() or backend._is_in_bad_fork() or backend._lazy_seed_tracker.manual_seed_all_cb
        for backend in (torch.cuda, torch.xpu)
    )


def _own_seed(torch: ModuleType, given: int | Key) -> int | None:
    seed: int = torch.initial_seed()
    return None if seed == (given if isinstance(given, int) else number(given, 63)) else seed


def _listen(torch: ModuleType, listener: Listener, undo: ExitStack) -> None:
    if not hasattr(torch.library, "get_kernel"):  # It is below the floor, as another warning says.
        return
    seed, below = torch.initial_seed(), torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, _KEY))
    library = torch.library.Library("aten", "IMPL")
    ops: list[Any] = []

    @uncompiled
    def kernel(op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = op.redispatch(keys & below, *args, **kwargs)
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)]
        device, cuda = (result[0] if isinstance(result, tuple) else result).device, torch.cuda
        if device.type == "cpu" and (not given or given[0].initial_seed() == torch.initial_seed()):
            listener(lambda: torch.initial_seed() == seed)
        elif device.type == "cuda" and not given and cuda.is_initialized() and not cuda.is_current_stream_capturing():
            on_device = cuda.default_generators[device.index].initial_seed()
            listener(lambda: torch.initial_seed() == seed and on_device >= _LEAST_ENTROPY)
        else:
            listener(None)
        return result

    @undo.callback
    def remove() -> None:
        _retired[:] = [torch.library.get_kernel(op, _KEY) for op in ops]
        library._destroy()

    for name in _OPS:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        if op is not None and not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _KEY):
            library.impl(op, functools.partial(kernel, op), _KEY, with_keyset=True)
            ops.append(op)


def reach_entropy(torch: ModuleType, undo: ExitStack) -> None:
    """`Generator.seed` is compiled, and out of reach."""

    @uncompiled
    def seed(manual: Function, original: Function) -> Any:
        if (derived := draws.take(63)) is not None:
            return derived if manual(derived) else None  # A device's functions return nothing.
        draws.seeded_from_entropy(
            "PyTorch", "Call `torch.manual_seed(n)`. To read the seed, use `torch.initial_seed()`"
        )
        return original()

    for module in torch, torch.random, torch.cuda, torch.cuda.random, torch.xpu, torch.xpu.random, torch.mps:
        for name in filter(vars(module).get, ["seed", "seed_all"]):
            intercept(module, name, functools.partial(seed, getattr(module, f"manual_{name}")), undo)


def checksum(generator: Any) -> str:
    with sys.modules["torch"]._C.DisableTorchFunction():
        state = generator.get_state()
        return digests.checksum(digests.memory(state.data_ptr(), state.nbytes))


def checksums(torch: ModuleType) -> dict[str, str]:
    found, cuda = {"torch": checksum(torch.default_generator)}, torch.cuda
    if cuda.is_initialized() and not cuda.is_current_stream_capturing():
        found["cuda"] = checksum(cuda.default_generators[cuda.current_device()])
    return found


def _follows(before: str, after: str) -> bool:
    return before[:16] == after[:16]  # The seed.


TORCH = Kind(
    _seed_generator,
    lambda generator: _to_hex(generator.get_state()),
    lambda generator, state: generator.set_state(_from_hex(state)),
    _follows,
)
KINDS = {("torch", "Generator"): TORCH}
STREAM = Stream(
    "torch",
    "PyTorch",
    "torch",
    Kind(_seed, _read, _write, lambda before, after: _follows(before["cpu"], after["cpu"]), _listen),
    _start,
    ".cuda._lazy_seed_tracker.get_calls .cuda._lazy_call",
    plain=lambda torch, seed: torch.manual_seed(seed),
    generator=lambda torch: torch.default_generator,
    holds_entropy=_holds_entropy,
    own_seed=_own_seed,
    checksums=checksums,
)
