import pytest
from harness import assert_findings, cases, findings, output, write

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


START = """\
import functools, multiprocessing, os, random, time, d9m, joblib, numpy as np
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
"""
TASK = """\
class Walk:
    def __init__(self):
        self.steps = []
    def step(self):
        self.steps.append(np.random.rand())
        return self.steps[-1]
def task(_):
    drawn = {}
    drawn["sum"] = np.append(Walk().step(), random.random()).sum() + np.random.default_rng().random()
    return drawn
def show():
    print(task(0))
"""
SPREAD = {
    "Pool": "print(multiprocessing.Pool(2).map(task, range(4)))",
    "one spawned worker": "print(multiprocessing.get_context('spawn').Pool(1).map(task, range(4)))",
    "an executor": "pool = ProcessPoolExecutor(2); print([f.result() for f in [pool.submit(task, n) for n in 'abc']])",
    "joblib": "print(joblib.Parallel(2, backend='loky')(joblib.delayed(task)(n) for n in range(4)))",
    "a child": "child = multiprocessing.get_context('spawn').Process(target=show); child.start(); child.join()",
}


@pytest.mark.parametrize("spread", SPREAD.values(), ids=SPREAD)
@pytest.mark.parametrize("seed", [0, None])
def test_the_check_and_the_runtime_agree_on_what_a_guards_seed_reaches(tmp_path, spread, seed):
    write(tmp_path, f"{START}{TASK}if __name__ == '__main__':\n    with d9m.guard({seed}):\n        {spread}\n")
    rules = {rule for *_, rule in findings(tmp_path)}
    assert rules == ({"worker-rng", "unseeded-generator"} if seed is None else set())
    assert (output(tmp_path) == output(tmp_path)) == (seed == 0)


GUARDED = """
--- libraries that use those pools
import datasets
from sklearn.linear_model import SGDRegressor
from sklearn.model_selection import cross_val_score
d9m.enable(0)
print(cross_val_score(SGDRegressor(), [[0]], [0], n_jobs=2))
datasets.load_dataset("reviews")["train"].filter(lambda row: np.random.rand() < 0.5, num_proc=4)
--- after the guard, and with a seed but no guard
with d9m.guard(0):
    pool = multiprocessing.Pool(2)
d9m.seed(0)
print(pool.map(lambda _: np.random.rand(), range(4)))  # finding: worker-rng
--- a guard on some paths
if os.path.exists("data"):
    d9m.enable(0)
print(multiprocessing.Pool(2).map(lambda _: random.random(), range(4)))  # finding: worker-rng
--- the parent's seed from the clock goes into the tasks' seeds
d9m.enable(0)
np.random.seed(int(time.time()))
print(multiprocessing.Pool(2).map(lambda _: random.random(), range(4)))  # finding: worker-rng
--- threads
d9m.enable(0)
print(list(ThreadPoolExecutor(2).map(lambda _: random.random(), range(4))))  # finding: worker-rng
--- workers that the guard does not reach
import ray
d9m.enable(0)
@ray.remote
def trial():
    return random.random()  # finding: worker-rng
print([trial.remote() for _ in range(4)])
with joblib.parallel_config("dask", n_jobs=2):
    print(joblib.Parallel()(joblib.delayed(lambda: random.random())() for _ in "abc"))  # finding: worker-rng
print(joblib.Parallel(2, "ray")(joblib.delayed(lambda: random.random())() for _ in "abc"))  # finding: worker-rng
--- an initializer's seed wins, for its stream
def start():
    if os.path.exists("data"):
        np.random.seed(0)
def task(_):
    return random.random() + (
        np.random.rand()  # finding: worker-rng
    )
d9m.enable(0)
print(multiprocessing.Pool(2, start).map(task, range(4)))
--- an initializer's numbers
def start():
    global offset
    offset = np.random.rand()  # finding: worker-rng
d9m.enable(0)
print(multiprocessing.Pool(2, start).map(lambda n: n + offset, range(4)))
--- what a task keeps for the next
table, rows, rng = {}, [], None
@functools.cache
def cached():
    return np.random.rand()  # finding: worker-rng
def by_key(n):
    return table.setdefault(n % 2, np.random.rand())  # finding: worker-rng
def in_list(n):
    rows.append(np.random.rand())  # finding: worker-rng
    return rows[0]
def in_global(n):
    global rng
    rng = rng or np.random.default_rng()  # finding: unseeded-generator
    return rng.random()
class Noise:
    def get(self):
        if not hasattr(self, "value"):
            self.value = np.random.rand()  # finding: worker-rng
        return self.value
noise = Noise()
d9m.enable(0)
pool = multiprocessing.Pool(2)
print(pool.map(lambda _: cached(), range(4)))
print(pool.map(by_key, range(4)))
print(pool.map(in_list, range(4)))
print(pool.map(in_global, range(4)))
print(pool.map(lambda _: noise.get(), range(4)))
--- a guard that the worker opens
def task(n):
    global last
    with d9m.guard(n):
        last = np.random.rand()
    return last
print(multiprocessing.Pool(2).map(task, range(4)))
pool = multiprocessing.Pool(2, lambda: d9m.enable(0))
print(pool.map(lambda _: np.random.default_rng().random(), range(4)))  # finding: unseeded-generator
--- a module that a task imports
def task(n):
    import table
    return n + table.OFFSET
d9m.enable(0)
print(multiprocessing.Pool(2).map(task, range(4)))
# file: table.py
import random
OFFSET = random.random()  # finding: worker-rng
--- spawned children repeat a seed at the top level
d9m.enable(0)
def work():
    print(random.random())  # finding: worker-rng
if __name__ == "__main__":
    for _ in range(2):
        multiprocessing.get_context("spawn").Process(target=work).start()
"""


@pytest.mark.parametrize("program", **cases(GUARDED))
def test_workers_under_a_guard(tmp_path, program):
    assert_findings(tmp_path, START + program)
