"""Warn of randomness that nobody seeded.

A stream is watched only while it is known to hold entropy, and only until its first draw that matters. Wherever that
cannot be known, it counts as seeded.
"""

import sys

from d9m._core.scopes import Hook
from d9m._unseeded import numpy_streams, python_streams, torch_streams, workers

HOOKS = [
    Hook("random", python_streams.install),
    Hook("numpy.random", numpy_streams.install),
    Hook("torch", torch_streams.install),
    Hook("torch", workers.install),
]


def remember() -> None:
    """Note which global streams hold entropy. A draw, or a seeded guard, erases the signs of that."""
    python_streams.remember()
    if hasattr(sys.modules.get("numpy.random"), "mtrand"):
        numpy_streams.remember(sys.modules["numpy.random"])


remember()
