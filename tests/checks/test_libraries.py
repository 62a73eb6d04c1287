"""What the tables of the smaller libraries make the rules report."""

import pytest
from harness import assert_findings, cases, fix, write

PROGRAMS = """
--- albumentations ignores the global seeds
import random, albumentations as A
random.seed(0)
train = A.Compose([A.OneOf([A.Blur(), A.GaussNoise()]), A.Resize(8, 8)])  # finding: unseeded-generator
seeded = A.Compose([A.RandomCrop(8, 8)], seed=1)
test = A.Compose([A.Resize(8, 8), A.HorizontalFlip(p=1.0), A.Normalize()])
flip = A.HorizontalFlip()  # finding: unseeded-generator
print(train(image=0), seeded(image=0), test(image=0), flip(image=0))
--- an older albumentations draws from Python's
import albumentations as A
print(A.Compose([A.HorizontalFlip()])(image=0))  # finding: unseeded-rng
# file: requirements.txt
albumentations==1.3.1
--- a table of rows shuffles from NumPy's stream
from datasets import load_dataset
rows = load_dataset("imdb")["train"].map(len)
print(rows.shuffle(seed=1), rows.train_test_split(0.1, shuffle=False))
print(rows.train_test_split(0.1))  # finding: unseeded-rng
--- a stream of rows shuffles from entropy
import datasets, numpy as np
np.random.seed(0)
rows = datasets.load_dataset("c4", streaming=True)["train"]
print(rows.shuffle(buffer_size=9))  # finding: unseeded-generator
print(datasets.interleave_datasets([rows, rows], [0.1, 0.9]))  # finding: unseeded-generator
print(rows.shuffle(1), datasets.interleave_datasets([rows, rows]), datasets.load_dataset("imdb").shuffle())
--- a project's own datasets
# file: tools/train.py
from datasets.toy import sample
print(sample())
# file: datasets/toy.py
import random
def sample():
    return random.random()  # finding: unseeded-rng
--- XGBoost
import time, xgboost as xgb
xgb.XGBClassifier(subsample=0.5, random_state=None).fit([], [])
xgb.XGBClassifier(random_state=int(time.time())).fit([], [])  # finding: entropy-seed
xgb.XGBRegressor(booster="gblinear").fit([], [])  # finding: nondeterministic-op
xgb.train({"booster": "gblinear"}, [])  # finding: nondeterministic-op
xgb.train({"booster": "gblinear", "updater": "coord_descent"}, [])
xgb.train({"booster": "gblinear", **eval(input())}, [])
xgb.cv({"max_depth": 3}, [])
--- LightGBM
import lightgbm as lgb
lgb.LGBMClassifier(subsample=0.5).fit([], [])
lgb.cv({}, [])
lgb.cv({}, [], seed=None)  # finding: entropy-seed
lgb.train({"device": "gpu"}, [])  # finding: nondeterministic-op
lgb.train({"device": "gpu", "gpu_use_dp": True}, [])
--- Accelerate gives back all that it prepares
import accelerate, torch
from torch.utils.data import DataLoader
model, loader = accelerate.Accelerator().prepare(torch.nn.ReLU(), DataLoader([], shuffle=True))  # finding: unseeded-rng
for batch in loader:
    print(model(batch))
--- PyTorch Geometric
import torch
from torch_geometric.nn import GCNConv
from torch_geometric.utils import negative_sampling
layer = GCNConv(4, 4).cuda()  # finding: determinism-off, unseeded-rng
layer(0, negative_sampling(0)).backward()  # finding: unseeded-rng
--- a graph as a sparse matrix
import torch_geometric as pyg
pyg.seed_everything(0)
graph = pyg.transforms.ToSparseTensor()(pyg.transforms.RandomLinkSplit()(0))
pyg.nn.GCNConv(4, 4).cuda()(graph.x, graph.adj_t).backward()
--- torchvision's ops
from torchvision import ops
from torchvision.ops.misc import SqueezeExcitation
x = SqueezeExcitation(4, 2).cuda()(0)  # finding: determinism-off, unseeded-rng
ops.ps_roi_align(x, [], 2).backward()  # finding: nondeterministic-op
"""


@pytest.mark.parametrize("program", **cases(PROGRAMS))
def test_findings(tmp_path, program):
    assert_findings(tmp_path, program)


def test_a_pipeline_and_a_stream_are_given_seeds(tmp_path):
    pipeline, stream = "A.Compose([A.Blur()]{})", 'datasets.load_dataset("c4", streaming=True).shuffle({})'
    program = f"print({pipeline}(image=0), {stream})"
    write(tmp_path, f"import albumentations as A, datasets\n{program.format('', '')}\n")
    assert fix(tmp_path)[-1] == f"+{program.format(', seed=SEED', 'np.random.randint(2**31)')}"
