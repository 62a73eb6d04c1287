"""The mock shows what the other tests rely on it to show."""

import pytest
import torch
from mock_cuda import captured, measured, needs_mock

pytestmark = needs_mock


def test_it_counts_launches_syncs_and_bytes():
    x = torch.ones(16, 16).cuda()
    activity = measured(lambda: ((x + 1) @ x).cpu())
    assert (len(activity.kernels), activity.routines, activity.syncs) == (1, ["cublasSgemm_v2"], 1)
    assert activity.peak == activity.allocated == 2 * x.nbytes


def test_it_copies_and_does_not_compute():
    x = torch.ones(3).cuda()
    assert (x.tolist(), (x + 1).tolist()) == ([1, 1, 1], [0, 0, 0])
    assert "no GPU" in torch.cuda.get_device_name()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_holds_launches_and_cannot_wait_for_the_device():
    x = torch.ones(3).cuda()
    assert captured(lambda: x + x + x).launches == 2
    with pytest.raises(RuntimeError, match="captur"):
        captured(lambda: x.sum().item())
