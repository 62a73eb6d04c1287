"""Values on the mock, for code that branches on them."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import d9m
import mock_cuda


def computed():
    """In this block each op runs on the mock, and then on the CPU for its result. A GPU needs no such help."""
    return _Computing() if mock_cuda.ACTIVE else contextlib.nullcontext()


class _Computing(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not _has_result(op) or not any(map(_is_on_device, tree_leaves((args, kwargs)))):
            return op(*args, **kwargs)
        copies = tree_map(_to_host, (args, kwargs))
        try:
            result, failure = op(*args, **kwargs), None
        except (RuntimeError, IndexError) as error:  # Some kernels check what others have computed for them.
            if isinstance(error, d9m.NondeterminismError | NotImplementedError) or "deterministic" in str(error):
                raise
            result, failure = None, error
        try:
            values = op(*copies[0], **copies[1])
        except RuntimeError:  # It is an op of CUDA's alone.
            if failure:
                raise failure from None
            return result
        if not op._schema.is_mutable:
            return values if isinstance(result, torch.Tensor) and result.is_cpu else tree_map(_to_device, values)
        for index, argument in enumerate(op._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                pair = (
                    given[index] if index < len(given) else named.get(argument.name)
                    for given, named in ((args, kwargs), copies)
                )
                tree_map(_write, *pair)
        return args[0] if failure else result


def _has_result(op):
    """Views are right as they are. The layers' arithmetic is slow, and decides nothing."""
    skipped = "empty", "convolution", "attention", "cudnn", "resize", "set_", "record_stream"
    return not op.is_view and op.namespace != "d9m" and not any(word in op.name() for word in skipped)


def _is_on_device(value):
    return value.is_cuda if isinstance(value, torch.Tensor) else getattr(value, "type", None) == "cuda"


def _to_host(value):
    if not _is_on_device(value):
        return value
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.cpu() if value.layout != torch.strided else _alias(value).clone()


def _to_device(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.cuda() if value.layout != torch.strided else _write(torch.empty_like(value, device="cuda"), value)


def _write(target, values):
    if isinstance(target, torch.Tensor) and target.layout == torch.strided:
        (_alias(target) if target.is_cuda else target).copy_(values)
    return target


def _alias(tensor):
    """The same bytes as a CPU tensor. A copy with strides would take a kernel."""
    storage = tensor.untyped_storage()
    host = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())
