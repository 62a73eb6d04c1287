"""Recognise the errors that PyTorch raises in deterministic mode."""

import re

from d9m._errors import Refusal

_NO_KERNEL = re.compile(r"([^:\n]+) does not have a deterministic implementation(?=, but you set)")
_CUBLAS = "not deterministic because it uses CuBLAS"


def recognise(error: BaseException) -> Refusal | None:
    # `torch.multiprocessing.spawn` passes on a worker's error as the text of a `ProcessRaisedException`.
    if not isinstance(error, RuntimeError) and type(error).__name__ != "ProcessRaisedException":
        return None
    message = str(error)
    if match := _NO_KERNEL.search(message):
        kernel = match[1].strip()
        phase = "backward pass" if "backward" in kernel else "implementation"
        device = " on CUDA" if "cuda" in kernel.lower() else ""
        return Refusal(
            "torch",
            text=match[0].strip(),
            op=kernel,
            problem=f"has no deterministic {phase}{device}",
            why="PyTorch's only kernel for this op may give another result on each run.",
            remedy="Compute it from other ops, or on the CPU if only the GPU kernel is refused. "
            "A newer PyTorch may have a deterministic kernel.",
        )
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
