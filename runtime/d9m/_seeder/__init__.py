"""Independent random streams for each task, epoch, rank, worker and thread."""

import hashlib
import itertools
import json
import os
import sys
import weakref
from collections.abc import Mapping
from typing import Any, Literal, SupportsIndex, TypeVar

from d9m._adapters import lightning, numpy, python
from d9m._adapters.keras import callback
from d9m._adapters.torch import distributed
from d9m._adapters.torch import streams as torch_streams
from d9m._adapters.torch.workers import is_loader, retire_workers
from d9m._core import keys, streams
from d9m._core.keys import Key
from d9m._seeder.registered import Registered

T = TypeVar("T")

_VERSION = 1  # Of the stored state, which docs/reference.md describes.
_FIELDS = frozenset({"version", "seed", "rank", "position", "launches", "streams", "generators"})
_SEED_LIMIT = 2**128
_MAKERS = {"numpy": numpy.make, "random": python.make, "torch": torch_streams.make}
_PICKED = "D9M_PICKED_SEED"  # For ranks that this process starts by running its script again, as Lightning does.

_inherited = os.environ.get(_PICKED, "")
_turns = itertools.count()  # Each rank's first `Seeder()` gets one seed, each rank's second another.


class Seeder:
    """Derives independent random streams from one seed: per task, epoch, rank, DataLoader worker and thread.

    Making one seeds nothing; `reseed` does. With no `seed`, it picks one that all ranks agree on, and prints it.
    The rank comes from `torch.distributed` or the launcher's environment, unless `rank` gives it.
    """

    __module__ = "d9m"

    def __init__(self, seed: SupportsIndex | None = None, *, rank: SupportsIndex | None = None) -> None:
        self._given_rank = None if rank is None else _natural(rank, "the rank")
        self._group_rank: int | None = None  # Remembered for workers, which have no process group to ask.
        self._position: tuple[int | str, int, bool] | None = None  # The arguments of the last `reseed`.
        self._launches = 0  # The processes that got a copy before any `reseed`. It tells a loader's passes apart.
        self._registered: dict[str, Registered] = {}
        self._unnamed = 0
        self._turn = next(_turns) if seed is None else 0
        self._seed = _pick(self._turn) if seed is None else _natural(seed, "the seed")
        if self._seed is not None and self._seed >= _SEED_LIMIT:
            raise ValueError("the seed must be from 0 to 2**128 - 1")
        _alive.add(self)

    def __repr__(self) -> str:
        rank = "" if self._given_rank is None else f", rank={self._given_rank}"
        return f"d9m.Seeder({self._seed}{rank})"

    @property
    def seed(self) -> int:
        """The seed that was given, picked or loaded."""
        if self._seed is None:
            self._seed = _pick(self._turn)
        if self._seed is None:
            raise RuntimeError(
                "`d9m.Seeder()` cannot reach the other ranks to agree on a seed. Give it one, or call "
                "`torch.distributed.init_process_group` before you use it."
            )
        return self._seed

    def reseed(self, task: SupportsIndex | str, epoch: SupportsIndex = 0, *, shared: bool = False) -> None:
        """Seed every global stream and each registered generator for this task and epoch, whatever ran before.

        The global streams differ between ranks, unless `shared` is true.
        """
        numpy.load()
        position = (_part(task, "the task"), _natural(epoch, "the epoch"), _flag(shared))
        streams.assign(self._key(("task", *position[:2]), shared), {})
        self._position = position
        self._seed_registered(self._scope())
        for entry in self._registered.values():
            retire_workers(entry.target)

    def generator(
        self, *key: SupportsIndex | str, kind: Literal["numpy", "random", "torch"] = "numpy", shared: bool = False
    ) -> Any:
        """A new generator whose numbers depend on the seed, the key and, unless `shared` is true, the rank.

        It is a `numpy.random.Generator`, a `random.Random` or a `torch.Generator` on the CPU.
        """
        if kind not in _MAKERS:
            raise ValueError(f"`kind` must be 'numpy', 'random' or 'torch', not {kind!r}")
        derived = self._key(("generator", *(_part(each, "each part of the key") for each in key)), _flag(shared))
        return _MAKERS[kind]((derived, kind))

    def register(self, generator: T, name: str | None = None, *, shared: bool = False) -> T:
        """Seed `generator` now and at each `reseed`, keep its state in `state_dict`, and return it.

        It may also be an object that holds generators, such as a dataset or a DataLoader, or a function that takes a
        seed. Its stream follows from `name`, or with none from the order of registration.
        """
        if name is not None and not isinstance(name, str):
            raise TypeError(f"the name must be a string, not {name!r}")
        entry = Registered(generator, _flag(shared))
        if not (entry.is_function or is_loader(generator) or entry.generators()):
            raise TypeError(
                f"found no generator in this {type(generator).__name__}: register a generator, an object that holds "
                "one, or a function that takes a seed"
            )
        earlier = next((label for label, other in self._registered.items() if other.target is generator), None)
        label = (earlier or f"#{self._unnamed}") if name is None else f"'{name}'"
        entry.seed((self._key(self._scope(), shared), "registered", label), self._spared(entry))
        self._unnamed += name is None and earlier is None
        self._registered.pop(earlier or label, None)
        self._registered[label] = entry
        return generator

    def worker_init_fn(self, worker_id: int) -> None:
        """For a DataLoader: give the worker its own global streams, and reseed the generators on its dataset."""
        data = sys.modules.get("torch.utils.data")
        info = data.get_worker_info() if data else None
        # The loader draws `info.seed` for each pass, from a stream that `reseed` has seeded if it was ever called.
        launch = self._launches if self._position is None else info.seed if info else None
        scope = ("worker", self._scope(), _natural(worker_id, "the worker's id"), launch)
        streams.assign(self._key(scope, False), {})
        self._seed_registered(scope, with_shared=False)
        if info:
            dataset = Registered(info.dataset, False)
            dataset.seed((self._key(scope, False), "dataset"), self._spared(dataset))

    def state_dict(self) -> dict[str, Any]:
        """The seed, and this rank's global streams and registered generators as they stand, in plain Python values."""
        numpy.load()
        return _seal(
            {
                "seed": self.seed,
                "rank": self._rank(),
                "position": self._position and list(self._position),
                "launches": self._launches,
                "streams": streams.read(),
                "generators": {label: entry.read() for label, entry in self._registered.items()},
            }
        )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from where `state_dict` was called. If the state is refused, nothing changes.

        From another rank's state, this rank takes the seed and what is shared, and derives the rest anew.
        """
        saved = _checked(state_dict)
        if missing := [label for label, held in saved["generators"].items() if held and label not in self._registered]:
            raise ValueError(f"the state has generators that are not registered: register {', '.join(missing)} first")
        fields, before = dict(vars(self)), [(entry, entry.read()) for entry in self._registered.values()]
        try:
            with streams.restored_on_error():
                self._load(saved)
        except Exception as error:
            vars(self).update(fields)
            for entry, states in before:
                entry.write(states)
            raise ValueError(f"the state does not fit this program's generators: {error}") from error

    def lightning_callback(self) -> Any:
        """A callback for Lightning's `Trainer` that reseeds each epoch, and keeps the state in the checkpoints."""
        return lightning.make(self, _checked)

    def keras_callback(self) -> Any:
        """A callback for Keras's `fit` that reseeds each epoch, the model's random layers and the shuffle included."""
        return callback.make(self)

    def __getstate__(self) -> dict[str, Any]:
        self._rank()
        self._count_launch()
        portable = {label: entry.portable() for label, entry in self._registered.items()}
        return {**vars(self), "_seed": self.seed, "_registered": portable}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        _alive.add(self)

    def _load(self, saved: dict[str, Any]) -> None:
        self._seed, self._launches = saved["seed"], saved["launches"]
        self._position = saved["position"] and tuple(saved["position"])
        is_own = saved["rank"] == self._rank()
        is_shared = self._position is not None and self._position[2]
        # Going back to the epoch's start would repeat the numbers that this rank has drawn since.
        scope = self._scope() if is_own else ("resumed", saved["checksum"])
        if is_own or is_shared:
            # A library that the state lacks was not imported yet, and was owed the last `reseed`.
            streams.assign(self._position and self._key(self._scope(), is_shared), saved["streams"])
        else:
            streams.assign(self._key(scope, False), {})
        for label, entry in self._registered.items():
            if (is_own or entry.shared) and label in saved["generators"]:
                entry.write(saved["generators"][label])
            elif not entry.is_function:
                entry.seed((self._key(scope, entry.shared), "registered", label), self._spared(entry))

    def _rank(self) -> int:
        if self._given_rank is not None:
            return self._given_rank
        if group := distributed.process_group():
            self._group_rank = group.get_rank()
        return keys.from_launcher()[0] if self._group_rank is None else self._group_rank

    def _key(self, scope: Key, shared: bool) -> Key:
        return (self.seed, None if shared else self._rank(), scope)

    def _scope(self) -> Key:
        return ("task", *self._position[:2]) if self._position else ("start",)

    def _seed_registered(self, scope: Key, *, with_shared: bool = True) -> None:
        for label, entry in self._registered.items():
            if with_shared or not entry.shared:
                entry.seed((self._key(scope, entry.shared), "registered", label), self._spared(entry))

    def _spared(self, holder: Registered) -> set[int]:
        """A generator that is registered as shared stays so, also when it is found inside another object."""
        others = (entry for entry in self._registered.values() if entry.shared and not holder.shared)
        return {id(held.generator) for entry in others for held in entry.generators()}

    def _count_launch(self) -> None:
        self._launches += self._position is None


def _seal(fields: Mapping[str, Any]) -> dict[str, Any]:
    state = {"version": _VERSION, **fields}
    return {**state, "checksum": _checksum(state)}


def _checked(state: object) -> dict[str, Any]:
    """A copy of a sound state.

    A library that is not imported yet cannot judge its part, and most accept any numbers. Hence the checksum.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"the state must be a dict from `Seeder.state_dict()`, not {type(state).__name__}")
    version = state.get("version")
    if type(version) is int and version > _VERSION:
        raise ValueError(f"the state has version {version}, and this d9m reads up to {_VERSION}: upgrade d9mlint")
    if missing := sorted({*_FIELDS, "checksum"}.difference(state)):
        raise ValueError(f"the state is not one from `Seeder.state_dict()`: it lacks {', '.join(missing)}")
    fields = {name: state[name] for name in _FIELDS}
    try:
        is_intact = _checksum(fields) == state["checksum"]
    except (TypeError, ValueError):
        is_intact = False
    if not is_intact:
        raise ValueError("the state was damaged or edited after `Seeder.state_dict()` made it: its checksum is wrong")
    copy: dict[str, Any] = json.loads(json.dumps({**fields, "checksum": state["checksum"]}))
    return copy


def _checksum(fields: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode("ascii")).hexdigest()[:16]


def _pick(turn: int) -> int | None:
    """Pick a seed that all ranks agree on, and tell it. None if there are other ranks, and no way to reach them yet."""
    group = distributed.process_group()
    rank, size = (group.get_rank(), group.get_world_size()) if group else keys.from_launcher()
    seed = int.from_bytes(os.urandom(4), "little")
    if size == 1:
        if turn == 0:
            os.environ[_PICKED] = str(seed)
    elif turn == 0 and _inherited.isdecimal() and not distributed.has_torchruns_store():
        return int(_inherited)
    elif group or distributed.has_torchruns_store():
        seed = int(distributed.agree(f"d9m/seed/{turn}", str(seed)))
    else:
        return None
    if rank == 0:
        print(f"d9m: picked the seed {seed}. To repeat this run, use `d9m.Seeder({seed})`.", file=sys.stderr)
    return seed


def _part(value: Any, what: str) -> int | str:
    """Other types have no spelling that is sure to be the same in the next process."""
    if isinstance(value, str):
        return str.__str__(value)  # A plain string, for an enum's member and NumPy's strings too.
    return keys.integer(value, f"{what} must be an integer or a string")


def _natural(value: Any, what: str) -> int:
    result = keys.integer(value, f"{what} must be an integer")
    if result < 0:
        raise ValueError(f"{what} must not be negative, and is {result}")
    return result


def _flag(shared: bool) -> bool:
    if not isinstance(shared, bool):
        raise TypeError(f"`shared` must be True or False, not {shared!r}")
    return shared


def _before_fork() -> None:
    for seeder in list(_alive):
        seeder._count_launch()


_alive: "weakref.WeakSet[Seeder]" = weakref.WeakSet()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
