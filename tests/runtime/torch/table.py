"""One row per op: its path under `torch`, and a function that draws arguments for it."""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

FUNCTIONAL = "nn.functional."


class Row(NamedTuple):
    path: str
    draw: object
    label: str
    half: bool  # Torch has 16-bit kernels for it on both devices.
    twice: bool  # Torch can differentiate it twice.
    replaced: bool  # The guard replaces a kernel. Otherwise deterministic mode is enough.


ROWS = []


def row(*paths, label="", half=True, twice=True, replaced=True, **fixed):
    def add(draw):
        for path in paths:
            axes = {"axes": int(path[-2])} if path[-2].isdigit() else {}
            name = path.removeprefix(FUNCTIONAL) + (f"-{label}" if label else "")
            ROWS.append(Row(path, functools.partial(draw, **axes, **fixed), name, half, twice, replaced))
        return draw

    return add


def each_rank(name, ranks="123"):
    return [f"{FUNCTIONAL}{name}{rank}d" for rank in ranks]


def call(*args, **kwargs):
    return args, kwargs


def ints(r, low, high, count):
    return [r.randint(low, high) for _ in range(count)]


def flag(r):
    return r.random() < 0.5


def floats(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def distinct(*shape):
    """Values that stay distinct and exact in 16 bits as far as their number allows, so that ties stay the same."""
    return ((torch.randperm(math.prod(shape)) % 251 - 125.0) / 32).double().view(shape).requires_grad_()


def factors(r, *shape):
    values = (torch.rand(shape, dtype=torch.float64) + 0.5) * torch.randn(shape).sign()
    return values.masked_fill(torch.rand(shape) < r.choice([0, 0, 0.2]), 0).requires_grad_()


def leading(r, unbatched=True, empty=True):
    return r.choice([[2, 3], [2, 3], [1, 2], [3, 1], *[[3]] * unbatched, *[[0, 2]] * empty])


@row(*each_rank("adaptive_avg_pool"))
def adaptive_average(r, axes):
    return call(floats(*leading(r), *ints(r, 1, 9, axes)), ints(r, 2, 7, axes) if flag(r) else r.randint(2, 5))


@row(*each_rank("adaptive_max_pool"))
def adaptive_maximum(r, axes):
    x = distinct(*leading(r, empty=False), *ints(r, 1, 8, axes))
    return call(x, ints(r, 1, 6, axes), return_indices=flag(r))


def window(r):
    kernel = ints(r, 1, 3, 3)
    return kernel, r.choice([None, 2, ints(r, 1, 3, 3)]), [r.randint(0, size // 2) for size in kernel]


@row(FUNCTIONAL + "avg_pool3d", half=False)
def average(r, axes):
    kernel, stride, padding = window(r)
    options = {"ceil_mode": flag(r), "count_include_pad": flag(r), "divisor_override": r.choice([None, None, 5])}
    return call(floats(*leading(r), *ints(r, 3, 7, 3)), kernel, stride or [], padding, **options)


@row(FUNCTIONAL + "max_pool3d")
def maximum(r, axes):
    x = distinct(*leading(r), *ints(r, 5, 7, 3))
    return call(x, *window(r), ints(r, 1, 2, 3), ceil_mode=flag(r), return_indices=flag(r))


@row(FUNCTIONAL + "lp_pool3d", half=False)
def power_average(r, axes):
    return call(floats(*leading(r), *ints(r, 3, 6, 3)), r.choice([2, 4, math.inf]), *window(r)[:2], ceil_mode=flag(r))


@row(FUNCTIONAL + "local_response_norm", half=False)
def response_norm(r):
    return call(floats(*ints(r, 1, 5, r.randint(4, 5))), r.randint(1, 5), alpha=0.5, k=r.choice([1, 2.0]))


@row(*each_rank("fractional_max_pool", "23"), half=False)  # On the CPU, 16 bits also round the windows' positions.
def fractional(r, axes):
    x = distinct(*leading(r, empty=False), *ints(r, 8, 11, axes))
    size = {"output_size": ints(r, 1, 5, axes)} if flag(r) else {"output_ratio": [0.5] * axes}
    samples = torch.rand(x.shape[0] if x.dim() == axes + 2 else 1, x.shape[-axes - 1], axes, dtype=torch.float64)
    return call(x, ints(r, 1, 3, axes), **size, return_indices=flag(r), _random_samples=samples)


@row(*each_rank("max_unpool"))
def unpool(r, axes):
    x = floats(*leading(r), *ints(r, 3, 7, axes))
    kernel, stride = r.randint(1, 3), r.randint(1, 3)
    values, indices = getattr(F, f"max_pool{axes}d")(x.detach(), kernel, stride, return_indices=True)
    return call(values.requires_grad_(), indices, kernel, stride, output_size=list(x.shape[-axes:]))


@row(FUNCTIONAL + "interpolate", label="area", mode="area", ranks=[1, 2, 3])
@row(FUNCTIONAL + "interpolate", label="linear", mode="linear", ranks=[1])
@row(FUNCTIONAL + "interpolate", label="bilinear", mode="bilinear", ranks=[2])
@row(FUNCTIONAL + "interpolate", label="trilinear", mode="trilinear", ranks=[3])
@row(FUNCTIONAL + "interpolate", label="bicubic", mode="bicubic", ranks=[2])
@row(FUNCTIONAL + "interpolate", label="smooth-bilinear", mode="bilinear", ranks=[2], antialias=True, half=False)
@row(FUNCTIONAL + "interpolate", label="smooth-bicubic", mode="bicubic", ranks=[2], antialias=True, half=False)
def resample(r, mode, ranks, **options):
    axes = r.choice(ranks)
    # Where an axis keeps its size under a scale other than 1, torch's CPU and CUDA kernels disagree.
    x = floats(*leading(r, unbatched=False), *ints(r, 4, 7 if axes == 3 else 11, axes))
    if flag(r):
        options["size"] = ints(r, 2, r.choice([6, 12, 40 // axes]), axes)
    else:
        options["scale_factor"] = r.choice([0.6, 1.0, 2, 1.7, [r.choice([0.5, 1.5, 3.0]) for _ in range(axes)]])
        options["recompute_scale_factor"] = r.choice([None, True, False])
    return call(x, mode=mode, align_corners=None if mode == "area" else r.choice([None, True, False]), **options)


@row(FUNCTIONAL + "upsample", mode="bilinear")
@row(FUNCTIONAL + "upsample_bilinear")
def enlarge(r, **options):
    return call(floats(1, 2, *ints(r, 1, 3, 2)), ints(r, 10, 30, 2), **options)


@row(FUNCTIONAL + "grid_sample", label="bilinear", mode="bilinear", ranks=[2, 3], half=False)
@row(FUNCTIONAL + "grid_sample", label="nearest", mode="nearest", ranks=[2, 3], half=False)
@row(FUNCTIONAL + "grid_sample", label="bicubic", mode="bicubic", ranks=[2], half=False)
def sample(r, mode, ranks):
    axes, batch = r.choice(ranks), r.choice([0, 1, 2, 2, 2, 2])
    x, grid = floats(batch, r.randint(1, 3), *ints(r, 1, 6, axes)), floats(batch, *ints(r, 2, 5, axes), axes)
    r.choice([x, grid, floats(), floats()]).requires_grad_(False)
    return call(x, grid, mode, r.choice(["zeros", "border", "reflection"]), align_corners=flag(r))


@row(FUNCTIONAL + "pad", label="reflect", mode="reflect")
@row(FUNCTIONAL + "pad", label="replicate", mode="replicate")
def pad(r, mode):
    sizes = ints(r, 3, 6, r.choice([1, 1, 2, 3, 3]))
    padding = [r.randint(-1, size - 1) for size in reversed(sizes) for _ in range(2)]
    return call(floats(*leading(r), *sizes), padding, mode)


@row("stft", "Tensor.stft", half=False)
def stft(r):
    n_fft = r.choice([8, 9, 16])
    length = r.choice([n_fft, n_fft - 2])
    options = {"center": r.random() < 0.7, "normalized": flag(r), "onesided": flag(r), "return_complex": True}
    if not options["center"]:
        options["align_to_window"] = flag(r)
    signal = floats(*r.choice([[], [2]]), r.randint(20, 50))
    return call(signal, n_fft, r.choice([None, 1, 3]), length, floats(length), **options)


@row(FUNCTIONAL + "cross_entropy", smoothing=True)
@row(FUNCTIONAL + "nll_loss", smoothing=False)
def class_loss(r, smoothing):
    batch, classes, *sizes = ints(r, 1, 5, r.randint(3, 5))
    options = {"reduction": r.choice(["mean", "mean", "sum", "none"]), "ignore_index": r.choice([-100, 0, 255])}
    target = torch.randint(classes, (batch, *sizes))
    target[torch.rand(target.shape) < r.choice([0, 0.3, 0.3, 1])] = options["ignore_index"]
    if smoothing:
        options["label_smoothing"] = r.choice([0.0, 0.2])
    weight = torch.rand(classes, dtype=torch.float64) + 0.1 if flag(r) else None
    return call(floats(batch, classes, *sizes), target, weight, **options)


@row(FUNCTIONAL + "ctc_loss", reductions=["mean", "sum", "none"], half=False, twice=False)
@row("ctc_loss", label="raw", reductions=[0, 1, 2], half=False, twice=False)
def ctc(r, reductions):
    steps, batch, classes = r.randint(1, 12), r.randint(1, 4), r.randint(2, 5)
    blank = r.choice([0, classes - 1])
    frames, labels = ints(r, 1, steps, batch), ints(r, 0, r.choice([0, 3, 3, 6]), batch)
    targets = (torch.randint(1, classes, (batch, max(labels) + r.randint(1, 2))) + blank) % classes
    if flag(r):
        targets = torch.cat([line[:count] for line, count in zip(targets, labels, strict=True)])
    log_probs = floats(steps, batch, classes).log_softmax(2).detach()
    if batch == 1 and flag(r):
        log_probs = log_probs[:, 0]
    lengths = (torch.tensor(frames), torch.tensor(labels)) if flag(r) else (frames, labels)
    return call(log_probs.requires_grad_(), targets, *lengths, blank, r.choice(reductions), zero_infinity=flag(r))


def bags(r):
    indices = torch.randint(7, (r.randint(1, 12),))
    return distinct(7, r.randint(1, 4)), indices, torch.tensor([0, *sorted(ints(r, 0, len(indices), 3))])


@row(FUNCTIONAL + "embedding_bag", twice=False)
def bag(r):
    weight, indices, offsets = bags(r)
    options = {"mode": "max", "padding_idx": r.choice([None, 2, -1])}
    if flag(r):
        return call(torch.randint(7, ints(r, 1, 4, 2)), weight, **options)
    if last := flag(r):
        offsets[-1] = len(indices)
    return call(indices, weight, offsets, include_last_offset=last, **options)


@row("embedding_bag", label="raw", twice=False)
def raw_bag(r):
    return call(*bags(r), False, 2)


def flat_index(r, x):
    return torch.randint(-x.numel(), x.numel(), ints(r, r.choice([0, 1, 1, 1]), 5, r.randint(0, 2)))


@row("take", "Tensor.take")
def take(r):
    x = floats(*ints(r, 1, 4, r.randint(0, 3)))
    return call(x, flat_index(r, x))


@row("put", "Tensor.put", "Tensor.put_")
def put(r):
    x = floats(*ints(r, 1, 4, r.randint(0, 3)))
    # Torch's CUDA kernel keeps any one of the writes to a cell.
    if flag(r):
        index = torch.randperm(x.numel())[: r.randint(1, 6)] - r.choice([0, x.numel()])
        return call(x, index, floats(len(index)))
    index = flat_index(r, x)
    return call(x, index, floats(index.numel()), accumulate=True)


def writes(r):
    shape = ints(r, 1, 4, r.randint(1, 3))
    dim = r.randrange(-len(shape), len(shape))
    sizes = [r.randint(1, 7 if axis == dim % len(shape) else size) for axis, size in enumerate(shape)]
    return factors(r, *shape), dim, torch.randint(shape[dim], sizes), factors(r, *sizes)


SCATTER_REDUCE = ("scatter_reduce", "Tensor.scatter_reduce", "Tensor.scatter_reduce_")


@row(*SCATTER_REDUCE, label="prod", reductions=["prod"], twice=False)  # Its second derivative fails at zeros.
@row(*SCATTER_REDUCE, label="sum", reductions=["sum", "mean"], replaced=False)
def scatter_reduce(r, reductions):
    return call(*writes(r), r.choice(reductions), include_self=flag(r))


@row("scatter", "Tensor.scatter", "Tensor.scatter_")
def scatter(r):
    x, dim, index, source = writes(r)
    if r.random() < 0.3:
        return call(x, dim, x.argsort(dim), floats(*x.shape))
    source = source.detach() if r.random() < 0.8 else 1.5
    return call(x.detach(), dim, index, source, reduce=r.choice(["add", "multiply", "multiply"]))


INDEX_REDUCE = ("index_reduce", "Tensor.index_reduce", "Tensor.index_reduce_")


@row(*INDEX_REDUCE, label="prod", reductions=["prod"], half=False, twice=False)
@row(*INDEX_REDUCE, reductions=["mean", "amax", "amin"])
def index_reduce(r, reductions):
    shape = ints(r, 1, 4, r.randint(1, 3))
    dim, count, reduce = r.randrange(-len(shape), len(shape)), r.choice([0, 1, 3, 6, 9]), r.choice(reductions)
    sizes = list(shape)
    sizes[dim] = count
    values = distinct if reduce in ("amax", "amin") else functools.partial(factors, r)
    return call(values(*shape), dim, torch.randint(shape[dim], (count,)), values(*sizes), reduce, include_self=flag(r))


@row("median", "nanmedian", "Tensor.median", "Tensor.nanmedian")
def median(r):
    x = distinct(*ints(r, 1, 6, r.randint(1, 3)))
    if flag(r):
        x.detach().view(-1)[r.randrange(x.numel())] = math.nan
    return call(x, **{r.choice(["dim", "axis"]): r.randrange(-x.dim(), x.dim())}, keepdim=flag(r))


@row("histc", "Tensor.histc", half=False)
def histogram(r):
    x = distinct(*ints(r, 0, 9, r.randint(0, 2))).detach()
    return call(x, r.choice([1, 4, 16]), *r.choice([(), (-2, 2), (-4.0, 0.0)]))


@row("bincount", "Tensor.bincount", half=False)
def bincount(r):
    count = r.choice([0, 1, 20, 200])
    return call(torch.randint(r.randint(1, 9), (count,)), floats(count).detach(), minlength=r.choice([0, 12]))


@row("cumsum", "Tensor.cumsum", replaced=False)
@row("cumprod", "Tensor.cumprod", "logcumsumexp", "Tensor.logcumsumexp", twice=False)  # Quadratic in the length.
def scan(r):
    length = r.choice([2, 50, 1024, 1025, 2048, 3100])
    shape, dim = r.choice([([length], 0), ([length], -1), ([1, length], 1), ([length, 1], 0), ([2, 9], 1)])
    return call((1 + torch.randn(shape, dtype=torch.float64) / 100).requires_grad_(), dim)


def sparse(r, *shape, grad=False):
    matrix = floats(*shape).detach() * (torch.rand(shape) < r.choice([0, 0.3, 0.9]))
    if flag(r):
        return matrix.to_sparse_csr().requires_grad_(grad)
    matrix = matrix.to_sparse()
    if flag(r) and not grad:  # Each element in two parts.
        return torch.sparse_coo_tensor(matrix.indices().repeat(1, 2), matrix.values().repeat(2) / 2, shape)
    return matrix.requires_grad_(grad)


@row("sparse.mm", label="masked", half=False, twice=False, grad=True)
@row("sparse.mm", "mm", "spmm", "matmul", "Tensor.mm", "Tensor.matmul", half=False)
def sparse_product(r, grad=False):
    rows, inner, columns = r.randint(1, 6), r.choice([1, 5, 40]), r.choice([1, 3, 20, 140])
    return call(sparse(r, rows, inner, grad=grad), floats(inner, columns))


@row("mm", "matmul", label="dense-first", half=False)
def dense_product(r):
    rows, inner, columns = ints(r, 1, 6, 3)
    return call(floats(rows, inner), sparse(r, inner, columns))


@row("mv", "Tensor.mv", "matmul", label="vector", half=False)
def vector_product(r):
    rows, inner = r.randint(1, 6), r.choice([1, 5, 300])
    return call(sparse(r, rows, inner), floats(inner))


@row("addmm", "Tensor.addmm", "sparse.addmm", half=False)
def sparse_sum(r):
    rows, inner, columns = ints(r, 1, 6, 3)
    options = {"beta": r.choice([0, 1, 0.5]), "alpha": r.choice([1, -2.0])}
    return call(floats(rows, columns), sparse(r, rows, inner), floats(inner, columns), **options)
