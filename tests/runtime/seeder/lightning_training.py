"""A Lightning program. As a script it trains on two ranks and then alone, and is killed after that run's epoch 2."""

import os
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

import d9m

if __name__ == "__main__":
    import training
else:
    from runtime.seeder import training


class Model(lightning.LightningModule):
    def __init__(self, dies=False):
        super().__init__()
        self.network, self.dies = training.network(), dies

    def training_step(self, batch):
        if self.dies and self.current_epoch == 2:
            training.die()
        return self.network(batch).square().mean()

    def validation_step(self, batch):
        self.network(batch)

    def configure_optimizers(self):
        return training.descent(self)


def fit(folder, checkpoint=None, *, seed=0, uses_callback=True, dies=False, workers=0, saving=(), **options):
    seeder = d9m.Seeder(seed)
    seeder.reseed("weights", shared=True)
    model, dataset = Model(dies), seeder.register(training.Noisy())
    loading = {"num_workers": workers, "persistent_workers": True} if workers else {}
    loaders = [DataLoader(dataset, 2, shuffle, worker_init_fn=seeder.worker_init_fn, **loading) for shuffle in (1, 0)]
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **dict(saving))
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=[saver, seeder.lightning_callback()] if uses_callback else [saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **(options if "max_steps" in options else {"max_epochs": training.EPOCHS, **options}),
    )
    trainer.fit(model, *loaders, ckpt_path=checkpoint, weights_only=True)
    return training.digest(model)


def on_two_ranks(folder, checkpoint=None):
    os.environ.pop("MASTER_PORT", None)
    strategy = DDPStrategy(start_method="fork", process_group_backend="gloo")
    return fit(folder, checkpoint, workers=1, devices=2, strategy=strategy)


if __name__ == "__main__":
    torch.set_num_threads(1)  # A fork hangs in OpenMP once the parent has used its threads.
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    root = Path(sys.argv[1])
    digests = [on_two_ranks(root / "ranks"), on_two_ranks(root / "resumed", root / "ranks/step=4.ckpt")]
    (root / "ranks.txt").write_text(" ".join(digests))
    fit(root / "killed", dies=True)
