"""Pick a seed that all ranks agree on, and tell it.

Ranks agree through a key-value store, where the first to come sets the seed. A broadcast would hang if one rank came
late or never, and under NCCL it would start CUDA.
"""

import importlib
import itertools
import os
import sys
from datetime import timedelta
from typing import Any

from d9m._seeder import ranks

_VARIABLE = "D9M_PICKED_SEED"  # For ranks that this process starts by running its script again, as Lightning does.
_inherited = os.environ.get(_VARIABLE, "")

turns = itertools.count()  # Each rank's first `Seeder()` gets one seed, each rank's second another.


def pick(turn: int) -> int | None:
    """None if there are other ranks, and no way to reach them yet."""
    group = ranks.process_group()
    rank, size = (group.get_rank(), group.get_world_size()) if group else ranks.from_launcher()
    seed = int.from_bytes(os.urandom(4), "little")
    if size == 1:
        if turn == 0:
            os.environ[_VARIABLE] = str(seed)
    elif store := _torchruns_store():
        seed = _agree(store, turn, seed)
    elif turn == 0 and _inherited.isdecimal():
        return int(_inherited)
    elif group:
        seed = _agree(group.distributed_c10d._get_default_store(), turn, seed)
    else:
        return None
    if rank == 0:
        print(f"d9m: picked the seed {seed}. To repeat this run, use `d9m.Seeder({seed})`.", file=sys.stderr)
    return seed


def _agree(store: Any, turn: int, seed: int) -> int:
    return int(store.compare_set(f"d9m/seed/{turn}", "", str(seed)))


def _torchruns_store() -> Any:
    """It is there before `init_process_group`, which connects to the same address."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return importlib.import_module("torch.distributed").TCPStore(*address, timeout=timedelta(minutes=5))
