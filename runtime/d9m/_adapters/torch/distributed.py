"""PyTorch's process groups: agree on a value, and keep NCCL from summing inside the NVLink switch."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from types import ModuleType
from typing import Any

from d9m._core import report
from d9m._core.patches import fail_safe, intercept, set_variable

# Excluding leaves the ring, which serves every collective. NCCL reads this for each communicator, whereas it would keep
# `NCCL_NVLS_ENABLE` for the life of the process.
_ALGORITHMS = "^NVLS,NVLSTree"
_WHAT = "NCCL's collectives"
_LAYOUT = "their sums repeat only on the same GPUs, links and order of ranks"


def process_group() -> ModuleType | None:
    """`torch.distributed`, if the program has set it up."""
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


def has_torchruns_store() -> bool:
    """It is there before `init_process_group`, which connects to the same address."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def agree(name: str, value: str) -> bytes:
    """The value of the first rank to come. A broadcast would hang if one came late or never, and would start CUDA."""
    distributed = importlib.import_module("torch.distributed")
    if has_torchruns_store():
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = distributed.TCPStore(*address, timeout=timedelta(minutes=5))
    else:
        store = distributed.distributed_c10d._get_default_store()
    return bytes(store.compare_set(name, "", value))


def watch_groups(c10d: ModuleType, undo: ExitStack) -> None:
    """Set nothing until there is a group, so that the program's own `os.environ.setdefault` still wins."""
    if _in_use(c10d):
        _exclude_switch(undo)
        report.unchecked(
            _WHAT,
            f"{_LAYOUT}, and a process group that was made before the guard may sum inside the NVLink switch, in no "
            f"fixed order. Open the guard first, or start the job with `NCCL_ALGO={_ALGORITHMS}`",
        )

    def make_group(make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        backend = str(inspect.signature(make).bind(*args, **kwargs).arguments.get("backend")).lower()
        if "nccl" in backend or (backend == "undefined" and c10d.is_nccl_available()):
            _exclude_switch(undo)
        group = make(*args, **kwargs)
        with fail_safe(undo):
            if _in_use(c10d):
                chosen = os.environ.get("NCCL_ALGO", _ALGORITHMS)
                kept = "" if chosen == _ALGORITHMS else f", and the guard keeps your own `NCCL_ALGO={chosen}`"
                report.unchecked(_WHAT, _LAYOUT + kept)
        return group

    intercept(c10d, "_new_process_group_helper", make_group, undo)  # It is under `init_process_group` and `new_group`.


def _in_use(c10d: ModuleType) -> bool:
    """Whether a NCCL group has more than one rank."""
    per_device, groups = c10d._pg_backend_config, list(c10d._pg_map.items())
    return any("nccl" in f"{entry[0]} {per_device.get(group)}".lower() and group.size() > 1 for group, entry in groups)


def _exclude_switch(undo: ExitStack) -> None:
    """Set the variable even to the user's own value: PyTorch would otherwise set it for good, over NCCL's files."""
    set_variable("NCCL_ALGO", os.environ.get("NCCL_ALGO") or _from_files() or _ALGORITHMS, undo)


def _from_files() -> str | None:
    for file in os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf":
        with suppress(OSError):
            for line in Path(file).read_text(errors="replace").splitlines():
                if line.startswith("NCCL_ALGO="):
                    return line.partition("=")[2]
    return None
