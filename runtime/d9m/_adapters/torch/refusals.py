"""Recognise the errors that PyTorch raises in deterministic mode."""

import re

from d9m._core.errors import Refusal

_NO_KERNEL = re.compile(r"([^:\n]+) does not have a deterministic implementation(?=, but you set)")
_CUBLAS = "not deterministic because it uses CuBLAS"


def recognise(error: BaseException) -> Refusal | None:
    # `torch.multiprocessing.spawn` passes on a worker's error as the text of a `ProcessRaisedException`.
    if not isinstance(error, RuntimeError) and type(error).__name__ != "ProcessRaisedException":
        return None
    message = str(error)
    if match := _NO_KERNEL.search(message):
        return _of_kernel(match[1].strip(), on_cuda=bool(re.search("(?i)cuda|gpu", match[1])))
    if _CUBLAS in message:
        return Refusal(
            "torch",
            text=_CUBLAS,
            op="cuBLAS",
            problem="has no fixed workspace",
            why="This PyTorch reads `CUBLAS_WORKSPACE_CONFIG` once, and did so before the guard set it.",
            remedy="Call `d9m.enable()` before any work on the GPU, or start with `CUBLAS_WORKSPACE_CONFIG=:4096:8`.",
        )
    return None


def foretold(kernel: str) -> Refusal:
    """What torch would say of a kernel on a GPU."""
    return _of_kernel(kernel, on_cuda=True)


def _of_kernel(kernel: str, on_cuda: bool) -> Refusal:
    phase = "backward pass" if "backward" in kernel or "grad" in kernel else "implementation"
    return Refusal(
        "torch",
        text=f"{kernel} does not have a deterministic implementation",
        op=kernel,
        problem=f"has no deterministic {phase}{' on CUDA' if on_cuda else ''}",
        why="PyTorch's only kernel for this op may give another result on each run.",
        remedy="Compute it from other ops, or on the CPU if only the GPU kernel is refused. A newer PyTorch may have a "
        "deterministic kernel. `allow` also takes the name of any operator, written `aten::NAME`.",
    )
