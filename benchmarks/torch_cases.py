"""The ops that `torch_speed.py` times, at sizes from real models. The GPU tests repeat the same calls."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Case(NamedTuple):
    path: str  # Under `torch` and `d9m.torch`, or if it starts with `ops`, under `torchvision` and `d9m.torchvision`.
    use: str
    limit: float | None  # The target for its time, as a multiple of the native op's.
    arguments: Callable[[], tuple[Any, ...]]
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.path.removeprefix('nn.functional.')}, {self.use}"

    def bind(self, root: Any, exact: bool = False) -> Callable[[], list[Tensor]]:
        """A function that runs the op forward and backward on fixed inputs, and returns all it computed.

        With `exact`, it runs on the CPU in float64.
        """
        if self.path.startswith("ops."):
            root = importlib.import_module(f"{root.__name__}vision")
        op = functools.reduce(getattr, self.path.split("."), root)
        torch.manual_seed(0)
        arguments = [_widened(each) if exact and isinstance(each, Tensor) else each for each in self.arguments()]
        leaves = [each for each in arguments if getattr(each, "requires_grad", False)]
        seeds: list[Tensor] = []

        def run() -> list[Tensor]:
            result = op(*arguments, **self.options)
            results = list(result) if isinstance(result, tuple) else [result]
            if not leaves:
                return results
            if not seeds:
                wave = torch.arange(results[0].numel(), device=results[0].device).remainder(1009).sin()
                seeds.append(wave.view(results[0].shape).to(results[0].dtype))
            return [results[0].detach(), *results[1:], *torch.autograd.grad(results[0], leaves, seeds)]

        return run


def _widened(tensor: Tensor) -> Tensor:
    copy = tensor.detach().cpu()
    return (copy.double() if copy.is_floating_point() else copy).requires_grad_(tensor.requires_grad)


def cases(device: str, small: bool = False) -> Iterator[Case]:
    def n(size: int) -> int:
        """A batch size, a number of channels or a count."""
        return max(size // (16 if size < 10_000 else 256), 1) if small else size

    def x(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, requires_grad=True)

    def index(end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, device=device)

    def near_one(*shape: int) -> Tensor:
        return (1 + torch.randn(shape, device=device) / 1000).requires_grad_()

    def functional(
        name: str, use: str, arguments: Callable[[], Any], limit: float | None = 1.5, **options: Any
    ) -> Case:
        return Case(f"nn.functional.{name}", use, limit, arguments, options)

    def plain(path: str, use: str, arguments: Callable[[], Any], limit: float | None = None, **options: Any) -> Case:
        return Case(path, use, limit, arguments, options)

    def video() -> Tensor:
        return x(n(8), n(64), 16, 56, 56)

    def pooled() -> tuple[Any, ...]:
        values, indices = F.max_pool2d(x(n(8), n(64), 360, 480).detach(), 2, return_indices=True)
        return values.requires_grad_(), indices, 2

    def windows(input: Tensor) -> tuple[Any, ...]:
        axes = input.dim() - 2
        return input, 3, None, [0.7] * axes, False, torch.rand(*input.shape[:2], axes, device=device)

    def warp(*shape: int) -> tuple[Tensor, Tensor]:
        axes = len(shape) - 2
        matrix = torch.eye(axes, axes + 1, device=device) + torch.randn(shape[0], axes, axes + 1, device=device) / 10
        return x(*shape), F.affine_grid(matrix, shape, False).requires_grad_()

    def speech(classes: int) -> tuple[Any, ...]:
        batch = n(32)
        log_probs = x(400, batch, classes).detach().log_softmax(2).requires_grad_()
        return log_probs, index(classes - 1, batch, 80) + 1, [*range(401 - batch, 401)], [*range(81 - batch, 81)]

    def graph(csr: bool, *width: int) -> tuple[Tensor, Tensor]:
        nodes = n(170_000)
        rows = (torch.rand(7 * nodes, device=device) ** 2 * nodes).long()  # A few nodes have many neighbours.
        edges = torch.stack([rows, index(nodes, len(rows))])
        matrix = torch.sparse_coo_tensor(edges, x(len(rows)).detach(), (nodes, nodes), check_invariants=True).coalesce()
        return matrix.to_sparse_csr() if csr else matrix, x(nodes, *width)

    yield functional("adaptive_avg_pool1d", "speech", lambda: (x(n(64), n(512), 1000), 300))
    yield functional("adaptive_avg_pool2d", "VGG-16", lambda: (x(n(64), n(512), 7, 7), 7))
    yield functional("adaptive_avg_pool2d", "PSPNet", lambda: (x(n(8), n(2048), 65, 65), 6))
    yield functional("adaptive_avg_pool3d", "video", lambda: (video(), (5, 9, 9)))
    yield functional("adaptive_max_pool1d", "PointNet", lambda: (x(n(32), n(1024), 1024), 1))
    yield functional("adaptive_max_pool2d", "SPP", lambda: (x(n(64), n(512), 17, 17), 11))
    yield functional("adaptive_max_pool3d", "video", lambda: (video(), (9, 31, 31)))
    yield functional("avg_pool3d", "video", lambda: (video(), 3, 2, 1))
    yield functional("max_pool3d", "I3D", lambda: (video(), 3, 2, 1))
    yield functional("lp_pool3d", "video", lambda: (video(), 2, 3, 2))
    yield functional("local_response_norm", "AlexNet", lambda: (x(n(128), n(96), 55, 55), 5))
    yield functional("fractional_max_pool2d", "CIFAR", lambda: windows(x(n(128), n(160), 64, 64)))
    yield functional("fractional_max_pool3d", "video", lambda: windows(video()))
    yield functional("max_unpool2d", "SegNet", pooled)
    yield functional("interpolate", "U-Net", lambda: (x(n(8), n(128), 128, 128), 256), mode="bilinear")
    yield functional("interpolate", "DeepLabV3", lambda: (x(n(8), n(21), 65, 65), 513), mode="bilinear")
    yield functional("interpolate", "ASPP", lambda: (x(n(8), n(256), 1, 1), 65), mode="bilinear")
    yield functional("interpolate", "linear", lambda: (x(n(16), n(256), 1000), 4000), mode="linear")
    yield functional("interpolate", "trilinear", lambda: (x(n(2), n(64), 32, 32, 32), 64), mode="trilinear")
    yield functional("interpolate", "bicubic", lambda: (x(n(16), n(64), 64, 64), 256), mode="bicubic")
    yield functional("interpolate", "area", lambda: (x(n(16), n(64), 256, 256), 96), mode="area")
    for mode in ("bilinear", "bicubic"):
        use = f"antialiased {mode}"
        yield functional("interpolate", use, lambda: (x(n(32), 3, 512, 512), 224), mode=mode, antialias=True)
    for name in ("cross_entropy", "nll_loss"):
        yield functional(name, "DeepLabV3", lambda: (x(n(8), 21, 513, 513), index(21, n(8), 513, 513)))
    yield functional("ctc_loss", "characters", lambda: speech(64))
    yield functional("ctc_loss", "word pieces", lambda: speech(5000))
    yield functional("pad", "reflect 1d", lambda: (x(n(16), n(256), 8192), (27, 27), "reflect"))
    yield functional("pad", "reflect 3d", lambda: (video(), (2,) * 6, "reflect"))
    yield functional("pad", "replicate 2d", lambda: (x(n(16), n(64), 256, 256), (3,) * 4, "replicate"))
    window = functools.partial(torch.hann_window, 1024, device=device)
    yield plain("stft", "vocoder", lambda: (x(n(32), 160_000), 1024, 256, 1024, window()), 1.5, return_complex=True)
    for mode in ("bilinear", "nearest", "bicubic"):
        use = f"{mode} warp"
        yield functional("grid_sample", use, lambda: warp(n(8), n(64), 256, 256), 2, mode=mode, align_corners=False)
    yield functional("grid_sample", "cuDNN", lambda: warp(n(8), n(64), 256, 256), 2, align_corners=True)
    yield functional("grid_sample", "3d", lambda: warp(n(2), n(16), 96, 96, 96), 2, align_corners=False)
    for layout in ("COO", "CSR"):
        yield plain("sparse.mm", f"{layout} graph", functools.partial(graph, layout == "CSR", 128), 2)
        yield plain("mv", f"{layout} graph", functools.partial(graph, layout == "CSR"), 2)

    cells, count = n(100_000), n(4_000_000)
    yield functional("embedding_bag", "text", lambda: (index(cells, n(4096), 64), x(cells, 128)), None, mode="max")
    yield plain("take", "lookup", lambda: (x(cells), index(cells, count)))
    yield plain("put", "overwrite", lambda: (x(cells), index(cells, count), x(count)))
    yield plain("put", "accumulate", lambda: (x(cells), index(cells, count), x(count), True))
    yield plain("scatter_reduce", "prod", lambda: (near_one(cells), 0, index(cells, count), near_one(count), "prod"))
    for reduce in ("mean", "prod", "amax"):
        yield plain(
            "index_reduce",
            reduce,
            lambda reduce=reduce: (near_one(cells, 64), 0, index(cells, count // 8), near_one(count // 8, 64), reduce),
        )
    yield plain("median", "ties", lambda: (x(n(4096), 4096).detach().round().requires_grad_(), 1))
    yield plain("histc", "activations", lambda: (x(count).detach(), 2048, -4, 4))
    yield plain("bincount", "weights", lambda: (index(1000, count), x(count).detach()))
    for name in ("cumsum", "cumprod", "logcumsumexp"):
        yield plain(name, "one row", lambda: (near_one(count), 0))

    def regions(channels: int, height: int, width: int, side: int, scale: float) -> tuple[Any, ...]:
        """Boxes crowd around a few objects. Their corners are whole, so that any precision cuts the same bins."""
        corners = index(height - 20, 16, 2).repeat(n(1024) // 16, 1) + index(4, n(1024), 2)
        boxes = torch.cat([corners, corners + 4 + index(24, n(1024), 2)], 1) / scale
        return x(2, channels, height, width), torch.cat([index(2, n(1024), 1), boxes], 1), side, scale

    def deformed() -> tuple[Any, ...]:
        offset = (index(256, 2, 18, 100, 168) / 64 - 2).requires_grad_()
        return x(2, n(128), 100, 168), offset, x(n(128), n(128), 3, 3), None, 1, 1, 1, x(2, 9, 100, 168)

    if importlib.util.find_spec("torchvision"):
        yield plain("ops.roi_align", "Mask R-CNN", lambda: regions(n(256), 200, 336, 7, 1 / 4), 2, sampling_ratio=2)
        yield plain("ops.roi_align", "adaptive", lambda: regions(n(256), 200, 336, 7, 1 / 4), 2, aligned=True)
        yield plain("ops.roi_pool", "Fast R-CNN", lambda: regions(n(512), 50, 84, 8, 1 / 16), 2)
        for name in ("ps_roi_align", "ps_roi_pool"):
            yield plain(f"ops.{name}", "R-FCN", lambda: regions(n(21) * 64, 50, 84, 8, 1 / 16), 2)
        yield plain("ops.deform_conv2d", "ResNet", deformed, 2)
