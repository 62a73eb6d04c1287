"""Digests of PyTorch's tensors. Those on a GPU are summed there, and nothing waits until the step ends."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from d9m._record import streams
from d9m._record.digests import BLOCK, Digest, multipliers

PLAIN = (torch.Tensor, torch.nn.Parameter)
SUMMED_IN_PLACE = {"cuda"}
_CHUNK = 16 << 20  # Bytes. The products take twice as much again.
_Memory = ctypes.c_ubyte * (sys.maxsize // 2)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keep our own ops from the program's modes and subclasses, and from a replay's."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def read(digest: Digest, value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    if not is_real(value):
        return True
    digest.label(value.dtype, *(() if value.is_nested else value.shape))
    if type(value) in PLAIN and value.is_cpu and _is_dense(value) and value.is_contiguous():
        digest.memory(memory(value))
        return True
    with unobserved():
        for part in _dense_parts(value):
            if part.device.type in SUMMED_IN_PLACE:
                _sum_on_device(digest, part)
            else:
                part = part.cpu()
                digest.memory(memory(part))
    return True


def memory(tensor: Any) -> memoryview:
    """`Tensor.numpy` would leave the storage unable to resize, which the program would notice."""
    return memoryview(_Memory.from_address(tensor.data_ptr())).cast("B")[: tensor.numel() * tensor.element_size()]


def generator_state(generator: Any) -> str:
    with unobserved():
        state = generator.get_state()
        return streams.short(memory(state))


def is_real(tensor: Any) -> bool:
    """Whether a tensor has values that can be read now."""
    return not (
        tensor.is_meta
        or isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin | torch._subclasses.FakeTensor)
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._is_functional_tensor(tensor)
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _is_dense(tensor: Any) -> bool:
    return (
        tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and _has_memory(tensor)
    )


def _has_memory(tensor: Any) -> bool:
    """Sharded training frees the storage under a tensor and keeps its shape."""
    return not tensor._is_zerotensor() and tensor.untyped_storage().nbytes() > 0


def _dense_parts(tensor: Any) -> Iterator[Any]:
    if hasattr(tensor, "__tensor_flatten__"):  # A sharded or quantised tensor, which holds others.
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from _dense_parts(inner)
    elif is_real(tensor):
        tensor = tensor.detach()
        if tensor.is_nested:
            parts = tensor.unbind()
        elif tensor.is_mkldnn:
            parts = [tensor.to_dense()]
        elif tensor.is_quantized:
            parts = [tensor.int_repr()]
        elif tensor.layout != torch.strided:
            sparse = tensor if tensor.is_sparse else tensor.to_sparse_coo()
            parts = [sparse._indices(), sparse._values()]
        else:
            parts = [tensor]
        yield from (part.resolve_conj().resolve_neg().contiguous() for part in parts if _has_memory(part))


def _sum_on_device(digest: Digest, tensor: Any) -> None:
    """The block sums of `Digest.memory`. Integer sums wrap, so they are the same in any order."""
    for chunk in tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).split(_CHUNK):
        width = min(-(-len(chunk) // 4), BLOCK)
        if not width:
            continue
        if (spare := -len(chunk) % (4 * width)) or chunk.storage_offset() % 4:
            chunk = torch.cat([chunk, chunk.new_zeros(spare)])
        sums = (chunk.view(torch.int32).view(-1, width) * _multipliers(tensor.device)[:width]).sum(1)
        digest.defer(sums, _fetch)


def _fetch(sums: list[Any]) -> bytes:
    with unobserved():
        devices = dict.fromkeys(each.device for each in sums)
        joined = [torch.cat([each for each in sums if each.device == device]).cpu() for device in devices]
        return b"".join(bytes(memory(each)) for each in joined)


@functools.cache
def _multipliers(device: Any) -> Any:
    return torch.frombuffer(bytearray(multipliers()), dtype=torch.int64).to(device)
