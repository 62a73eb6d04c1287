"""Count the launches, host syncs and memory of each op on the mock driver: with no guard, and under one.

python tests/mock_cuda python benchmarks/torch_counts.py [--portable] [WORD ...]
"""

import argparse
import contextlib
import warnings

import mock_cuda
import torch
from mock_cuda.promises import training
from torch_cases import cases

from d9m._ops.torch import proofs, routes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--portable", action="store_true", help="leave Triton out")
    parser.add_argument("words", nargs="*", help="count only the cases whose names hold one of these")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    routes.USE_TRITON = not options.portable
    for name in proofs.NAMES:  # The mock has no values to prove a kernel with, and a cache of its own.
        proofs.record(name, torch.device("cuda", 0))

    print("| Op | Launches | Host syncs | Peak MB |\n| --- | --- | --- | --- |")
    for case in cases("cuda"):
        # Building a sparse matrix takes values.
        if not case.use.endswith("graph") and any(word in case.name for word in options.words or [""]):
            counts = []
            for scope in contextlib.nullcontext, training:
                with mock_cuda.pooled(False), scope():
                    found = mock_cuda.measured(case.bind(torch))
                counts.append((found.launches, found.syncs, round(found.peak / 1e6)))
            cells = " | ".join(f"{theirs} → {ours}" for theirs, ours in zip(*counts, strict=True))
            print(f"| {case.name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
