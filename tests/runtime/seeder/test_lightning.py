import pickle
import sys

import pytest
import torch
from runtime.seeder import lightning_training, training
from runtime.seeder.lightning_training import fit

import d9m

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="The runs fork, and name Linux's loopback interface."),
    pytest.mark.filterwarnings("ignore"),
]


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    training.run_until_killed(lightning_training.__file__, folder)
    return folder


def test_a_run_killed_after_epoch_2_resumes_on_the_same_bits(killed, tmp_path):
    last = killed / "killed/step=8.ckpt"
    assert max(last.parent.iterdir()) == last
    assert fit(tmp_path / "a", last, seed=1) == fit(tmp_path / "b")  # The seed, too, comes from the checkpoint.


def test_without_the_callback_it_does_not(tmp_path):
    never_stopped = fit(tmp_path, uses_callback=False)
    assert fit(tmp_path, uses_callback=False) == never_stopped
    assert fit(tmp_path, tmp_path / "step=8.ckpt", uses_callback=False) != never_stopped


def test_two_ranks_resume_on_the_same_bits_each_with_its_own_state(killed):
    never_stopped, resumed = (killed / "ranks.txt").read_text().split()
    assert resumed == never_stopped
    first, second = torch.load(killed / "ranks/step=4.ckpt", weights_only=True)["callbacks"]["d9m.Seeder"]["ranks"]
    assert (first["rank"], second["rank"]) == (0, 1)
    assert first["streams"]["torch"] != second["streams"]["torch"]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"workers": 1}, id="persistent workers"),
        pytest.param({"workers": 1, "val_check_interval": 2}, id="validation inside the epoch"),
        pytest.param({"max_steps": 16}, id="a limit in steps"),
        pytest.param({"saving": {"every_n_train_steps": 4}}, id="saved at the last batch"),
        pytest.param({"saving": {"every_n_train_steps": 4}, "reload_dataloaders_every_n_epochs": 1}, id="and reloaded"),
        pytest.param({"saving": {"save_on_train_epoch_end": False}}, id="saved after validation"),
        pytest.param({"reload_dataloaders_every_n_epochs": 1}, id="reloaded loaders"),
        pytest.param({"limit_val_batches": 0}, id="no validation"),
    ],
)
def test_resuming_with(tmp_path, options):
    never_stopped = fit(tmp_path, **options)
    assert fit(tmp_path / "resumed", tmp_path / "step=8.ckpt", **options) == never_stopped


def test_the_callback_suits_both_packages_and_can_be_sent_to_a_spawned_rank():
    import pytorch_lightning

    callback = pickle.loads(pickle.dumps(d9m.Seeder(7).lightning_callback()))
    for package in (pytorch_lightning, lightning_training.lightning):
        assert callback in package.Trainer(accelerator="cpu", logger=False, callbacks=[callback]).callbacks
    assert callback.state_dict()["ranks"][0]["seed"] == 7
