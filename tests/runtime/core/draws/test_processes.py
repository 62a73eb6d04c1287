"""DataLoader workers, forks, and what was seeded before `import d9m`."""

import multiprocessing

import pytest
from harness import cases

pytestmark = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")

DATA = """\
from torch.utils.data import DataLoader, get_worker_info
torch.manual_seed(0)
class Data:
    def __init__(self, draw, rng=None):
        self.draw, self.rng = draw, rng
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return float(self.draw(self, index))
def load(data, **options):
    return DataLoader(data, num_workers=2, multiprocessing_context="fork", **options)
# guard
"""

WORKERS = """
--- the loader's own seeding
loader = load(Data(lambda *_: random.random() + np.random.rand() + torch.rand(())))
assert len(set(map(float, loader))) == 4
--- a generator that is seeded for each worker, and one that is never used
def seed(_):
    info = get_worker_info()
    info.dataset.rng[0].seed(info.seed)
loader = load(Data(lambda self, _: self.rng[0].random(), [random.Random(0), random.Random(0)]), worker_init_fn=seed)
assert len(set(map(float, loader))) == 4
--- a generator that is seeded for each sample
def draw(self, index):
    self.rng.seed(index)
    return self.rng.rand()
assert len(set(map(float, load(Data(draw, np.random.RandomState(0)))))) == 4
--- an iterable that workers shuffle alike and share out
class Shares(torch.utils.data.IterableDataset):
    def __init__(self):
        self.rng = random.Random(0)
    def __iter__(self):
        yield from self.rng.sample(range(4), 4)[get_worker_info().id :: 2]
assert sorted(map(int, load(Shares()))) == [0, 1, 2, 3]
--- a copied generator, whose samples differ in size
loader = load(Data(lambda self, index: self.rng.random(1 + index)[0], np.random.default_rng(0)))
for epoch in range(2):
    values = list(map(float, loader))  # warns: from `dataset.rng`
assert values[0] == values[1]
--- a copied generator in a variable, and persistent workers
RNG = torch.Generator()
loader = load(Data(lambda *_: torch.rand((), generator=RNG)), persistent_workers=True)
assert len(set(map(float, loader))) == 2  # warns: from `RNG`
del loader
--- one seed for all workers
loader = load(Data(lambda *_: np.random.rand()), worker_init_fn=lambda _: np.random.seed(0))
assert len(set(map(float, loader))) == 2  # warns: from NumPy's global stream
--- a second loader of one dataset, after a look at its first batch
data = Data(lambda *_: np.random.rand())
assert len(set(map(float, load(data)))) == 4
loader = load(data, worker_init_fn=lambda _: np.random.seed(0))
look, values = next(iter(loader)), set(map(float, loader))  # warns: from NumPy's global stream
assert len(values) == 2
--- a generator made with one seed on first use
def draw(self, _):
    self.rng = self.rng or random.Random(0)
    return self.rng.random()
assert len(set(map(float, load(Data(draw))))) == 2  # warns: from `dataset.rng`
--- entropy in a worker, with a loader of its own
def draw(*_):
    return next(iter(DataLoader([np.random.default_rng().random()])))  # warns: NumPy generator
assert len(set(map(float, load(Data(draw))))) == 4
"""


@pytest.mark.parametrize("source", **cases(WORKERS))
def test_workers(check, source):
    check(DATA + source)


def test_what_came_before_the_import(run):
    """Each fork is a new program that has imported its libraries, and not `d9m`."""
    result = run("""
        import os, random, warnings, numpy as np, numpy.random, torch

        def count(name, before="", after="", inside="pass"):
            if os.fork():
                assert os.wait()[1] == 0
                return
            exec(before)
            import d9m
            exec(after)
            with warnings.catch_warnings(record=True) as caught, d9m.guard(substitute=False):
                exec(inside)
                random.random(), np.random.rand(), torch.rand(1)
            print(name, sum(each.category is d9m.NondeterminismWarning for each in caught), flush=True)
            os._exit(0)

        seeds = "random.seed(2**70); np.random.seed(0); torch.manual_seed(2**63);"
        count("never")
        count("used", after="random.random(), np.random.rand(), torch.rand(1)")
        count("early", seeds)
        count("early-and-used", seeds + "random.randbytes(10**6)")
        count("d9m.seed", after="d9m.seed(0)")
        count("enable", inside="d9m.enable(0)")
        count("Seeder", inside="d9m.Seeder(0).reseed('train')")
    """)
    counts = dict(map(str.split, result.stdout.splitlines()))
    assert {name: count for name, count in counts.items() if count != "0"} == {"never": "2", "used": "2"}
    assert len(counts) == 7


@pytest.mark.parametrize(("before", "count"), [("pass", 1), ("random.seed(0)", 0), ("random.random()", 0)])
def test_pythons_stream_holds_entropy_only_if_nothing_touched_it_before_the_import(run, before, count):
    result = run(f"import random\n{before}\nimport d9m\nwith d9m.guard():\n    random.random()\n    random.seed(1)")
    assert result.stderr.count("NondeterminismWarning") == count


def test_a_fork_loses_the_programs_seed_but_not_the_guards(run):
    result = run("""
        import multiprocessing, random, d9m

        def fork(function):
            child = multiprocessing.get_context("fork").Process(target=function)
            child.start()
            child.join()

        with d9m.guard():
            random.seed(0)
            fork(lambda: random.random())
        with d9m.guard(0):
            fork(lambda: random.random())
    """)
    assert result.stderr.count("NondeterminismWarning") == result.stderr.count("train.py:10: Nondeterminism") == 1
