import os
from unittest import mock

import pytest

from d9m._core import streams


@pytest.fixture(autouse=True)
def leave_no_trace():
    """A Seeder puts nothing back, and other tests need the streams and the import system as they were."""
    streams.push(leave_no_trace, 0)
    with mock.patch.dict(os.environ):
        streams._layers[-1].seed = streams._layers[-1].lineage = None
        yield
    streams.pop(leave_no_trace)
