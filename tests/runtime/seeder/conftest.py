import os
import sys
from contextlib import ExitStack
from unittest import mock

import pytest

from d9m._adapters.registry import STREAMS
from d9m._seeder import streams


@pytest.fixture(autouse=True)
def leave_no_trace():
    """A Seeder puts nothing back, and other tests need the streams and the import system as they were."""
    with ExitStack() as undo, mock.patch.dict(os.environ):
        for name, seed in STREAMS.items():
            if name in sys.modules:
                seed(sys.modules[name], 0, undo)
        yield
    streams._owed.clear()
    while streams._watcher._watches:
        streams._watcher.stop()
