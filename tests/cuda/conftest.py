"""These tests run on the mock driver, and on a GPU unless they read the mock's log."""

import mock_cuda
import pytest
import torch


def pytest_runtest_setup():
    if not torch.cuda.is_available():
        pytest.skip(f"needs a GPU, or the mock driver: run {mock_cuda.HOW}")
