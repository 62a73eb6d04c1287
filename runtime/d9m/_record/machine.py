"""The versions, hardware and threads that equal bits depend on."""

import atexit
import contextlib
import os
import sys
from typing import Any

from d9m._record.log import Log

_LIBRARIES = (
    *("accelerate", "jax", "jaxlib", "keras", "lightning", "numpy", "pandas", "pytorch_lightning", "scipy", "sklearn"),
    *("tensorflow", "tf_keras", "torch", "torchvision", "transformers", "triton"),
)
_VARIABLES = (
    *("CUBLAS_WORKSPACE_CONFIG", "MKL_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("TF_ENABLE_ONEDNN_OPTS", "TF_NUM_INTEROP_THREADS", "TF_NUM_INTRAOP_THREADS", "XLA_FLAGS"),
)


def describe_at_exit(log: Log) -> None:
    atexit.register(log.careful(describe), log)


def describe(log: Log) -> None:
    facts: dict[str, Any] = {"python": sys.version.split()[0]}
    for name in _LIBRARIES:
        if (module := sys.modules.get(name)) is not None:
            facts[name] = vars(module).get("__version__")
    facts |= {name: os.environ.get(name) for name in _VARIABLES}
    facts["cores"] = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(AttributeError):  # Older releases lack some of these.
        if facts.get("torch"):
            _torch(sys.modules["torch"], facts)
        if facts.get("tensorflow"):
            _tensorflow(sys.modules["tensorflow"], facts)
    log.write("machine", facts={name: str(value) for name, value in facts.items() if value is not None})


def _torch(torch: Any, facts: dict[str, Any]) -> None:
    facts["torch threads"] = torch.get_num_threads()
    if torch.cuda.is_initialized():
        facts |= {"gpu": torch.cuda.get_device_name(), "cuda": torch.version.cuda}
        facts["cudnn"] = torch.backends.cudnn.version()
    facts["torch instructions"] = torch.backends.cpu.get_cpu_capability()


def _tensorflow(tf: Any, facts: dict[str, Any]) -> None:
    facts["tensorflow threads"] = tf.config.threading.get_intra_op_parallelism_threads() or "default"
    for device in tf.config.list_physical_devices("GPU")[:1]:
        facts["gpu"] = tf.config.experimental.get_device_details(device).get("device_name")
