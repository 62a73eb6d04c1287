import pytest
from harness import assert_findings, cases

PROGRAMS = """
--- each task seeds itself
import multiprocessing, numpy as np
def trial(seed):
    np.random.seed(seed)
    return np.random.rand()
if __name__ == "__main__":
    print(multiprocessing.Pool().map(trial, range(4)))
--- each thread has its own generator
import numpy as np
from concurrent.futures import ThreadPoolExecutor
generators = [np.random.default_rng(n) for n in range(4)]
print(list(ThreadPoolExecutor().map(lambda rng: rng.random(), generators)))
--- threads that run one after another
import random, threading
random.seed(0)
for _ in range(3):
    thread = threading.Thread(target=lambda: print(random.random()))
    thread.start()
    thread.join()
--- workers replace the dataset's generator
import numpy as np, torch
from torch.utils.data import DataLoader, Dataset, get_worker_info
class Noise(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)
    def __getitem__(self, index):
        return self.rng.random()
def start(worker):
    info = get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)
torch.manual_seed(0)
print(list(DataLoader(Noise(), num_workers=2, worker_init_fn=start)))
--- loader workers are seeded from torch's stream
import random
from torch.utils.data import DataLoader, Dataset
class Noise(Dataset):
    def __getitem__(self, index):
        return random.random()  # finding: unseeded-rng
random.seed(0)
print(list(DataLoader(Noise(), num_workers=2)))
--- a seed for each worker is not one for each task
import multiprocessing, random
def trial(name):
    return random.random()  # finding: worker-rng
if __name__ == "__main__":
    print(multiprocessing.Pool(2, lambda: random.seed(0)).map(trial, "abcd"))
--- threads share a generator
import random
from concurrent.futures import ThreadPoolExecutor
rng = random.Random(0)
with ThreadPoolExecutor(4) as pool:
    futures = [pool.submit(lambda: rng.random()) for _ in range(9)]  # finding: worker-rng
print([future.result() for future in futures])
--- a thread and the main loop share a stream
import random, threading
random.seed(0)
threading.Thread(target=lambda: print(random.random())).start()  # finding: worker-rng
print(random.random())
--- the parent's seed does not reach a spawned rank
import torch, torch.multiprocessing as mp
def train(rank):
    print(torch.rand(1))  # finding: worker-rng
if __name__ == "__main__":
    torch.manual_seed(0)
    mp.spawn(train, nprocs=2)
--- Hogwild
import torch, torch.multiprocessing as mp
def train(model):
    model(torch.ones(1)).backward()
if __name__ == "__main__":
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    model.share_memory()
    for _ in range(2):
        mp.Process(target=train, args=(model,)).start()  # finding: worker-rng
--- an estimator that is fitted in workers
import numpy as np
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import cross_val_score
np.random.seed(0)
print(cross_val_score(RandomForestRegressor(), [[0]], [0], n_jobs=2))  # finding: worker-rng
print(cross_val_score(RandomForestRegressor(), [[0]], [0]))
"""


@pytest.mark.parametrize("program", **cases(PROGRAMS))
def test_workers(tmp_path, program):
    assert_findings(tmp_path, program)
