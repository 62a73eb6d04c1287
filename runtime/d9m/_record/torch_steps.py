"""PyTorch's batches, losses and optimizer steps. Lightning and other trainers reach the same hooks."""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind
from torch.utils.weak import WeakIdKeyDictionary

from d9m._record import digests, streams, torch_digests
from d9m._record.digests import Digest
from d9m._record.patching import patch
from d9m._record.recorder import Recorder

_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def attach(_: ModuleType, recorder: Recorder) -> None:
    digests.readers.update(dict.fromkeys((torch.Tensor, list), torch_digests.read))
    streams.readers["torch"] = lambda: torch_digests.generator_state(torch.default_generator)
    streams.readers["cuda"] = _cuda_state
    _watch_loaders(recorder)
    _watch_losses(recorder, _watch_inputs(recorder))
    _watch_births(recorder)
    _watch_optimizers(recorder)


def _cuda_state() -> str | None:
    if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
        return None
    return torch_digests.generator_state(torch.cuda.default_generators[torch.cuda.current_device()])


def _is_tracing() -> bool:
    return bool(torch.compiler.is_compiling() or torch._C._get_tracing_state())


def _watch_loaders(recorder: Recorder) -> None:
    # Workers are sent their indices ahead of time, so each waits here for its batch.
    waiting: weakref.WeakKeyDictionary[Any, deque[Any]] = weakref.WeakKeyDictionary()

    def reset(original: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
        waiting.pop(iterator, None)
        original(iterator, *args, **kwargs)

    def next_index(original: Callable[[Any], Any], iterator: Any) -> Any:
        index = original(iterator)
        note_index(iterator, index)
        return index

    @recorder.log.careful
    def note_index(iterator: Any, index: Any) -> None:
        if iterator._dataset_kind == _DatasetKind.Iterable:
            return
        is_plain = type(index) is list and set(map(type, index)) == {int}
        waiting.setdefault(iterator, deque()).append(repr(index) if is_plain else Digest(index).hex())

    def next_batch(original: Callable[[Any], Any], iterator: Any) -> Any:
        batch = original(iterator)
        note_batch(iterator, batch)
        return batch

    @recorder.log.careful
    def note_batch(iterator: Any, batch: Any) -> None:
        if indices := waiting.get(iterator):
            recorder.note(order=indices.popleft(), batch=batch)
        else:
            recorder.note(batch=batch)

    patch(_BaseDataLoaderIter, "_reset", reset)
    patch(_BaseDataLoaderIter, "_next_index", next_index)
    patch(_BaseDataLoaderIter, "__next__", next_batch)


def _watch_inputs(recorder: Recorder) -> Callable[[], None]:
    """A global hook slows every module, so ours takes itself off once it has seen the outermost one's inputs.

    The function that is returned puts it back.
    """
    hooks, key = modules._global_forward_pre_hooks, -1  # PyTorch numbers the others from 0.
    is_compiled = False

    def arm() -> None:
        if not is_compiled:
            hooks[key] = forward

    def disarm() -> None:
        hooks.pop(key, None)

    def forward(module: Any, inputs: Any) -> None:
        if not _is_tracing() and torch.is_grad_enabled():
            note_inputs(inputs)

    @recorder.log.careful
    def note_inputs(inputs: Any) -> None:
        disarm()
        if inputs:
            recorder.note(inputs=inputs)

    def compiling(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal is_compiled
        is_compiled = True  # The compiler warns of a global hook, and compiles again when one comes or goes.
        disarm()
        return original(*args, **kwargs)

    arm()
    recorder.after_step.append(arm)
    patch(torch, "compile", compiling)
    return arm


def _watch_losses(recorder: Recorder, after_backward: Callable[[], None]) -> None:
    unscaled = WeakIdKeyDictionary()

    def scale(original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if not _is_tracing() and scaled is not outputs and isinstance(scaled, torch.Tensor):
            unscaled[scaled] = outputs
        return scaled

    def backward(original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_tracing():
            return original(outputs, *args, **kwargs)
        note_losses(outputs)
        result = original(outputs, *args, **kwargs)
        if kwargs.get("accumulate_grad", True):
            after_backward()
        return result

    @recorder.log.careful
    def note_losses(outputs: Any) -> None:
        with torch_digests.Unobserved():
            for output in outputs if isinstance(outputs, list | tuple) else [outputs]:
                if type(output) is torch.Tensor and output.numel() == 1 and output.is_floating_point():
                    loss = unscaled.get(output, output) if unscaled else output
                    if torch_digests.is_real(loss):
                        recorder.loss(loss.item() if loss.is_cpu else loss.clone())  # `item` would wait for a GPU.

    patch(torch.amp.GradScaler, "scale", scale)
    patch(torch.autograd, "_engine_run_backward", backward)


def _watch_births(recorder: Recorder) -> None:
    def born(module: Any, name: str, parameter: Any) -> None:
        if parameter is not None and not _is_tracing():
            recorder.born(parameter, f"{type(module).__name__}.{name}")

    modules.register_module_parameter_registration_hook(born)


def _watch_optimizers(recorder: Recorder) -> None:
    started: weakref.WeakSet[Any] = weakref.WeakSet()

    def before(optimizer: Any, args: Any, kwargs: Any) -> None:
        if optimizer not in started and not _is_nested():
            started.add(optimizer)
            recorder.initial(_parameters(optimizer))

    def after(optimizer: Any, args: Any, kwargs: Any) -> None:
        parameters = _parameters(optimizer)
        if not _is_nested() and any(map(torch_digests.is_real, parameters)):
            # A closure, such as Lightning's, makes the gradients within the step.
            recorder.end_step(parameters, [parameter.grad for parameter in parameters])

    register_optimizer_step_pre_hook(_uncompiled(recorder.log.careful(before)))
    register_optimizer_step_post_hook(_uncompiled(recorder.log.careful(after)))


def _uncompiled(hook: Callable[..., None]) -> Any:
    """This form of `torch.compiler.disable` imports the compiler at its first call, by when an optimizer has."""
    return torch._disable_dynamo(hook)


def _is_nested() -> bool:
    """One optimizer's step may run another's, or its base class's. Only the outermost counts."""
    frame: FrameType | None = sys._getframe(1)
    steps = 0
    while frame is not None:
        steps += frame.f_code is _STEP
        frame = frame.f_back
    return steps > 1


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
