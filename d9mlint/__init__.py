"""Find, fix and guard against nondeterminism in machine-learning code."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from d9m import guard

__version__ = "0.1.0"
__all__ = ["guard"]


def __getattr__(name: str) -> object:
    if name == "guard":
        from d9m import guard

        return guard
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
