"""Try a Triton kernel before it is trusted: on a small fixed input, against the original and against itself.

The original runs on the CPU in float64, where the deterministic mode does not refuse it. No input is drawn at random.
"""

import contextlib
import importlib
import importlib.util
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from d9m._kernels import cache
from d9m._ops.torch import routes
from d9m._ops.torch.registry import fingerprint, replacements

Call = tuple[Any, ...]  # The name of an op that we replace, and its arguments.

_REPEATS = 3
_TOLERANCE = 1e-4


def fault(name: str, device: torch.device) -> str:
    """What is wrong with a kernel on this device, or the empty string. It is tried once per GPU and set of versions."""
    if (verdict := cache.load(_key(name, device))) is not None:
        return verdict.get(name, "")
    return prove(name, device)


def prove(name: str, device: torch.device) -> str:
    """Try a kernel now. An error is not recorded as a verdict, since its cause may pass."""
    try:
        if name in _NEED_TORCHVISION:
            importlib.import_module("torchvision")
        with _apart(device), routes.on_trial(name):
            found = next(filter(None, (_compare(device, *call) for call in _CALLS[name]())), "")
    except torch.OutOfMemoryError:
        raise  # The free memory must not decide how a run rounds.
    except Exception as error:
        return f"it raised {error!r}"
    record(name, device, found)
    return found


def prove_all(device: torch.device) -> dict[str, str]:
    """The fault of each kernel, found afresh. Those for torchvision's ops are left out if it is not installed."""
    names = [name for name in NAMES if name not in _NEED_TORCHVISION or importlib.util.find_spec("torchvision")]
    return {name: prove(name, device) for name in names}


def record(name: str, device: torch.device, found: str = "") -> None:
    cache.store(_key(name, device), {name: found})


def _key(name: str, device: torch.device) -> bytes:
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    hardware = (gpu.name, gpu.major, gpu.minor, _driver()) if gpu else device.type
    versions = torch.__version__, torch.version.cuda, importlib.import_module("triton").__version__
    return repr(("proof", name, hardware, versions)).encode() + fingerprint()


def _driver() -> str:
    with contextlib.suppress(OSError):
        return Path("/sys/module/nvidia/version").read_text()
    return ""


@contextlib.contextmanager
def _apart(device: torch.device) -> Iterator[None]:
    """Only a program's first run has a proof in it, so none of the program's modes may see or change one."""
    with contextlib.ExitStack() as stack:
        for scope in _disable_current_modes, torch._C.DisableTorchFunction, torch._C._DisableAutocast, torch.no_grad:
            stack.enter_context(scope())
        if device.type == "cuda" and (level := torch.cuda.get_sync_debug_mode()):
            stack.callback(torch._C._cuda_set_sync_debug_mode, level)
            torch._C._cuda_set_sync_debug_mode(0)
        yield


def _compare(device: torch.device, op: str, *arguments: Any) -> str:
    def run(function: Callable[..., Any], device: torch.device, dtype: torch.dtype) -> Tensor:
        results = function(*[_copy(each, device, dtype) for each in arguments])
        return torch.cat(
            [each.flatten().cpu().double() for each in ([results] if isinstance(results, Tensor) else results)]
        )

    namespace, _, name = op.partition(".")[0].rpartition("::")
    original = _put if op == "put_" else getattr(getattr(torch.ops, namespace or "aten"), name)
    exact = run(original, torch.device("cpu"), torch.float64)
    kernel = next(each.kernel for each in replacements() if each.op == op)
    first, *others = (run(kernel, device, torch.float32) for _ in range(_REPEATS))
    if first.shape != exact.shape or not torch.allclose(first, exact, _TOLERANCE, _TOLERANCE):
        return f"its result differs from that of `{name}`"
    return "" if all(torch.equal(each, first) for each in others) else f"its result for `{name}` varies"


def _put(input: Tensor, index: Tensor, source: Tensor) -> Tensor:
    """The deterministic mode refuses `put_` on the CPU too. This is one loop at our size, so the last write wins."""
    return input.index_put_((index,), source)


def _copy(value: Any, device: torch.device, dtype: torch.dtype) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(device, dtype if value.is_floating_point() else value.dtype, copy=True)


def _floats(*shape: int) -> Tensor:
    """Values between -1 and 1 in no simple order."""
    return torch.arange(1, math.prod(shape) + 1, dtype=torch.float64).square().sin().float().view(shape)


def _indices(end: int, *shape: int) -> Tensor:
    return (_floats(*shape).abs() * 1000).long() % end


def _pooling(op: str, axes: int, *options: Any) -> Call:
    input = _floats(2, 3, *(6, 7, 9)[-axes:])
    result = getattr(torch.ops.aten, op)(input, *options)
    if isinstance(result, Tensor):
        return f"{op}_backward", _floats(*result.shape), input, *(() if "adaptive" in op else options)
    kept = () if "adaptive" in op else options[:2] if "fractional" in op else options
    return f"{op}_backward", _floats(*result[0].shape), input, *kept, result[1]


def _resizing(op: str) -> list[Call]:
    """The second is large enough to take an axis at a time."""
    sizes = ((7, 5), (4, 9)), ((2, 3), (10, 13))
    return [(f"{op}_backward", _floats(1, 2, *new), new, (1, 2, *old), False, None, None) for old, new in sizes]


def _padding(op: str) -> list[Call]:
    return [(f"{op}_pad2d_backward", _floats(2, 3, 9, 11), _floats(2, 3, 5, 6), [3, 2, 0, 4])]


def _sampling() -> list[Call]:
    image = _floats(2, 2, 9, 11), _floats(2, 2, 4, 5), _floats(2, 9, 11, 2) * 1.2
    volume = _floats(1, 2, 3, 4, 5), _floats(1, 2, 3, 3, 4), _floats(1, 3, 4, 5, 3) * 1.2
    calls = [("grid_sampler_2d_backward", *image, mode, mode, False, [True, True]) for mode in range(3)]
    return [*calls, ("grid_sampler_3d_backward", *volume, 0, 0, True, [True, True])]


def _alignment() -> list[Call]:
    given = _floats(9, 2, 5).log_softmax(2), torch.tensor([[1, 1, 4], [3, 2, 0]]), [9, 6], [3, 2]
    return [("_ctc_loss_backward", _floats(2), *given, *torch._ctc_loss(*given), 0)]


def _regions() -> list[Call]:
    rows = [[1, 1.3, 2.2, 19.1, 14.9], [0, -3.4, 0.7, 6.6, 30.2], [1, 4.2, 3.1, 9.3, 8.4]]
    boxes = torch.tensor(rows, dtype=torch.float32)  # The program may have changed the default.
    grad, mapping = _floats(3, 2, 2, 3), torch.arange(12, dtype=torch.int32).view(1, 2, 2, 3).repeat(3, 1, 1, 1)
    chosen = torch.ops.torchvision.roi_pool(_floats(2, 2, 9, 11), boxes, 0.5, 2, 3)[1]
    return [
        ("torchvision::_roi_pool_backward", grad, boxes, chosen, 0.5, 2, 3, 2, 2, 9, 11),
        *[("torchvision::_roi_align_backward", grad, boxes, 0.5, 2, 3, 2, 2, 9, 11, ratio, False) for ratio in (2, 0)],
        ("torchvision::_ps_roi_align_backward", grad, boxes, mapping, 0.5, 2, 3, 2, 2, 12, 9, 11),
        ("torchvision::_ps_roi_pool_backward", grad, boxes, mapping, 0.5, 2, 3, 2, 12, 9, 11),
    ]


def _convolution() -> list[Call]:
    """Small whole numbers go into the matrix products, so that TF32 leaves them exact, and offsets are quarters."""
    shapes = (2, 2, 4, 5), (2, 4, 4, 5), (2, 2, 3, 3), (2, 36, 4, 5), (2, 18, 4, 5), (2,)
    grad, input, weight, offset, mask, bias = ((_floats(*shape) * 4).round() for shape in shapes)
    return [("torchvision::_deform_conv2d_backward", grad, input, weight, offset / 4, mask, bias, *[1] * 6, 2, 2, True)]


# By the name that `routes.triton_kernels` is given.
_CALLS: dict[str, Callable[[], list[Call]]] = {
    "gradients.adaptive": lambda: [_pooling(op, 2, [4, 5]) for op in ("_adaptive_avg_pool2d", "adaptive_max_pool2d")],
    "gradients.average": lambda: [_pooling("avg_pool3d", 3, [3] * 3, [2] * 3, [1] * 3, True, False, None)],
    "gradients.dilated": lambda: [_pooling("max_pool3d_with_indices", 3, [2] * 3, [1] * 3, [1] * 3, [2] * 3, False)],
    "gradients.fractional": lambda: [_pooling("fractional_max_pool2d", 2, [3, 3], [4, 5], _floats(2, 3, 2).abs())],
    "gradients.reflect": lambda: _padding("reflection"),
    "gradients.replicate": lambda: _padding("replication"),
    "gradients.linear": lambda: _resizing("upsample_bilinear2d"),
    "gradients.cubic": lambda: _resizing("upsample_bicubic2d"),
    "gradients.smooth linear": lambda: _resizing("_upsample_bilinear2d_aa"),
    "gradients.smooth cubic": lambda: _resizing("_upsample_bicubic2d_aa"),
    "grid": _sampling,
    "ctc": _alignment,
    "statistics.median": lambda: [("median.dim", (_floats(5, 37) * 4).round(), 1)],
    "statistics.histc": lambda: [("histc", (_floats(1500) * 64).round(), 12, -48.0, 48.0)],
    "sums": lambda: [("bincount", _indices(7, 1500), _floats(1500), 9)],
    "writes": lambda: [("put_", _floats(36), _indices(30, 1500), _floats(1500))],
    "sparse": lambda: [("mm", _floats(9, 40).relu().to_sparse(), _floats(40, 5))],
    "regions": _regions,
    "convolution": _convolution,
}
_NEED_TORCHVISION = ["regions", "convolution"]
NAMES = tuple(_CALLS)
