"""Real runs in plain PyTorch: ranks, a kill and a resume, pools, and models of different size."""

import json
import multiprocessing
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch
from runtime.seeder import training
from torch.utils.data import DataLoader

import d9m

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The runs fork, and name Linux's loopback interface.")


def torchrun(folder):
    folder.mkdir()
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    done = subprocess.run(
        [sys.executable, *launcher, training.__file__, "ddp", folder],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    assert [done.stderr.count(f"d9m.Seeder({seed})") for seed in reports[0]["picked"]] == [1, 1]
    return reports


def test_ddp_repeats_while_its_ranks_and_workers_differ(tmp_path):
    first, second = torchrun(tmp_path / "first"), torchrun(tmp_path / "second")

    def draws(name):
        return [number for rank in first for sample in rank[name]["draws"] for number in sample]

    assert first[0]["unseeded"]["weights"] != second[0]["unseeded"]["weights"]
    assert len(set(draws("unseeded"))) < len(draws("unseeded"))

    assert [rank["seeded"] for rank in first] == [rank["seeded"] for rank in second]
    assert first[0]["seeded"]["initial"] == first[1]["seeded"]["initial"] != first[0]["seeded"]["weights"]
    assert len(set(draws("seeded"))) == len(draws("seeded")) == 64

    assert all(rank["knew_rank"] for rank in first)
    assert first[0]["picked"] == first[1]["picked"]
    assert len({*first[0]["picked"], *second[0]["picked"]}) == 4


def test_a_run_killed_after_epoch_2_resumes_on_the_same_bits(tmp_path):
    training.run_until_killed(training.__file__, "plain", tmp_path)
    for restores in (True, False):
        resumed = training.plain(tmp_path, restores=restores)
        never_stopped = training.plain(tmp_path / "empty", restores=restores)
        assert [a == b for a, b in zip(resumed, never_stopped, strict=True)] == [restores, restores]


def test_a_thread_pool_gives_one_result_with_1_thread_and_with_8():
    def results(threads, generator_of):
        all_running = threading.Barrier(threads, timeout=60)

        def job(number):
            generator, draws = generator_of(number), []
            for _ in range(3):
                draws.append(generator.random())
                all_running.wait()
            return draws

        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(job, range(16)))

    def one_for_all():
        generator = np.random.default_rng(0)
        return lambda _: generator

    assert results(1, one_for_all()) != results(8, one_for_all())
    alone = results(1, d9m.Seeder(0).generator)
    assert alone == results(8, d9m.Seeder(0).generator)
    assert len({number for draws in alone for number in draws}) == 48


def task(seeder, name):
    if seeder:
        seeder.reseed(name)
    return [(random.gauss(0, 1), np.random.randn(), torch.randn(()).item()) for _ in name]


def test_a_long_lived_worker_gives_a_task_one_result_whatever_ran_before():
    def last_result(seeder, names):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), d9m.seed, (0,)) as pool:
            return [pool.submit(task, seeder, name).result() for name in names][-1]

    assert last_result(None, ["job"]) == last_result(None, ["job"]) != last_result(None, ["other", "job"])
    assert last_result(d9m.Seeder(0), ["job"]) == last_result(d9m.Seeder(0), ["other", "job", "a", "job"])


def test_models_of_different_size_get_the_same_order_and_augmentation():
    def batches(width, seeder):
        torch.manual_seed(0)
        model, seen = training.network(width), []
        optimizer = training.descent(model)
        start = seeder and seeder.worker_init_fn
        loader = DataLoader(training.Noisy(), 2, shuffle=True, num_workers=2, worker_init_fn=start)
        for epoch in range(2):
            if seeder:
                seeder.reseed("train", epoch)
            for batch in loader:
                training.step(model, optimizer, batch)
                seen += batch.tolist()
        return seen

    assert batches(4, None) != batches(32, None)
    small = batches(4, d9m.Seeder(0))
    assert small == batches(32, d9m.Seeder(0))
    assert [sample[0] for sample in small[:8]] != [sample[0] for sample in small[8:]]
