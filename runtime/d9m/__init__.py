"""Make a training run repeat bit for bit, or stop at the line where it cannot."""

from d9m._core.errors import NondeterminismError, NondeterminismWarning
from d9m._core.imports import submodules as _submodules
from d9m._guard import enable, guard, seed
from d9m._seeder import Seeder

__all__ = ["NondeterminismError", "NondeterminismWarning", "Seeder", "enable", "guard", "seed"]

__getattr__ = _submodules(__name__, "tf", "torch", "torchvision")
