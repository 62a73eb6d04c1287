"""How the census makes inputs, takes gradients and compares bits in PyTorch."""

import importlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from d9m._core.cases import Array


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


class Backend:
    def __init__(self, device: str | None) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise LookupError("PyTorch sees no GPU")
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Without it, older strict modes refuse a product.
        self.device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        on_gpu = self.device == "cuda"
        self.hardware = torch.cuda.get_device_name() if on_gpu else f"the CPU ({torch.get_num_threads()} threads)"

    @contextmanager
    def strict(self) -> Iterator[None]:
        torch.use_deterministic_algorithms(True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(False)

    def seed(self) -> None:
        torch.manual_seed(0)

    def array(self, spec: Array, shape: list[int], high: float, seed: int) -> Any:
        generator = torch.Generator().manual_seed(seed)
        if spec.whole:
            values = torch.randint(int(spec.low), int(high), shape, generator=generator)
        else:
            values = torch.rand(shape, generator=generator) * (high - spec.low) + spec.low
        values = values.to("cpu" if spec.host else self.device, getattr(torch, spec.dtype))
        if spec.layout:
            values = values * (torch.rand(shape, generator=generator) < 0.05).to(self.device)
            return values.to_sparse() if spec.layout == "coo" else values.to_sparse_csr()
        return values.requires_grad_(spec.tracked)

    def place(self, value: Any) -> Any:
        return value.to(self.device) if isinstance(value, torch.Tensor | torch.nn.Module) else value

    def stepper(self, make: Callable[[], Any], args: list[Any], kwargs: dict[str, Any]) -> Callable[[], Iterator[Any]]:
        """A function whose iterator gives the bits of the outputs, and then those of the gradients."""
        function = make()
        sources = [*_tensors([args, kwargs]), *(function.parameters() if isinstance(function, torch.nn.Module) else ())]
        leaves = [each for each in sources if each.requires_grad]
        changes_first = getattr(function, "__name__", "").endswith("_") and not function.__name__.endswith("__")
        upstream: list[Any] = []

        def step() -> Iterator[Any]:
            self.seed()
            outputs = list(_tensors(function(*([args[0].clone(), *args[1:]] if changes_first else args), **kwargs)))
            yield _bits(outputs)
            if outputs := [each for each in outputs if each.requires_grad]:
                if not upstream:
                    generator = torch.Generator().manual_seed(1)
                    upstream.extend(torch.randn(each.shape, generator=generator).to(each) for each in outputs)
                yield _bits(_tensors(torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)))

        return step

    def same(self, first: list[Any], second: list[Any]) -> bool:
        return len(first) == len(second) and all(map(torch.equal, first, second))

    def check_device(self) -> None:
        """Raise if a kernel has left the device unusable."""
        if self.device == "cuda":
            torch.cuda.synchronize()


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _bits(tensors: Any) -> list[Any]:
    dense = (each._values() if each.is_sparse else each for each in tensors)
    flat = (each.detach().clone(memory_format=torch.contiguous_format).reshape(-1) for each in dense)
    return [each.view(torch.uint8) for each in flat]
