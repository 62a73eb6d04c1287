"""Spawned ranks that seed only CUDA."""

import pytest
from harness import fix, write

PROGRAM = """\
import torch
def train(rank, settings):
    torch.cuda.manual_seed(settings["seed"])
    print(torch.rand(1))
def main(settings):
    torch.manual_seed(settings["seed"])
    if torch.cuda.device_count() > 1:
        torch.multiprocessing.spawn(train, nprocs=torch.cuda.device_count(), args=(settings,))
    else:
        {alone}
if __name__ == "__main__":
    main(dict(seed=5))
"""


def test_each_rank_gets_its_own_stream_before_the_shared_seed(tmp_path):
    write(tmp_path, PROGRAM.format(alone="train(0, settings)"))
    assert fix(tmp_path) == ['+    torch.manual_seed(settings["seed"] + rank)']
    assert "+ rank)\n    torch.cuda.manual_seed" in (tmp_path / "main.py").read_text()


@pytest.mark.parametrize(
    "alone",
    ["print(torch.rand(1)); train(0, settings)", "for fold in range(3): train(0, settings)"],
    ids=["the parent has drawn", "the parent trains several times"],
)
def test_a_function_that_the_parent_calls_too_repeats_no_numbers(tmp_path, alone):
    write(tmp_path, PROGRAM.format(alone=alone))
    assert fix(tmp_path) == []
    assert len(fix(tmp_path, "--unsafe-fixes")) == 1
