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
--- a pool's threads each keep a generator
import random, threading
from multiprocessing.pool import ThreadPool
state = threading.local()
def noise(task):
    try:
        rng = state.rng
    except AttributeError:
        rng = state.rng = random.Random()
    return rng.random()  # finding: worker-rng
print(ThreadPool(4).map(noise, range(9)))
--- a subclass of local makes the generator
import random, threading
from concurrent.futures import ThreadPoolExecutor
class State(threading.local):
    def __init__(self):
        self.rng = random.Random(7)
state = State()
print(list(ThreadPoolExecutor(4).map(lambda task: state.rng.random(), range(9))))  # finding: worker-rng
--- a thread's generator is seeded again for each task
import random, threading
from concurrent.futures import ThreadPoolExecutor
state = threading.local()
def noise(task):
    if not hasattr(state, "rng"):
        state.rng = random.Random(0)
    state.rng.seed(task)
    return state.rng.random()
print(list(ThreadPoolExecutor(4).map(noise, range(9))))
--- rows are mapped in processes
import datasets, numpy as np, os
np.random.seed(0)
rows = datasets.load_dataset("reviews")["train"]
rows.filter(lambda row: np.random.rand() < 0.5, num_proc=os.cpu_count())  # finding: worker-rng
rows.map(lambda row, index: {"x": np.random.default_rng(index).random()}, with_indices=True, num_proc=4)
rows.map(lambda row: {"x": np.random.rand()})
--- batches are made by Keras's workers
import keras, random
keras.utils.set_random_seed(0)
class Crops(keras.utils.Sequence):
    def __init__(self):
        super().__init__(workers=4, use_multiprocessing=True)
    def __getitem__(self, index):
        return random.random()  # finding: worker-rng
class Flips(keras.utils.Sequence):
    def __getitem__(self, index):
        return random.random()  # finding: worker-rng
class Shifts(keras.utils.PyDataset):
    def __getitem__(self, index):
        return random.random()
model = keras.Sequential()
model.fit(Crops())
model.fit_generator(Flips(), workers=2)
model.fit(Shifts(workers=1))
--- joblib's default number of jobs
import joblib, numpy as np
from sklearn.linear_model import SGDRegressor
from sklearn.model_selection import RandomizedSearchCV, cross_validate
np.random.seed(0)
search = RandomizedSearchCV(None, {"step": [SGDRegressor()]})  # finding: worker-rng
with joblib.parallel_backend("loky"):
    search.fit([], [])
    print(cross_validate(SGDRegressor(), [], [], n_jobs=1))
with joblib.parallel_config(n_jobs=2):
    print(joblib.Parallel()(joblib.delayed(lambda: np.random.rand())() for _ in "abc"))  # finding: worker-rng
print(cross_validate(SGDRegressor(), [], []))
--- a forest's threads
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
print(ExtraTreesRegressor(n_jobs=-1, random_state=0).fit([], []).predict([]))  # finding: completion-order
full, cut = ExtraTreesClassifier(n_jobs=2, random_state=0), ExtraTreesClassifier(n_jobs=2, max_depth=3, random_state=0)
print(full.predict_proba([]), cut.predict([]))
print(cut.predict_proba([]))  # finding: completion-order
cut.set_params(n_jobs=1)
print(cut.predict_proba([]))
--- compiled code has its own streams
import numba as nb, numpy as np, random
@nb.njit
def start(seed):
    np.random.seed(seed)
@nb.jit("f8()", nopython=True)
def step():
    return np.random.rand() + random.random()  # finding: unseeded-rng
random.seed(0)
start(0)
print(step())
print(np.random.rand())  # finding: unseeded-rng
--- a parallel loop in compiled code
import numpy as np
from numba import njit, prange
@njit(parallel=True)
def shared(out):
    np.random.seed(0)
    for i in prange(9):
        out[i] = np.random.rand()  # finding: worker-rng
@njit(parallel=True)
def own(out):
    for i in prange(9):
        np.random.seed(i)
        out[i] = np.random.rand()
shared(np.zeros(9))
own(np.zeros(9))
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
