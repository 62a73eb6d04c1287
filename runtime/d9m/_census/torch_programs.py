"""The PyTorch cases that take more than one call."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def compiled(function: Callable[..., Any]) -> Any:
    torch.compiler.reset()
    return torch.compile(lambda *args, **kwargs: function(*args, **kwargs))


def on_backend(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def forced(*args: Any, **kwargs: Any) -> Any:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return function(*args, **kwargs)

    return forced


def fold_patches(image: Tensor) -> Tensor:
    return torch.nn.functional.fold(torch.nn.functional.unfold(image, 3), image.shape[2:], 3)


def densify(index: Tensor, values: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(index.unsqueeze(0), values).to_dense()


def add_sparse(table: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    return table + torch.sparse_coo_tensor(index.unsqueeze(0), rows, table.shape)


def boxes(corners: Tensor) -> Tensor:
    """Overlapping squares in the first image of a batch."""
    return torch.cat([torch.zeros_like(corners[:, :1]), corners, corners + 24], 1)


def transducer_loss(scores: Tensor, targets: Tensor) -> Any:
    frames, labels = (targets.new_full((len(targets),), each.shape[1]) for each in (scores, targets))
    return importlib.import_module("torchaudio.functional").rnnt_loss(scores, targets, frames, labels)


def cupy_bin_sums(values: Tensor, bins: Tensor, count: int) -> Tensor:
    cupy = importlib.import_module("cupy")
    sums = values.new_zeros(count)
    cupy.add.at(cupy.from_dlpack(sums), cupy.from_dlpack(bins), cupy.from_dlpack(values))
    return sums
