"""Whether a use of randomness is the user's doing and may reach a result, and at which line."""

import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from d9m._core.frames import Owner, Site, owner


def _modules(names: str) -> tuple[str, ...]:
    return tuple(f"{name}." for name in names.split())


# These pass a call on, and have no purpose of their own for the numbers.
_CONDUITS = _modules("d9m numpy random torch._dynamo.output_graph")

# These draw for their results. Others draw for names and retries, or take a seed whether or not they will use it, as
# scikit-learn's `SVC` and `Lasso` do.
_MODELLING = _modules("""
    albumentations gym gymnasium imblearn keras optuna.samplers pandas scipy.cluster scipy.optimize
    scipy.sparse._construct scipy.sparse.linalg._eigen scipy.stats sklearn.cluster sklearn.datasets
    sklearn.decomposition sklearn.ensemble._bagging sklearn.ensemble._base sklearn.ensemble._forest
    sklearn.linear_model._stochastic_gradient sklearn.manifold sklearn.mixture sklearn.model_selection
    sklearn.neural_network sklearn.utils tf_keras timm.data torchvision transformers.data
""")

# What is drawn anywhere under these is thrown away or overwritten.
_DISCARDING_MODULES = _modules("""
    keras.src.legacy.saving keras.src.saving tf_keras.src.saving torch._dynamo.convert_frame torch._inductor.compile_fx
    torch._inductor.runtime.benchmarking torch.autograd.gradcheck torchinfo torchsummary
""")
_DISCARDING_FUNCTIONS = frozenset({"from_pretrained", "load_from_checkpoint"})
_LOADER = "torch.utils.data.dataloader"  # It draws a seed for its workers, even if it has none.

_EXCUSED = re.compile(
    r"\bsleep\(|back_?off|retry|\bstring\.(ascii_|digits|hexdigits)|#\s*d9mlint:\s*ignore\[[^]]*(seed|rng)",
    re.IGNORECASE,
)


class Cause(NamedTuple):
    site: Site
    library: str | None  # The package that acted for the line, if the line did not act itself.


def cause(any_library: bool = False) -> Cause | None:
    """Follow the running call out to the user's line. None if there is no such line, or no reason to trouble it."""
    library = None
    for frame, module in _stack():
        code = frame.f_code
        if _is_users(frame, module):
            site = _unless_excused(frame)
            return Cause(site, library) if site and not _is_discarded() else None
        if code.co_name == "<module>":  # A library is being imported.
            return None
        if library is None and not f"{module}.".startswith(_CONDUITS) and not code.co_filename.startswith("<"):
            if module == _LOADER or not (any_library or f"{module}.".startswith(_MODELLING)):
                return None
            library = module.partition(".")[0]
    return None


def users_line() -> Site | None:
    return next((_unless_excused(frame) for frame, module in _stack() if _is_users(frame, module)), None)


def _unless_excused(frame: FrameType) -> Site | None:
    site = Site(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
    return None if _EXCUSED.search(site.text) else site


def _stack() -> Iterator[tuple[FrameType, str]]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame, str(frame.f_globals.get("__name__"))
        frame = frame.f_back


def _is_users(frame: FrameType, module: str) -> bool:
    code = frame.f_code
    if code.co_filename == "<string>" and (module != "__main__" or code.co_name == "__init__"):
        return False  # Generated, as a dataclass's constructor is.
    kind = owner(code.co_filename)
    return kind is Owner.USER or (kind is Owner.LIBRARY and module == "__main__")


def _is_discarded() -> bool:
    return any(
        frame.f_code.co_name in _DISCARDING_FUNCTIONS or f"{module}.".startswith(_DISCARDING_MODULES)
        for frame, module in _stack()
    )
