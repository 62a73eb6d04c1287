"""Global streams that nobody seeded, and generators made from entropy."""

import copy
import pickle
import random
import sys
import warnings

import numpy as np
import pytest
from harness import cases

import d9m

torch = pytest.importorskip("torch")

DRAW = "random.random(), random.choice('ab'), np.random.rand(), np.random.randn(), torch.rand(1)\n"

QUIET = """
--- seeded before the guard
random.seed("text"); np.random.seed([1, 2]); torch.manual_seed(-1)
# guard
DRAW
--- seeded long before the guard
random.seed(0); np.random.seed(0); torch.manual_seed(0)
random.randbytes(10**6), np.random.rand(10**6), torch.rand(10)
# guard
DRAW
--- seeded inside the guard, by names imported before it
from random import seed
from numpy.random import seed as seed_numpy
# guard
seed(0); seed_numpy(0); torch.default_generator.manual_seed(2**63)
DRAW
--- restored inside the guard
random.setstate(random.Random(2**200).getstate())
np.random.set_state(np.random.RandomState(0).get_state())
torch.set_rng_state(torch.Generator().manual_seed(2**60).get_state())
DRAW
--- an inner guard's seed
with d9m.guard(0):
    DRAW
--- states read and written back
random.setstate(random.getstate()); np.random.set_state(np.random.get_state())
torch.set_rng_state(torch.get_rng_state())
--- seeded generators
random.Random(0).random(), np.random.default_rng(0).random(), np.random.RandomState(0).rand()
np.random.default_rng(np.random.SeedSequence(2**127).spawn(1)[0]).random()
torch.rand(1, generator=torch.Generator()), torch.poisson(torch.ones(1), torch.Generator())
--- generators that are seeded, restored or replaced before they draw
a, b, c, d = random.Random(), np.random.RandomState(), np.random.default_rng(), np.random.default_rng()
e, f = random.Random(), np.random.RandomState()
a.seed(1); b.seed(1); c.bit_generator.state = np.random.PCG64(1).state; d = np.random.default_rng(1)
e.setstate(a.getstate()); f.set_state(b.get_state())
[each.random() for each in (a, b, c, d, e, f)]
--- copies of seeded generators
for each in random.Random(0), np.random.RandomState(0), np.random.default_rng(0):
    copy.deepcopy(each).random(), pickle.loads(pickle.dumps(each)).random()
--- names and secrets
import email.utils, secrets, tempfile, uuid
tempfile.TemporaryDirectory().cleanup(), uuid.uuid4(), uuid.uuid1(node=1), secrets.choice("ab")
random.SystemRandom().random(), email.utils.make_msgid(domain="example.invalid")
--- jitter, names and suppressed lines
import string
own = random.Random()
time.sleep(own.random() / 1e6 + random.random() / 1e6)
name = random.choices(string.ascii_lowercase, k=8)
np.random.rand()  # d9mlint: ignore[unseeded-rng]
--- a loader that does not shuffle, and tensors with no values
list(torch.utils.data.DataLoader([1, 2])), torch.nn.Linear(2, 2, device="meta")
--- weights that are about to be loaded
def from_pretrained():
    return torch.nn.Linear(2, 2)
from_pretrained()
--- estimators that take a seed and do not use it
from sklearn import linear_model, svm
for model in svm.SVC(), linear_model.Lasso(), linear_model.LogisticRegression(solver="liblinear"):
    model.fit([[0.0], [1.0]], [0, 1])
--- environments that are seeded at the first reset
import gymnasium
envs = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync")
envs.reset(seed=0), envs.action_space.seed(0), envs.step(envs.action_space.sample()), envs.reset()
"""

LOUD = """
--- each global stream, once
random.random()  # warns: Python's global stream
np.random.rand(10**6)  # warns: np.random.seed(n)
torch.nn.Linear(2, 2)  # warns: torch.manual_seed(n)
DRAW
--- names imported before the guard
from random import shuffle
from numpy.random import permutation
from torch import randperm
# guard
shuffle([1, 2, 3])  # warns: Python's
permutation(9)  # warns: NumPy's
randperm(3)  # warns: PyTorch's
--- only the stream that was missed
random.seed(0); torch.cuda.manual_seed_all(0)
# guard
np.random.seed(0); random.random(); np.random.rand()
torch.randn(1)  # warns: PyTorch's
--- after a library's own draws and a seeded guard
import uuid
with d9m.guard():
    uuid.uuid1(node=1)
with d9m.guard(0):
    DRAW
# guard
uuid.uuid1(node=1)
random.gauss(0, 1)  # warns: Python's
np.random.randn()  # warns: NumPy's
torch.randn(1)  # warns: PyTorch's
--- generators, at the line that made them
for _ in range(2):
    a = random.Random()  # warns: Python generator
    b = np.random.default_rng(None)  # warns: NumPy generator
    c = np.random.RandomState()  # warns: NumPy generator
    d = np.random.Generator(np.random.Philox())  # warns: NumPy generator
    [each.random() for each in (a, b, c, d)]
--- a generator made while a tuple is being built, which nothing else may refer to
tuple(np.random.default_rng().random() for _ in range(99))  # warns: NumPy generator
--- a dataclass's factory
import dataclasses
@dataclasses.dataclass
class Config:
    rng: object = dataclasses.field(default_factory=np.random.default_rng)
Config().rng.random()  # warns: NumPy generator
--- seeds from entropy
random.seed()  # warns: seed for Python
np.random.seed(None)  # warns: seed for NumPy
np.random.SeedSequence()  # warns: seed for NumPy
torch.seed()  # warns: torch.initial_seed()
--- a loader that shuffles
list(torch.utils.data.DataLoader([1, 2], shuffle=True))  # warns: PyTorch's
--- a library that draws for its result
from sklearn.model_selection import train_test_split
train_test_split(range(8))  # warns: through `sklearn`
--- an environment
import gymnasium
gymnasium.make("CartPole-v1").reset()  # warns: env.reset(seed=n)
--- another thread
import threading
thread = threading.Thread(target=lambda: torch.rand(1))  # warns: PyTorch's
thread.start(); thread.join()
--- TorchScript
unit = torch.jit.CompilationUnit("def noise(x):\\n  return torch.rand_like(x)\\n")
unit.noise(torch.ones(1))  # warns: PyTorch's
"""

TORCH_DRAWS = [
    *("torch.randint(5, (2,))", "torch.normal(x, x)", "torch.normal(x, 1.0)", "torch.normal(0.0, x)", "x.bernoulli()"),
    *("x.bernoulli_(0.5)", "x.multinomial(1)", "torch.poisson(x)", "torch.binomial(x, x)", "x.exponential_()"),
    *("x.cauchy_()", "x.log_normal_()", "x.geometric_(0.5)", "x.random_(5)", "torch.nn.functional.dropout(x)"),
    *("torch.distributions.Gamma(x, x).sample()", "torch.distributions.Dirichlet(x).sample()"),
    "torch.rand(2, generator=torch.default_generator)",
]


@pytest.mark.parametrize("source", **cases(QUIET))
def test_quiet(check, source):
    check(source.replace("DRAW\n", DRAW))


@pytest.mark.parametrize("source", **cases(LOUD))
def test_warned(check, source):
    check(source.replace("DRAW\n", DRAW))


@pytest.mark.parametrize("draw", TORCH_DRAWS)
def test_torch_ops_warn_and_give_the_same_numbers(entropy, draw):
    state = torch.get_rng_state()
    expected = eval(draw, {"torch": torch, "x": torch.full((9,), 0.5)})
    torch.set_rng_state(state)
    with d9m.guard(), pytest.warns(d9m.NondeterminismWarning, match="PyTorch's global stream"):
        found = eval(draw, {"torch": torch, "x": torch.full((9,), 0.5), "__name__": "__main__"})
    assert torch.equal(found, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_has_a_seed_of_its_own(run):
    result = run("""
        import torch, d9m
        with d9m.guard():
            torch.rand(1, device="cuda")
        torch.cuda.manual_seed_all(0)
        with d9m.guard():
            torch.rand(1, device="cuda")
    """)
    assert result.stderr.count("NondeterminismWarning") == result.stderr.count("train.py:3: Nondeterminism") == 1


def test_the_numbers_are_the_same(entropy):
    def draws():
        return random.random(), random.getrandbits(70), np.random.randn(), np.random.rand(3).tolist()

    with d9m.guard():
        pass
    np.random.randn()  # It keeps a second number for the next call.
    states = random.getstate(), np.random.get_state()
    expected = draws(), draws()
    random.setstate(states[0])
    np.random.set_state(states[1])
    with d9m.guard(), pytest.warns(d9m.NondeterminismWarning) as caught:
        first = draws()
    assert len(caught) == 2
    assert (first, draws()) == expected


@pytest.mark.filterwarnings("ignore::d9m.NondeterminismWarning")
def test_watched_objects_keep_their_types_and_pickles(entropy):
    bits, plain = np.random.get_bit_generator(), pickle.dumps([random.random, random.seed, np.random.rand])
    functions = {random.random, random.getrandbits, random.seed}  # Numba and torch.compile look them up.
    with d9m.guard():
        assert {random.random, random.getrandbits, random.seed} == functions
        assert np.random.get_bit_generator() is bits
        assert isinstance(random.random, type(len))
        assert copy.deepcopy(random.random).__self__ is random._inst
        assert pickle.dumps([random.random, random.seed, np.random.rand]) == plain
        for kind in random.Random, np.random.RandomState, np.random.PCG64:
            assert type(kind()) is kind
            assert b"d9m" not in pickle.dumps(kind())


def hooks():
    loaders, bits = torch.utils.data.dataloader, sys.modules["numpy.random.bit_generator"]
    owners = random, random.Random, random._inst, bits, torch.random, loaders._MultiProcessingDataLoaderIter
    kernel = torch._C._dispatch_has_kernel_for_dispatch_key("aten::uniform_", "BackendSelect")
    return [{name: id(value) for name, value in vars(each).items()} for each in owners], torch.seed, kernel


def test_nothing_outlives_the_guard(entropy, tmp_path, monkeypatch):
    (tmp_path / "imported_inside.py").write_text("from random import random, seed")
    monkeypatch.syspath_prepend(tmp_path)
    before = hooks()
    with d9m.guard():
        import imported_inside

        generators = random.Random(), np.random.default_rng()
        assert hooks() != before
    del sys.modules["imported_inside"]
    assert hooks() == before
    assert imported_inside.random is random.random and imported_inside.seed is random.seed
    assert calls_of_ours(lambda: [each.random() for each in (*generators, random, np.random)]) == 0


def calls_of_ours(function):
    modules = []
    sys.setprofile(lambda frame, event, _: modules.append(frame.f_globals["__name__"]))
    try:
        function()
    finally:
        sys.setprofile(None)
    return sum(module.startswith("d9m.") for module in modules)


@pytest.mark.parametrize("how", ["seeded", "warned", "excused"])
def test_no_code_of_ours_runs_in_steady_state(entropy, how):
    def draw():
        return random.random(), np.random.rand(), torch.rand(1)

    def excused():
        return random.random(), np.random.rand(), torch.rand(1)  # d9mlint: ignore[unseeded-rng]

    with d9m.guard(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if how == "seeded":
            random.seed(0), np.random.seed(0), torch.manual_seed(0)
        step = excused if how == "excused" else draw
        assert calls_of_ours(step) > 0
        for _ in range(1000 if how == "excused" else 0):
            step()
        assert calls_of_ours(step) == 0


def test_a_warning_made_an_error_leaves_the_stream_usable(entropy):
    with d9m.guard(), warnings.catch_warnings():
        warnings.simplefilter("error")
        generator = np.random.default_rng()
        for draw in generator.random, np.random.rand, random.random, lambda: torch.rand(1):
            with pytest.raises(d9m.NondeterminismWarning):
                draw()
            assert 0 <= draw() < 1
        assert not generator.bit_generator.lock._is_owned()


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize("whole", [True, False])
def test_a_function_compiles_while_its_streams_are_watched(entropy, whole):
    def step(x, own):
        x = x if whole else x * random.random()
        return torch.nn.functional.dropout(x) * random.uniform(1, 2) * own.random()

    with d9m.guard():
        own = random.Random()
        states = random.getstate(), own.getstate(), torch.get_rng_state()
        with pytest.warns(d9m.NondeterminismWarning) as caught:
            compiled = torch.compile(step, fullgraph=whole, backend="eager")(torch.ones(9), own)
    assert any("PyTorch's global stream" in str(each.message) for each in caught)
    random.setstate(states[0]), own.setstate(states[1]), torch.set_rng_state(states[2])
    assert torch.equal(compiled, step(torch.ones(9), own))
