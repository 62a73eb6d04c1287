"""Count the launches, host syncs and bytes of each op and training step on the mock driver, natively and guarded.

python tests/mock_cuda python benchmarks/torch_counts.py [WORD ...]
"""

import statistics
import sys
import warnings
from collections.abc import Callable

import mock_cuda
import torch
from mock_cuda import promises
from mock_cuda.values import computed
from torch_cases import cases
from torch_models import MODELS, trainer


def count(name: str, step: Callable[[], object], branches: bool = False) -> list[float]:
    """Print a row, and return the guard's launches and bytes as multiples of native."""
    (native, _), needs_values = (promises.outcome(step, None, True), True) if branches else promises.original(step)
    ours = promises.outcome(step, promises.training(), needs_values).eager
    ratios = [ours.launches / native.launches, ours.peak / native.peak, ours.allocated / native.allocated]
    cells = f"{native.launches} | {ours.launches} | {native.syncs} | {ours.syncs} | {ratios[1]:.2f} | {ratios[2]:.2f}"
    print(f"| {name} | {cells} |", flush=True)
    return ratios


def main() -> None:
    if not mock_cuda.ACTIVE:
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    mock_cuda.pass_proofs()

    def wanted(name: str) -> bool:
        return not sys.argv[1:] or any(word in name for word in sys.argv[1:])

    print(f"PyTorch {torch.__version__} on the mock driver. These are counts, and say nothing of time.\n")
    print(
        "| | Launches | Guarded | Syncs | Guarded | Peak bytes, guarded | All bytes, guarded |",
        "|" + " --- |" * 7,
        sep="\n",
    )
    with mock_cuda.pooled(False):
        ratios = []
        for case in (case for case in cases("cuda", small=True) if wanted(case.name)):
            with computed():
                step = case.bind(torch)
            ratios.append(count(case.name, step))
        if ratios:
            print(
                "| Geometric mean | | {:.2f} times | | | {:.2f} | {:.2f} |".format(
                    *map(statistics.geometric_mean, zip(*ratios, strict=True))
                )
            )
        for name in filter(wanted, MODELS):
            with computed():
                _, step = trainer(name, "cuda", small=True)
            count(name, step, branches=name == "Mask R-CNN")  # With zeros, it would pick no boxes.


if __name__ == "__main__":
    main()
