"""Keep one run from finding what another left behind, and from reporting to an experiment tracker."""

from collections.abc import Mapping
from pathlib import Path

_CACHES = (
    *("CUDA_CACHE_PATH", "CUPY_CACHE_DIR", "MIOPEN_CUSTOM_CACHE_DIR", "MIOPEN_USER_DB_PATH", "NUMBA_CACHE_DIR"),
    *("PYTORCH_KERNEL_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
    *("COMET_OFFLINE_DIRECTORY", "WANDB_DIR"),
)
_CACHES_IF_SET = ("JAX_COMPILATION_CACHE_DIR",)  # Setting it turns the cache on.
_SWITCHES = {
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "NEPTUNE_MODE": "offline",
    "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0",
    "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE": "0",
    "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
}


def isolated(base: Mapping[str, str], folder: Path) -> dict[str, str]:
    """`base`, with empty caches under `folder`."""
    environment = {**base, **{name: value for name, value in _SWITCHES.items() if base.get(name) != "disabled"}}
    for name in (*_CACHES, *(name for name in _CACHES_IF_SET if base.get(name))):
        (folder / name.lower()).mkdir(parents=True)
        environment[name] = str(folder / name.lower())
    environment["MLFLOW_TRACKING_URI"] = (folder / "mlflow").as_uri()
    return environment
