"""PyTorch's batches, losses and optimizer steps. Lightning and other trainers reach the same hooks."""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from traceback import walk_stack
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import dataloader
from torch.utils.weak import WeakIdKeyDictionary

from d9m._adapters.torch import digests as torch_digests
from d9m._core import digests
from d9m._core.digests import Digest
from d9m._core.patches import intercept
from d9m._core.recorder import Ending, Recorder

_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__
_TENSORS = """._C._DisableTorchDispatch ._C._dispatch_keys ._C._functorch.is_functorch_wrapped_tensor
    ._is_functional_tensor ._C._nn.flatten_dense_tensors"""
_TRACING = "._C._get_tracing_state"
_LOADER = ".utils.data.dataloader._BaseDataLoaderIter._next_index .utils.data.dataloader._DatasetKind"
_PASSES = f"{_TRACING} .autograd._engine_run_backward .nn.modules.module._global_forward_pre_hooks"

_known: Any = weakref.WeakValueDictionary()  # The modules by id, in the order in which they were first seen.


def attach(recorder: Recorder) -> None:
    recorder.describers.append(_describe)
    recorder.log.rank = _rank
    recorder.watch("torch", _watch_optimizers, "PyTorch's steps", f"{_TENSORS} ._disable_dynamo", decides=True)
    recorder.watch("torch", _watch_births, "the buffers of PyTorch's models", _TRACING, decides=True)
    recorder.watch("torch", _watch_saves, "the files of `torch.save`", decides=True)
    recorder.watch("torch", _watch_loaders, "a DataLoader's batches", _LOADER)
    recorder.watch("torch", _watch_losses, "the inputs and losses of PyTorch's models", _PASSES)


def _watch_saves(recorder: Recorder, undo: ExitStack) -> None:
    def save(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        recorder.wrote(args[1] if args[1:] else kwargs.get("f"))
        original(*args, **kwargs)

    intercept(torch, "save", save, undo)


def _rank() -> tuple[int, int] | None:
    group = getattr(getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None), "default_pg", None)
    return None if group is None else (group.rank(), group.size())


def _describe(facts: dict[str, Any]) -> None:
    facts["torch threads"] = torch.get_num_threads()
    if torch.cuda.is_initialized():
        facts |= {"gpu": torch.cuda.get_device_name(), "cuda": torch.version.cuda}
        facts["cudnn"] = torch.backends.cudnn.version()
    facts["torch instructions"] = torch.backends.cpu.get_cpu_capability()


def _is_tracing() -> bool:
    return bool(torch.compiler.is_compiling() or torch._C._get_tracing_state())


def _watch_loaders(recorder: Recorder, undo: ExitStack) -> None:
    # Workers are sent their indices ahead of time, so each waits here for its batch.
    waiting: weakref.WeakKeyDictionary[Any, deque[Any]] = weakref.WeakKeyDictionary()

    def reset(original: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
        waiting.pop(iterator, None)
        original(iterator, *args, **kwargs)

    def note_index(iterator: Any, index: Any) -> None:
        if iterator._dataset_kind == dataloader._DatasetKind.Iterable:
            return
        is_plain = type(index) is list and set(map(type, index)) == {int}
        waiting.setdefault(iterator, deque()).append(repr(index) if is_plain else Digest(index).hex())

    def note_batch(iterator: Any, batch: Any) -> None:
        indices = waiting.get(iterator)
        recorder.batch(batch, indices.popleft() if indices else None, iterator._num_yielded)

    intercept(dataloader._BaseDataLoaderIter, "_reset", reset, undo)
    recorder.after(dataloader._BaseDataLoaderIter, "_next_index", note_index, undo)
    recorder.after(dataloader._BaseDataLoaderIter, "__next__", note_batch, undo)


def _watch_inputs(recorder: Recorder, undo: ExitStack) -> Callable[[], None]:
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
            note_inputs(module, inputs)

    @recorder.log.careful
    def note_inputs(module: Any, inputs: Any) -> None:
        disarm()
        _known[id(module)] = module  # A copy, or one from a pickle, has not been seen to be built.
        if inputs:
            recorder.note(inputs=inputs)

    def compiling(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal is_compiled
        is_compiled = True  # The compiler warns of a global hook, and compiles again when one comes or goes.
        disarm()
        return original(*args, **kwargs)

    arm()
    recorder.after_step.append(arm)
    intercept(torch, "compile", compiling, undo)
    return arm


def _watch_losses(recorder: Recorder, undo: ExitStack) -> None:
    unscaled, after_backward = WeakIdKeyDictionary(), _watch_inputs(recorder, undo)

    def scale(original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if not _is_tracing() and scaled is not outputs and isinstance(scaled, torch.Tensor):
            unscaled[scaled] = outputs
            if recorder.is_resuming:
                recorder.loss_scale(scaler.get_scale())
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
        if recorder.is_resuming:
            held = (each for module in list(_known.values()) for each in torch.nn.Module.parameters(module, False))
            recorder.before_backward(has_gradients=any(each.is_leaf and each.grad is not None for each in held))
        with torch_digests.Unobserved():
            for output in outputs if isinstance(outputs, list | tuple) else [outputs]:
                if type(output) is torch.Tensor and output.numel() == 1 and output.is_floating_point():
                    loss = unscaled.get(output, output) if unscaled else output
                    if torch_digests.is_real(loss):
                        recorder.loss(loss.item() if loss.is_cpu else loss.clone())  # `item` would wait for a GPU.

    intercept(torch.amp.GradScaler, "scale", scale, undo)
    intercept(torch.autograd, "_engine_run_backward", backward, undo)


def _watch_births(recorder: Recorder, undo: ExitStack) -> None:
    def born(module: Any, name: str, parameter: Any) -> None:
        if parameter is not None and not _is_tracing():
            recorder.born(parameter, f"{type(module).__name__}.{name}")
            _known[id(module)] = module

    def joined(module: Any, name: str, part: Any) -> None:
        if not _is_tracing():
            _known[id(module)] = module

    modules.register_module_parameter_registration_hook(born)
    modules.register_module_module_registration_hook(joined)


class _Training:
    """An optimizer's tensors and its model's buffers. It does not hold the optimizer, and is read as that dies."""

    def __init__(self, optimizer: Any) -> None:
        self.follow(optimizer)
        own = set(map(id, self.parameters))
        models = [
            each for each in list(_known.values()) if not own.isdisjoint(map(id, torch.nn.Module.parameters(each)))
        ]
        parts = {id(part): part for model in models for part in model.modules()}
        self._buffers = [part._buffers for part in parts.values() if part._buffers]

    def follow(self, optimizer: Any) -> None:
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._state = getattr(optimizer, "state", {})

    def state(self) -> list[Any]:
        held = (self._state.get(parameter, {}) for parameter in self.parameters)
        return [each[name] for each in held if isinstance(each, dict) for name in sorted(each, key=str)]

    def read(self) -> dict[str, Any]:
        buffers = [buffer for each in self._buffers for buffer in each.values()]
        return {"weights": self.parameters, "buffers": buffers, "state": self.state()}


def _watch_optimizers(recorder: Recorder, undo: ExitStack) -> None:
    digests.readers.update(dict.fromkeys((torch.Tensor, list), torch_digests.read))
    trainings: weakref.WeakKeyDictionary[Any, tuple[_Training, Ending]] = weakref.WeakKeyDictionary()

    def before(optimizer: Any, args: Any, kwargs: Any) -> None:
        if (optimizer in trainings and not recorder.is_resuming) or _is_nested():
            return
        if optimizer not in trainings:
            training = _Training(optimizer)
            trainings[optimizer] = training, recorder.ending(training.read)
            weakref.finalize(optimizer, trainings[optimizer][1])
            recorder.initial(training.parameters)
        if recorder.is_resuming:
            (training := trainings[optimizer][0]).follow(optimizer)
            recorder.before_update(training.state(), [float(group.get("lr") or 0) for group in optimizer.param_groups])

    def after(optimizer: Any, args: Any, kwargs: Any) -> None:
        if optimizer not in trainings or _is_nested():
            return
        training, ending = trainings[optimizer]
        training.follow(optimizer)
        if any(map(torch_digests.is_real, training.parameters)):
            # A closure, such as Lightning's, makes the gradients within the step.
            recorder.end_step(training.parameters, [parameter.grad for parameter in training.parameters], ending)

    # This form of `torch.compiler.disable` imports the compiler at its first call, by when an optimizer has.
    register_optimizer_step_pre_hook(torch._disable_dynamo(recorder.log.careful(before)))
    register_optimizer_step_post_hook(torch._disable_dynamo(recorder.log.careful(after)))


def _is_nested() -> bool:
    """One optimizer's step may run another's, or its base class's. Only the outermost counts."""
    return sum(frame.f_code is _STEP for frame, _ in walk_stack(sys._getframe(1))) > 1
