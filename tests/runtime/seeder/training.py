"""Small PyTorch programs in which every kind of stream reaches the weights. The tests also run this as a script."""

import hashlib
import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import d9m

EPOCHS = 4


class Noisy(Dataset):
    """A sample is its index, and a draw from each of four streams."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([index, self.rng.random(), random.random(), np.random.rand(), torch.rand(()).item()])


def network(width=8):
    return torch.nn.Sequential(torch.nn.Linear(5, width), torch.nn.Dropout(0.5), torch.nn.Linear(width, 1))


def digest(model):
    return hashlib.sha256(b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())).hexdigest()


def step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def descent(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_until_killed(script, *arguments):
    done = subprocess.run([sys.executable, script, *map(str, arguments)], capture_output=True, text=True, timeout=300)
    assert done.returncode == -signal.SIGKILL, done.stderr


def plain(folder, *, killed=False, restores=True):
    """Two runs side by side: one reseeds each epoch and has workers, the other relies on the saved state alone."""
    results = []
    for workers in (2, 0):
        path = Path(folder, f"{workers}.pt")
        seeder = d9m.Seeder(0)
        seeder.reseed("weights")
        model = network()
        optimizer = descent(model)
        options = {"worker_init_fn": seeder.worker_init_fn, "persistent_workers": True} if workers else {}
        loader = seeder.register(DataLoader(Noisy(), batch_size=2, shuffle=True, num_workers=workers, **options))
        start = 0
        if path.exists():
            saved = torch.load(path, weights_only=True)
            start = saved["epochs"]
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            if restores:
                seeder.load_state_dict(saved["seeder"])
        for epoch in range(start, 2 if killed else EPOCHS):
            if workers and restores:
                seeder.reseed("train", epoch)
            for batch in loader:
                step(model, optimizer, batch)
        if killed:
            parts = {"model": model, "optimizer": optimizer, "seeder": seeder}
            torch.save({"epochs": 2, **{name: each.state_dict() for name, each in parts.items()}}, path)
        results.append(digest(model))
        seeder.reseed("done")  # Ends the workers, which would outlive a kill.
    if killed:
        die()
    return results


def data_parallel(folder):
    picked_early = d9m.Seeder()
    early = d9m.Seeder(0).generator("rank").random()
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    report = {"picked": [picked_early.seed], "knew_rank": early == d9m.Seeder(0, rank=rank).generator("rank").random()}
    del os.environ["TORCHELASTIC_USE_AGENT_STORE"], os.environ["RANK"], os.environ["LOCAL_RANK"]  # As under `spawn`.
    report["picked"].append(d9m.Seeder().seed)

    for name, seeder in (("unseeded", None), ("seeded", d9m.Seeder(0))):
        if seeder:
            seeder.reseed("weights", shared=True)
        model = network()
        initial = digest(model)
        model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer, sampler, batches = descent(model), DistributedSampler(Noisy()), []
        loader = DataLoader(Noisy(), 2, sampler=sampler, num_workers=2, worker_init_fn=seeder and seeder.worker_init_fn)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            if seeder:
                seeder.reseed("train", epoch)
            for batch in loader:
                step(model, optimizer, batch)
                batches.append(batch)
        report[name] = {"initial": initial, "weights": digest(model), "draws": torch.cat(batches)[:, 1:].tolist()}
    Path(folder, f"{rank}.json").write_text(json.dumps(report))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    data_parallel(sys.argv[2]) if sys.argv[1] == "ddp" else plain(sys.argv[2], killed=True)
