"""Measure what `d9mlint verify` adds to the training steps of a small convolutional network, and to its memory.

python benchmarks/recording.py [--batch N] [--rounds N] [--verdict EPOCHS] [torch] [keras]

One process trains with the recorder and one without. They take turns, an epoch at a time, so both meet the same load.
With `--verdict`, it compares a whole `d9mlint verify` with one plain run of so many epochs.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from d9m import _startup

STEPS = 20
WARM_ROUNDS = 2
# Or glibc gives memory back after every step in some processes and not in others, as their heaps happen to lie.
STEADY_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


def torch_epoch(batch: int) -> Callable[[], None]:
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    torch.manual_seed(0)
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data = TensorDataset(torch.rand(batch * STEPS, 1, 28, 28), torch.randint(10, (batch * STEPS,)))
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 64), nn.ReLU(), nn.Linear(64, 10)),
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def epoch() -> None:
        for images, labels in DataLoader(data, batch, shuffle=True):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
        loss.item()

    return epoch


def keras_epoch(batch: int) -> Callable[[], None]:
    import keras
    import numpy as np
    from keras.layers import Conv2D, Dense, Flatten, MaxPool2D

    keras.utils.set_random_seed(0)
    images, labels = np.random.rand(batch * STEPS, 28, 28, 1).astype("f4"), np.random.randint(10, size=batch * STEPS)
    convolutions = Conv2D(16, 3, activation="relu"), MaxPool2D(), Conv2D(32, 3, activation="relu"), MaxPool2D()
    head = Flatten(), Dense(64, activation="relu"), Dense(10, activation="softmax")
    model = keras.Sequential([keras.Input((28, 28, 1)), *convolutions, *head])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return lambda: model.fit(images, labels, batch, verbose=0)


EPOCHS = {"torch": torch_epoch, "keras": keras_epoch}


def serve(framework: str, batch: int) -> None:
    """Train for an epoch at each line of input. Answer with its time and the count of Python's live allocations."""
    import gc

    epoch = EPOCHS[framework](batch)
    is_on_gpu = "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()
    clock = time.perf_counter if is_on_gpu else time.process_time
    for line in sys.stdin:
        start = clock()
        epoch()
        seconds = clock() - start
        if line.strip() == "collect":
            gc.collect()
        print(seconds, sys.getallocatedblocks(), flush=True)


def ask(trainer: "subprocess.Popen[str]", collect: bool) -> tuple[float, int]:
    print("collect" * collect, file=trainer.stdin, flush=True)
    seconds, blocks = trainer.stdout.readline().split()
    return float(seconds), int(blocks)


def measure(framework: str, batch: int, rounds: int) -> None:
    command = [sys.executable, __file__, "--serve", framework, f"--batch={batch}"]
    os.environ.update(STEADY_HEAP | dict(os.environ))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as logs:
        recording = _startup.environment(os.environ, "d9m._record:start", {"folder": logs, "root": os.getcwd()})
        with subprocess.Popen(command, **pipes) as plain, subprocess.Popen(command, env=recording, **pipes) as recorded:
            turns = []
            for turn in range(-WARM_ROUNDS, rounds):
                order = (plain, recorded) if turn % 2 else (recorded, plain)
                answers = {trainer: ask(trainer, collect=turn in (0, rounds - 1)) for trainer in order}
                turns += [(answers[plain], answers[recorded])] * (turn >= 0)
        steps = sum(log.read_text().count('"type": "step"') for log in Path(logs).iterdir())
    if steps != (rounds + WARM_ROUNDS) * STEPS:
        sys.exit(f"{framework}: only {steps} steps were recorded")
    step = statistics.median(without[0] for without, _ in turns) / STEPS
    low, ratio, high = statistics.quantiles(ours[0] / without[0] for without, ours in turns)
    growth = [last[1] - first[1] for first, last in zip(turns[0], turns[-1], strict=True)]
    print(
        f"{framework}: a step takes {step * 1e3:.1f} ms, and recording adds {ratio - 1:.1%} "
        f"(quartiles {low - 1:.1%} and {high - 1:.1%}). Over {(rounds - 1) * STEPS} steps, live allocations change "
        f"by {growth[1]:+} with it and {growth[0]:+} without."
    )


def measure_verdict(framework: str, batch: int, epochs: int) -> None:
    """In CPU time, with a plain run on either side."""

    def seconds(*command: str) -> float:
        before = sum(os.times()[2:4])
        subprocess.run(command, cwd=project, check=True, capture_output=True)
        return sum(os.times()[2:4]) - before

    train = sys.executable, os.path.abspath(__file__), "--train", framework, f"--batch={batch}", f"--verdict={epochs}"
    os.environ.update(STEADY_HEAP | dict(os.environ))
    with tempfile.TemporaryDirectory() as project:
        first, whole = seconds(*train), seconds(sys.executable, "-m", "d9mlint", "verify", "--", *train)
        plain = statistics.mean([first, seconds(*train)])
    print(
        f"{framework}: a run of {epochs * STEPS} steps takes {plain:.1f} s, a verdict {whole / plain:.2f} times that."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("frameworks", nargs="*", metavar="torch|keras")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--verdict", type=int, metavar="EPOCHS")
    parser.add_argument("--train", help=argparse.SUPPRESS)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 2 or not set(options.frameworks) <= set(EPOCHS):
        parser.error("give at least 2 rounds, and `torch` or `keras`")
    if options.serve:
        serve(options.serve, options.batch)
    elif options.train:
        epoch = EPOCHS[options.train](options.batch)
        for _ in range(options.verdict):
            epoch()
    elif options.verdict:
        for framework in options.frameworks or EPOCHS:
            measure_verdict(framework, options.batch, options.verdict)
    else:
        for framework in options.frameworks or EPOCHS:
            measure(framework, options.batch, options.rounds)


if __name__ == "__main__":
    main()
