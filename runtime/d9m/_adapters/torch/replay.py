"""In a replay, record what goes into and comes out of every PyTorch op."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from d9m._adapters.torch import digests as torch_digests
from d9m._adapters.torch import streams
from d9m._core import digests
from d9m._core.digests import Digest
from d9m._core.log import Place
from d9m._core.patches import intercept
from d9m._core.recorder import Passes, Recorder

_UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
_NOT_KERNELS = {"_c10d_functional", "c10d", "c10d_functional", "profiler"}
_PARTLY_WRITTEN = {"_cudnn_init_dropout_state", "_resize_output_", "resize_", "resize_as_", "set_"}


def attach(recorder: Recorder) -> None:
    needs = "._C._current_autograd_node .autograd._get_sequence_nr ._ops.OpOverload"
    recorder.watch("torch", _watch_ops, "PyTorch's ops", needs)


def _watch_ops(recorder: Recorder, undo: ExitStack) -> None:
    digests.value_readers.append(_read_value)
    recorder.at_replay(_Ops(recorder).__enter__)  # The autograd engine hands the mode on to its threads.

    def compiling(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Compiled code hides its ops, and the compiler would take in the functions that follow the statements."""
        recorder.log.write("uncompiled", compiler="torch.compile")
        if hasattr(torch.compiler, "set_stance"):
            torch.compiler.set_stance("force_eager")
        else:
            importlib.import_module("torch._dynamo").config.disable = True
        return original(*args, **kwargs)

    intercept(torch, "compile", compiling, undo)


def _read_value(value: Any) -> str | None:
    if isinstance(value, torch.Generator):
        return digests.GENERATOR + streams.checksum(value)
    if isinstance(value, torch.utils.data.TensorDataset):
        return digests.DATA + Digest([_read_value(tensor) for tensor in value.tensors]).hex()
    if not isinstance(value, torch.Tensor) or torch.compiler.is_compiling() or not torch_digests.is_real(value):
        return None
    with torch_digests.Unobserved():
        if value.layout == torch.strided and value.numel() > digests.MOST_ELEMENTS:
            value = value.detach()[:: digests.stride(value.numel())]
        return digests.DATA + Digest(value).hex()


class _Ops(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._process = os.getpid()
        self._garbage = int.from_bytes(os.urandom(3), "little") / 2**24
        self._passes = Passes()
        self._forward_sites: dict[int, Place | None] = {}

    def _filling(self, tensor: Any) -> float:
        """What a user's constructor leaves unfilled must differ in the replays too, whatever the memory held."""
        frame: Any = sys._getframe(2)
        while frame and frame.f_globals.get("__name__", "").startswith(("torch._dynamo", "torch._compile")):
            frame = frame.f_back
        is_own = (
            frame
            and frame.f_code.co_name in ("__init__", "<module>")
            and self._recorder.log.source(frame.f_code.co_filename)
        )
        return self._garbage if is_own and tensor.is_floating_point() else 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload) or op.namespace in _NOT_KERNELS or os.getpid() != self._process:
            return op(*args, **kwargs)
        node = torch._C._current_autograd_node()
        site = self._recorder.log.place()
        if node is None:  # Autograd has already numbered this op's node, if it has one.
            self._forward_sites.setdefault(torch.autograd._get_sequence_nr() - 1, site)
        else:
            site = self._forward_sites.get(node._sequence_nr(), site)
        name = op.overloadpacket.__name__
        if name in _UNINITIALISED:  # What the memory held would look like the work of a kernel.
            result = op(*args, **kwargs)
            return result.fill_(self._filling(result)) if result.layout == torch.strided else result
        if op.is_view or name in _PARTLY_WRITTEN or not all(map(torch_digests.is_real, _tensors((args, kwargs)))):
            return op(*args, **kwargs)
        backward = node and node.name()
        if (number := self._passes.count(self._recorder.step, site, name, backward)) is None:
            return op(*args, **kwargs)

        may_draw = torch.Tag.nondeterministic_seeded in op.tags
        before = _states(args, kwargs) if may_draw else None
        given = {key: value for key, value in kwargs.items() if key != "out"}
        started = [Digest(each) for each in _leaves((args, given))]
        result = op(*args, **kwargs)
        inputs = [each.hex() for each in started]  # This waits for the GPU, so a copy to the host is whole when read.
        self._recorder.log.write(
            "op",
            op=f"{op.namespace}::{name}",
            step=self._recorder.step,
            site=site,
            backward=backward,
            number=number,
            inputs=inputs,
            outputs=[Digest(each).hex() for each in _outputs(op, args, result)],
            drew=before if may_draw and before != _states(args, kwargs) else None,
            strict=torch.are_deterministic_algorithms_enabled()
            and not torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        return result


def _outputs(op: Any, args: Any, result: Any) -> list[Any]:
    """What an op returns, then the arguments that it writes into."""
    marks = (argument.alias_info for argument in op._schema.arguments)
    written = [value for value, mark in zip(args, marks, strict=False) if mark and mark.is_write]
    return list({id(tensor): tensor for tensor in _tensors((result, written))}.values())


def _states(args: Any, kwargs: Any) -> str:
    own = [each for each in _leaves((args, kwargs)) if isinstance(each, torch.Generator)]
    if own:
        return streams.checksum(own[0])
    return " ".join(streams.checksums(torch).values())


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value


def _tensors(value: Any) -> Iterator[Any]:
    return (each for each in _leaves(value) if isinstance(each, torch.Tensor))
