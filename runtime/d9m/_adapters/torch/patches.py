"""What the guard changes in PyTorch, and the private names that each change needs.

This does not import torch, so the modules that do are imported as their patches are installed.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING

from d9m._adapters import LazyModule
from d9m._adapters.refusals import translating
from d9m._adapters.torch import distributed, mode, origins, streams, workers
from d9m._adapters.torch.hazards import NAMES
from d9m._core import draws, report, uncompiled
from d9m._core.imports import release
from d9m._core.patches import Install, Patch, wrap
from d9m._core.scopes import Policy

if TYPE_CHECKING:
    from d9m._adapters.torch import dispatcher, inductor, overrides
else:
    dispatcher = LazyModule("d9m._adapters.torch.dispatcher")
    inductor = LazyModule("d9m._adapters.torch.inductor")
    overrides = LazyModule("d9m._adapters.torch.overrides")

FLOOR = (2, 9)  # Before it, a replacement cannot call the kernel that it replaced.


def _watch_backward(torch: ModuleType, undo: ExitStack) -> None:
    """It is the one function under `backward` and `grad`, which `torch.compile` knows by identity."""
    wrap(torch.autograd, "_engine_run_backward", lambda run: translating(mode.announcing(run)), undo)


def _is_recent() -> bool:
    return (release(sys.modules["torch"]) or FLOOR) >= FLOOR  # Some modules are imported before it has its version.


def _admit_age(torch: ModuleType, undo: ExitStack) -> None:
    why = f"that needs PyTorch {FLOOR[0]}.{FLOOR[1]} or later, and this is {torch.__version__}"
    report.unchecked("PyTorch's single ops or its compiler, and its refusals always raise", why)


def _is_missed(policy: Policy) -> bool:
    return not _is_recent() and bool(policy.preview or policy.lenient or sys.modules["torch"].cuda.device_count())


def _patch(
    module: str, install: Install | None, covers: str, needs: str = "", wanted: Callable[[Policy], bool] = bool
) -> Patch:
    """One that needs the floor."""
    return Patch(module, install, covers, needs, lambda policy: _is_recent() and wanted(policy), "PyTorch 2.9 to 2.14")


def named(policy: Policy) -> list[Patch]:
    """Patches on the operators that `allow` names and no table knows."""
    return [
        _named(name) for name in policy.allow if "::" in name and not name.startswith("kernel:") and name not in NAMES
    ]


@cache
def _named(op: str) -> Patch:
    needs = f"{_DISPATCHER} ._ops.OpOverload ._ops.OpOverloadPacket"
    return _patch("torch", partial(dispatcher.check_named, op), f"`{op}` against `allow`", needs)._replace(
        essential=True
    )


def _substitutes(policy: Policy) -> bool:
    return policy.substitute


def _keeps_kernels(policy: Policy) -> bool:
    return not policy.substitute


def _previews(policy: Policy) -> bool:
    return policy.preview and not policy.substitute


def _under(prefix: str, names: str) -> str:
    return " ".join(f"{prefix}.{name}" for name in names.split())


_HELD = "whether PyTorch's switches stay on"
_OPS = "the ops that vary in PyTorch's deterministic mode with no error"
_REPLACED = "the ops that it would replace in"
_LINES = "the forward lines of PyTorch's gradients"
_TUNING = "Inductor's autotuning"
_LIBRARY = _under("torch.library", "get_kernel Library._destroy")
_DISPATCHER = f"{_LIBRARY} " + _under(
    "torch._C", "_dispatch_has_kernel _dispatch_has_computed_kernel_for_dispatch_key _current_autograd_node"
)
_KERNELS = f"{_DISPATCHER} " + _under(
    "torch",
    """_C._DisableAutocast _C._are_functorch_transforms_active _C._nn.pad _C._nn.max_pool3d_with_indices
    _C._nn.upsample_bilinear2d _C._nn.upsample_trilinear3d _assert_async _convert_indices_from_coo_to_csr _ctc_loss
    _embedding_bag _prims_common.suggest_memory_format _decomp.decompositions.upsample_compute_output_size
    _VF.stft _C.DisableTorchFunction utils._python_dispatch._disable_current_modes _subclasses.fake_tensor.FakeTensor
    _subclasses.functional_tensor.FunctionalTensor _convert_indices_from_csr_to_coo
    autograd.forward_ad._current_level""",
)
_LISTENER = f"{_LIBRARY} " + _under(
    "torch",
    """_C._dispatch_has_kernel_for_dispatch_key _C._dispatch_keyset_full_after cuda._is_in_bad_fork xpu._is_in_bad_fork
    xpu._lazy_seed_tracker""",
)
_LOADER = _under(
    ".utils.data",
    """_utils.fetch._MapDatasetFetcher _utils.fetch._IterableDatasetFetcher
    dataloader._MultiProcessingDataLoaderIter._process_data""",
)
_SETTERS = _under("._C", "_set_deterministic_algorithms _set_cudnn_benchmark _set_cudnn_deterministic")
_FRAMES = _under("._C._dynamo.eval_frame", "_FrameAction _FrameExecStrategy set_code_exec_strategy")
_FUNCTORCH = "._C._functorch.is_functorch_wrapped_tensor"
_GROUPS = "._new_process_group_helper ._pg_backend_config ._pg_map"
_NODES = ".autograd.function.BackwardCFunction .autograd._get_sequence_nr"
_ALERT = "._prims_common.alert_not_deterministic"
_SCANS = ".lowerings .fallback_cumsum .fallback_cumprod .fallback_logcumsumexp .fallback_handler"
_TUNER = ".CachingAutotuner.benchmark_all_configs"

PATCHES = [
    Patch("torch", mode.switch_on, "PyTorch", essential=True),
    Patch("torch", mode.hold, _HELD, _SETTERS),
    Patch("torch", streams.reach_entropy, "`torch.seed()` and its twins for devices"),
    Patch("torch", _admit_age, "PyTorch", wanted=_is_missed),
    _patch("torch", uncompiled.exempt, "that `torch.compile` leaves the guard's code alone", _FRAMES),
    _patch("torch", _watch_backward, "the refusals of backward passes", ".autograd._engine_run_backward"),
    _patch("torch", overrides.install, f"{_REPLACED} PyTorch", _KERNELS, _substitutes),
    _patch("torch", mode.limit_fill, "for parameters that were never filled", _FUNCTORCH, _substitutes),
    _patch("torch", partial(dispatcher.check, "aten", False), _OPS, _DISPATCHER),
    _patch("torch", partial(dispatcher.check, "aten", True), _OPS, _DISPATCHER, _previews),
    _patch("torch", partial(dispatcher.trace_forward_ops, "aten"), _LINES, _DISPATCHER, _keeps_kernels),
    _patch("torch", origins.trace_custom_functions, _LINES, _NODES),
    _patch("torch", dispatcher.check_alerts, "the refusals that are made in Python", _ALERT),
    _patch("torch", dispatcher.keep_strict, _OPS, _DISPATCHER, lambda policy: policy.lenient),
    _patch("torch", workers.install, "the streams of a DataLoader's workers", _LOADER),
    _patch(
        "torch",
        partial(draws.watch_unseeded, streams.STREAM),
        "whether PyTorch's global stream is seeded",
        _LISTENER,
        draws.is_unseeded,
    ),
    _patch("torchvision", partial(dispatcher.check, "torchvision", False), _OPS, _DISPATCHER),
    _patch("torchvision", partial(dispatcher.check, "torchvision", True), _OPS, _DISPATCHER, _previews),
    _patch("torchvision", partial(dispatcher.trace_forward_ops, "torchvision"), _LINES, _DISPATCHER, _keeps_kernels),
    _patch("torchvision", overrides.install_torchvision, f"{_REPLACED} torchvision", _KERNELS, _substitutes),
    _patch("torch.distributed.distributed_c10d", distributed.watch_groups, "NCCL's choice of algorithms", _GROUPS),
    _patch("torch._dynamo.utils", None, _LINES, ".get_current_node"),
    _patch("torch._inductor.config", mode.hold_inductor, _HELD, "._config"),
    _patch("torch._inductor.codecache", inductor.key_cache, "the code in Inductor's cache", ".FxGraphHashDetails"),
    _patch("torch._inductor.lowering", inductor.lower_scans, "compiled scans", _SCANS),
    _patch("torch._inductor.compile_fx", inductor.untime_options, _TUNING, ".compile_fx"),
    _patch("torch._inductor.select_algorithm", inductor.pin_algorithms, _TUNING, ".AlgorithmSelectorCache"),
    _patch("torch._inductor.runtime.triton_heuristics", inductor.pin_launchers, _TUNING, _TUNER),
]
