"""Hugging Face's `Trainer`, with its default logs and its own checkpoints."""

WARM = ("torch", "torch._dynamo", "transformers.trainer")
TRAINER = """
import sys
import torch
from transformers import Trainer, TrainingArguments, set_seed

class Model(torch.nn.Linear):
    def forward(self, x):
        return {{"loss": (super().forward(torch.nn.functional.dropout(x)) - 1).square().mean()}}

def collate(rows):
    x = torch.stack([row["x"] for row in rows])
    return {{"x": x{noise}}}

torch.set_num_threads(1)
set_seed(0)
rows = [{{"x": x}} for x in torch.rand(32, 4)]
options = dict(num_train_epochs=2, per_device_train_batch_size=8, save_steps=2, logging_steps=1) | dict({options})
trainer = Trainer(Model(4, 1), TrainingArguments("out", use_cpu=True, **options), collate, rows)
trainer.train(resume_from_checkpoint="--resume" in sys.argv)
"""


def program(noise="", options=""):
    return TRAINER.format(noise=noise, options=options)


def resume(step):
    return "--resume-at", str(step), "--resume-with", "--resume"


def test_its_logs_and_checkpoints_are_identical_with_no_flag(warm):
    verdict = warm.identical(program())
    assert (verdict["runs"], verdict["steps"]) == (2, 8)
    assert {"file", "stdout"} <= set(verdict["compared"])


def test_a_resume_is_exact_unless_it_skips_no_data(warm):
    warm.identical(program(), *resume(3))
    found = warm.difference(program(options="ignore_data_skip=True"), *resume(3))
    assert found["lacks"] == ["data"] and "fewer batches" in found["why"] and "`ignore_data_skip`" in found["help"]


def test_the_remedy_for_a_collator_that_draws_works(warm):
    noise = " + torch.rand_like(x)"
    found = warm.difference(program(noise), *resume(3))
    assert found["lacks"] == ["generator"]
    warm.identical(program(noise, found["help"].split("`")[1]), *resume(5))
