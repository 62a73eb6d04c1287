"""This process's rank, and how many there are."""

import json
import os

# The innermost launcher comes first: torchrun or Horovod may itself run under Slurm or MPI.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("LOCAL_RANK", "WORLD_SIZE"),  # Lightning's own launcher sets no `RANK`.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def from_launcher() -> tuple[int, int]:
    """The rank and the number of ranks."""
    for rank_name, size_name in _LAUNCHERS:
        rank = _variable(rank_name)
        if rank is not None and rank >= 0:  # Scripts set -1 for a run that is not distributed.
            return rank, max(_variable(size_name) or 1, rank + 1)
    return _from_tf_config() or (0, _variable("WORLD_SIZE") or 1)


def is_launched() -> bool:
    """A `RANK` with no size may be a setting of the program's, such as a matrix's rank."""
    return "TF_CONFIG" in os.environ or any(size in os.environ for _, size in _LAUNCHERS)


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(f"the environment variable {name} must be an integer, not {text!r}") from None


def _from_tf_config() -> tuple[int, int] | None:
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        if not config.get("cluster") or not config.get("task"):
            return None
        cluster, task = config["cluster"], config["task"]
        tasks = [(job, index) for job in ("chief", "worker") for index in range(len(cluster.get(job, ())))]
        own = (task["type"], int(task.get("index", 0)))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the environment variable TF_CONFIG does not give a rank: {error!r}") from None
    return (tasks.index(own), len(tasks)) if own in tasks else None
