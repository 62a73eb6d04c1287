"""What derived rows, inherited rows and the tables of further libraries make the rules report."""

import functools

import pytest
from harness import assert_findings, cases, d9mlint, fix, output, write

from d9mlint.tables import index, reader

PROGRAMS = """
--- a seed by position is a seed
import gymnasium, networkx as nx, numpy as np
print(gymnasium.spaces.Discrete(9, 3).sample(), nx.gnp_random_graph(9, 0.5, 3))
print(np.random.Generator(np.random.Philox(None, None, 3)).random())
print(nx.gnp_random_graph(9, 0.5))  # finding: unseeded-rng
--- a name is known by each of its paths
from timm.data.mixup import Mixup
print(Mixup()(x, y))  # finding: unseeded-rng
--- a derived row has its condition
import networkx as nx
print(nx.betweenness_centrality(nx.path_graph(9)))
print(nx.betweenness_centrality(nx.path_graph(9), 3))  # finding: unseeded-rng
--- a solver that looks at the size of its input
from sklearn.decomposition import PCA
print(PCA().fit(data), PCA(2, svd_solver="full").fit(data), PCA(2, random_state=0).fit(data))
print(PCA(2).fit(data))  # finding: unseeded-rng
--- a sampler inherits an estimator's methods
from imblearn.over_sampling import SMOTE
from imblearn.under_sampling import TomekLinks
unused = SMOTE()
print(TomekLinks().fit_resample(x, y), SMOTE(random_state=0).fit_resample(x, y))
print(SMOTE().fit_resample(x, y))  # finding: unseeded-rng
--- a trainer inherits the seeding of its base, and a user's subclass its hooks
import numpy as np, trl
class Noisy(trl.SFTTrainer):
    def compute_loss(self, model, inputs):
        return np.random.rand() + np.random.default_rng().random()  # finding: unseeded-generator
Noisy("name", args=trl.SFTConfig("out", full_determinism=True)).train()
--- a method that returns its own type keeps the object
from datasets import Dataset, concatenate_datasets
rows = Dataset.from_dict({}).add_column("a", []).to_iterable_dataset()
print(list(concatenate_datasets([rows, rows]).shuffle()))  # finding: unseeded-generator
--- a transform draws from another stream than its framework's
import timm.data, torch
torch.manual_seed(0)
print(timm.data.create_transform(8)(image))
print(timm.data.create_transform(8, is_training=True)(image))  # finding: unseeded-rng
--- a pretrained model draws only for a new head
import timm
frozen = timm.create_model("resnet18", pretrained=True)
tuned = timm.create_model("resnet18", pretrained=True, num_classes=2)  # finding: unseeded-rng
(frozen(x) + tuned(x)).backward()
--- MONAI's transforms ignore the global seeds
import torch
from monai.transforms import Compose, RandFlip, ScaleIntensity
torch.manual_seed(0)
print(Compose([ScaleIntensity()])(image))
print(Compose([RandFlip()])(image))  # finding: unseeded-rng
--- MONAI's own seed reaches a pipeline, and not a lone transform
from monai.transforms import Compose, RandFlip
from monai.utils import set_determinism
set_determinism(0)
flip = RandFlip()  # finding: unseeded-generator
print(Compose([RandFlip()])(image), flip(image))
--- MONAI's loader seeds the transforms
import torch
from monai import data, transforms
torch.manual_seed(0)
for batch in data.DataLoader(data.Dataset(items, transforms.Compose([transforms.RandFlip()])), shuffle=True):
    print(batch)
--- an agent seeds its own environment only
import gymnasium as gym
from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy
agent = DQN("MlpPolicy", gym.make("Acrobot-v1"), seed=3).learn(9)
other = gym.make("Acrobot-v1")  # finding: unseeded-generator
print(evaluate_policy(agent, other))
--- global seeds do not reach the environment that an agent makes
from stable_baselines3 import PPO
from stable_baselines3.common.utils import set_random_seed
set_random_seed(0)
PPO("MlpPolicy", "Acrobot-v1").learn(9)  # finding: unseeded-generator
--- Polars has a stream of its own
import numpy as np, polars as pl
np.random.seed(0)
rows = pl.read_csv("a.csv")
print(rows.sample(3, seed=1))
print(rows["a"].sample(3))  # finding: unseeded-rng
--- the order of unique rows matters only where it is used
import polars as pl
rows = pl.read_csv("a.csv")
fit(rows.group_by("a").agg(pl.len()).sort("a").to_numpy(), rows.unique(maintain_order=True).to_numpy())
fit(sorted(rows["a"].unique().to_list()), rows.join(rows.unique("a"), on="a").to_numpy())
fit(rows.group_by("a").agg(pl.len()).head(3))  # finding: unordered-iteration
--- JAX with its flag
import os, jax
os.environ["XLA_FLAGS"] = "--xla_gpu_deterministic_ops=true"
print(jax.ops.segment_sum(x, ids))
--- JAX with other flags
import os, jax
os.environ["XLA_FLAGS"] = "--xla_dump_to=dump"
print(jax.ops.segment_sum(x, ids))  # finding: determinism-off
--- JAX on the CPU
import jax
jax.config.update("jax_platforms", "cpu")
print(jax.ops.segment_sum(x, ids))
--- TensorFlow's mode does nothing for Keras on PyTorch
import os
os.environ["KERAS_BACKEND"] = "torch"
import keras, tensorflow as tf
keras.utils.set_random_seed(0)
tf.config.experimental.enable_op_determinism()
keras.Sequential([keras.layers.Conv2D(1, 3)]).fit(x, y)  # finding: determinism-off
--- PyTorch's mode does
import os
os.environ["KERAS_BACKEND"] = "torch"
import keras, torch
keras.utils.set_random_seed(0)
torch.use_deterministic_algorithms(True)
keras.Sequential([keras.layers.Conv2D(1, 3)]).fit(x, y)
"""
IN_WORKERS = """
import os
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
import albumentations as A
import numpy as np
import torch
class Images(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return self.transform(image=np.full((8, 8, 1), 0.5, "float32"))["image"]
for batch in torch.utils.data.DataLoader(Images(A.Compose([A.GaussNoise(p=1)])), num_workers=2):
    print(batch.sum().item())
"""
MENDED = [
    ("gensim", "gensim.models.Word2Vec(text)", "gensim.models.Word2Vec(text, workers=1)"),
    ("polars", "fit(polars.read_csv('a').unique().to_numpy())", ".unique(maintain_order=True)"),
    ("xgboost", "xgboost.train({'booster': 'gblinear', 'nthread': 4}, x)", "{'booster': 'gblinear', 'nthread': 1}"),
    ("xgboost", "how = {'booster': 'gblinear'}\nxgboost.train(how, x)", 'train({**how, "nthread": 1}, x)'),
    ("optuna", "optuna.create_study(sampler=s, pruner=optuna.pruners.HyperbandPruner())", 'study_name="study"'),
    ("jax", "print(jax.lax.conv(x, k))", '"--xla_gpu_deterministic_ops=true " + os.environ.get("XLA_FLAGS", "")'),
    ("albumentations as A", "t = A.ReplayCompose([A.Downscale(), A.Blur()])\nprint(t(image=x))", "t.set_random_seed("),
]


@pytest.mark.parametrize("program", **cases(PROGRAMS))
def test_findings(tmp_path, program):
    assert_findings(tmp_path, program)


@pytest.mark.parametrize(("module", "code", "fixed"), MENDED)
def test_fix(tmp_path, module, code, fixed):
    write(tmp_path, f"import {module}\n{code}\n")
    assert fixed in "\n".join(fix(tmp_path))
    assert d9mlint(tmp_path).status == 0


def test_a_pipeline_in_workers_gets_a_seed_for_each_item(tmp_path):
    pytest.importorskip("albumentations")
    write(tmp_path, IN_WORKERS)
    assert len(set(output(tmp_path).split())) < 4  # Each worker has a copy of one generator.
    fix(tmp_path)
    first = output(tmp_path)
    assert len(set(first.split())) == 4
    assert output(tmp_path) == first
    assert d9mlint(tmp_path).status == 0


def test_a_draw_that_is_not_certain_says_so(tmp_path):
    write(tmp_path, "from sklearn.svm import LinearSVC\nprint(LinearSVC().fit(x, y))\n")
    assert "may draw, on large or wide inputs, from" in d9mlint(tmp_path).out


def test_only_the_rows_of_imported_libraries_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "builtin", functools.cache(reader.builtin.__wrapped__))
    monkeypatch.setattr(index, "builtin", reader.builtin)
    write(tmp_path, "import numpy as np\nprint(np.random.rand())\n")
    assert d9mlint(tmp_path, "--no-cache").status == 1
    assert {library.library for library in reader.builtin() if "rows" in vars(library)} == {"numpy", "python"}
