"""The test of everything: runs differ before `--fix`, and agree after it. Each program asserts what must survive."""

import contextlib
import io
import random

import pytest
from harness import cases, d9mlint, fix, output, write
from hypothesis import given, settings
from hypothesis import strategies as st

PROGRAMS = """
--- numpy and scikit-learn
import numpy as np
from sklearn.ensemble import RandomForestRegressor
def sample():
    return np.random.default_rng().normal(size=(20, 2))
x, held_out = sample(), sample()
assert not np.array_equal(x, held_out)
print(RandomForestRegressor(5).fit(x, x.sum(1)).predict(held_out).tolist())
--- a vocabulary and a hashed split
words = set("the quick brown fox jumps over a lazy dog by some river".split())
print({word: index for index, word in enumerate(words)}, [hash(word) % 100 for word in sorted(words)])
--- a pool of processes
import multiprocessing, random
def trial(number):
    return random.random()
if __name__ == "__main__":
    scores = multiprocessing.get_context("spawn").Pool(2).map(trial, range(6))
    assert len(set(scores)) == 6
    print(scores)
--- torch with a late seed and loader workers
import numpy as np, torch
class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 8
    def __getitem__(self, index):
        return torch.tensor([np.random.default_rng().random()])
if __name__ == "__main__":
    model = torch.nn.Linear(1, 1)
    torch.manual_seed(0)
    seen = [x for x in torch.utils.data.DataLoader(Noise(), num_workers=2)]
    assert len({x.item() for x in seen}) == 8
    print(model(torch.cat(seen).float()).tolist())
--- keras with TensorFlow's seed alone
import numpy as np, tensorflow as tf
tf.random.set_seed(0)
model = tf.keras.Sequential([tf.keras.layers.Conv1D(2, 2), tf.keras.layers.Flatten(), tf.keras.layers.Dense(1)])
model.compile("sgd", "mse")
print(model.fit(np.random.rand(8, 4, 1), np.ones(8), verbose=0).history)
--- gymnasium and optuna
import gymnasium as gym, optuna
def make():
    return gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
env = make()
starts = []
def objective(trial):
    starts.append(float(env.reset()[0][0]))
    return trial.suggest_float("x", 0, 1) + env.action_space.sample()
study = optuna.create_study()
study.optimize(objective, n_trials=4)
assert len(set(starts)) == 4
print(starts, [trial.value for trial in study.trials])
"""


@pytest.mark.parametrize("program", **cases(PROGRAMS))
def test_runs_differ_and_then_agree(tmp_path, program):
    write(tmp_path, program)
    assert output(tmp_path) != output(tmp_path)
    fix(tmp_path)
    assert d9mlint(tmp_path).status == 0
    assert output(tmp_path) == output(tmp_path)


DRAWS = ["out.append(random.random())", "out.append(random.Random().random())", "out.append(draw())", "nested()"]
SEEDS = ["random.seed(1)", "random.seed()", "random.seed(time.time_ns())", "reseed(None)"]
SETTINGS = ["{}", "for _ in range(2):\n    {}", "if len(out) % 2:\n    {}", "try:\n    {}\nfinally:\n    pass"]
PRELUDE = """import random
import time
out = []
def draw():
    return random.random()
def nested():
    out.extend(draw() for _ in range(2))
def reseed(seed):
    if seed is not None:
        random.seed(seed)
"""


def printed(path):
    random.seed()
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        exec(path.read_text(), {"__name__": "__main__"})
    return stream.getvalue().split()


@settings(derandomize=True, max_examples=120, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(SETTINGS), st.sampled_from(DRAWS + SEEDS)), min_size=1, max_size=5))
def test_any_mix_of_draws_and_seeds(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("mix")
    script = folder / "main.py"
    script.write_text(PRELUDE + "".join(setting.format(step) + "\n" for setting, step in steps) + "print(*out)\n")
    before = printed(script)
    if before != printed(script):
        assert d9mlint(folder).status == 1
    fix(folder)
    after = printed(script)
    assert after == printed(script)
    assert len(set(after)) == len(set(before))  # No draw has come to repeat another.
