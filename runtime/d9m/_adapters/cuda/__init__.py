"""The kernel audit: refuse a GPU kernel that no table knows and that adds floats atomically."""

from collections.abc import Callable

from d9m._core.scopes import Policy

TRITON = "every Triton kernel"
CUPY = "every CuPy kernel"
EXTENSIONS = "every kernel of C++ extensions"

refusers: list[Callable[[Policy], bool]] = []  # Whether a policy refuses a kernel of a library that has been read.
