"""Digests of PyTorch's tensors. Those on a GPU are summed there, and nothing waits until the step ends."""

import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import torch

from d9m._core import digests
from d9m._core.digests import Digest

_BLOCK = 4096  # In words of four bytes.
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_UNREAL = (torch.nn.parameter.UninitializedTensorMixin, torch._subclasses.FakeTensor)
_HAS_RAW_KEYS = hasattr(torch._C.DispatchKeySet, "raw_repr")
_CHUNK = 16 << 20  # Bytes. The products take twice as much again.
_SMALL = 1 << 20  # Bytes. To copy less costs less than to launch its kernels.

_ordinary_keys: set[int] = set()


class Unobserved:
    """Keeps our own ops from autograd, from the program's modes and subclasses, and from a replay's."""

    def __enter__(self) -> None:
        self._guards = torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch()
        for guard in self._guards:
            guard.__enter__()
        self._had_grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        torch._C._set_grad_enabled(self._had_grad)
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


def read(digest: Digest, value: Any) -> bool:
    """Take in a tensor, or a list of them such as a model's gradients."""
    if isinstance(value, torch.Tensor):
        value = [value]
    elif not _are_tensors(value):
        return False
    on_devices = []
    with torch._C.DisableTorchFunction():
        for tensor in value:
            if tensor is None:
                digest.label(None)
                continue
            for part in (tensor,) if _is_ordinary(tensor) else _readable_parts(tensor):
                if _is_summed_in_place(part):
                    digest.array(part.dtype, part.shape, b"")
                    on_devices.append(part)
                else:
                    digest.array(part.dtype, part.shape, _memory(part))
    if on_devices:
        _sum_on_devices(digest, on_devices)
    return True


def _is_ordinary(tensor: Any) -> bool:
    """Whether it can be read as it is. Its dispatch keys answer a dozen questions, so those are asked once."""
    if type(tensor) not in _PLAIN or not _HAS_RAW_KEYS:
        return False
    if (keys := torch._C._dispatch_keys(tensor).raw_repr()) not in _ordinary_keys:
        if not ((tensor.is_cpu or tensor.is_cuda) and is_real(tensor) and _is_dense(tensor)):
            return False
        _ordinary_keys.add(keys)
    return bool(tensor.is_contiguous() and tensor.untyped_storage().nbytes())


def _readable_parts(tensor: Any) -> list[Any]:
    with Unobserved():
        return [part if _is_summed_in_place(part) else part.cpu().contiguous() for part in _dense_parts(tensor)]


def _is_summed_in_place(tensor: Any) -> bool:
    return bool(tensor.is_cuda)


def _are_tensors(values: list[Any]) -> bool:
    kinds = set(map(type, values)) - {type(None)}
    return bool(kinds) and all(issubclass(kind, torch.Tensor) for kind in kinds)


def _packed(tensors: list[Any]) -> Iterator[Any]:
    """Flat tensors with the same values. Small ones are joined, since each would cost its own kernels."""
    packs: dict[tuple[Any, Any], list[Any]] = {}
    size = 0
    for tensor in tensors:
        if tensor.nbytes > _SMALL:
            yield tensor.contiguous().view(-1)
            continue
        packs.setdefault((tensor.device, tensor.dtype), []).append(tensor)
        if (size := size + tensor.nbytes) > _CHUNK:
            yield from map(torch._C._nn.flatten_dense_tensors, packs.values())
            packs, size = {}, 0
    yield from map(torch._C._nn.flatten_dense_tensors, packs.values())


def _memory(tensor: Any) -> memoryview:
    """`Tensor.numpy` would leave the storage unable to resize, which the program would notice."""
    return digests.memory(tensor.data_ptr(), tensor.nbytes)


def is_real(tensor: Any) -> bool:
    """Whether a tensor has values that can be read now."""
    return not (
        tensor.is_meta
        or (type(tensor) not in _PLAIN and isinstance(tensor, _UNREAL))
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
    if type(tensor) in _PLAIN and is_real(tensor) and _is_dense(tensor):
        yield tensor
    elif hasattr(tensor, "__tensor_flatten__"):  # A sharded or quantised tensor, which holds others.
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
        yield from (part.resolve_conj().resolve_neg() for part in parts if _has_memory(part))


def _sum_on_devices(digest: Digest, tensors: list[Any]) -> None:
    with Unobserved():
        if is_real(tensors[0]):  # None is while a CUDA graph is being captured.
            for tensor in _packed(tensors):
                _sum_on_device(digest, tensor)


def _sum_on_device(digest: Digest, tensor: Any) -> None:
    """Weigh each word by its place in a block, and sum the block. Integer sums wrap, so their order is no matter."""
    for chunk in tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).split(_CHUNK):
        width = min(-(-len(chunk) // 4), _BLOCK)
        if not width:
            continue
        if (spare := -len(chunk) % (4 * width)) or chunk.storage_offset() % 4:
            chunk = torch.cat([chunk, chunk.new_zeros(spare)])
        sums = (chunk.view(torch.int32).view(-1, width) * _multipliers(tensor.device)[:width]).sum(1)
        digest.defer(sums, _fetch)


def _fetch(sums: list[Any]) -> bytes:
    with Unobserved():
        devices = dict.fromkeys(each.device for each in sums)
        joined = [torch.cat([each for each in sums if each.device == device]).cpu() for device in devices]
        return b"".join(bytes(_memory(each)) for each in joined)


@functools.cache
def _multipliers(device: Any) -> Any:
    """An odd 64-bit number for each word of a block, so that no change to one word leaves the block's sum as it was."""
    data = bytearray(hashlib.shake_128(b"d9m trace 1").digest(8 * _BLOCK))
    return (torch.frombuffer(data, dtype=torch.int64) | 1).to(device)
