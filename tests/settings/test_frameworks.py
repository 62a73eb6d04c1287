"""Hydra, `HfArgumentParser` and `LightningCLI`, and the files that a run may be given."""

import pytest
from harness import assert_findings, cases, d9mlint, findings, output, write
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from d9mlint.analysis.settings.defaults import Composition, Folder
from d9mlint.source.documents import read_document

PROGRAMS = """
--- a generator that the settings make
import hydra
@hydra.main(config_path="conf", config_name="run")
def main(cfg):
    print(hydra.utils.instantiate(cfg.data).rng.random(), hydra.utils.instantiate(cfg.other, seed=1).random())
main()
# file: parts.py
class Data:
    def __init__(self, rng):
        self.rng = rng
# file: conf/run.yaml
data:
  _target_: parts.Data
  rng:
    _target_: numpy.random.default_rng  # finding: unseeded-generator
other:
  _target_: numpy.random.default_rng
unused:
  _target_: numpy.random.default_rng
--- a partial, and another choice from its group
import hydra
@hydra.main(config_path="conf", config_name="run")
def main(cfg):
    print(hydra.utils.instantiate(cfg.rng)().random())
main()
# file: conf/run.yaml
defaults: [rng: a]
seed: 1
# file: conf/rng/a.yaml
_target_: numpy.random.default_rng
_partial_: true
seed: ${seed}
# file: conf/rng/b.yaml
defaults: [a]
_target_: numpy.random.RandomState
seed: null  # finding: entropy-seed
--- a dataclass in the store
import dataclasses, hydra, random
from hydra.core.config_store import ConfigStore
@dataclasses.dataclass
class Config:
    seed: int | None = None
ConfigStore.instance().store(name="base", node=Config)
@hydra.main(config_path=".", config_name="run")
def main(cfg):
    random.seed(cfg.seed)
    print(random.random())
main()
# file: run.yaml
defaults: [base, _self_]
seed: 1
--- a seed from the clock
import hydra, random
@hydra.main(config_path=".", config_name="run")
def main(cfg):
    random.seed(cfg.seed)  # finding: entropy-seed
    print(random.random())
main()
# file: run.yaml
seed: ${now:%H%M%S}
--- benchmark
import torch, yaml
config = yaml.safe_load(open("run.yaml"))
torch.manual_seed(0)
torch.backends.cudnn.deterministic = config["cudnn"]["deterministic"]
torch.backends.cudnn.benchmark = config["cudnn"]["benchmark"]
torch.nn.Conv2d(1, 1, 1).to(config["device"])(torch.ones(1, 1, 1, 1)).sum().backward()
# file: run.yaml
device: cuda:0
cudnn:
  deterministic: true
  benchmark: true  # finding: determinism-off
--- a switch that is off
import torch, yaml
config = yaml.safe_load(open("run.yaml"))
torch.manual_seed(0)
if config["deterministic"]:
    torch.use_deterministic_algorithms(True)
torch.nn.Conv2d(1, 1, 1).cuda()(torch.ones(1, 1, 1, 1)).sum().backward()
# file: run.yaml
deterministic: no  # finding: determinism-off
--- a branch that a fixed file never takes
import json, random
if json.load(open("run.json"))["shuffle"]:
    print(random.random())
# file: run.json
{"shuffle": false}
--- a missing seed
import random, sys, yaml
config = yaml.safe_load(open(sys.argv[1]))
if "seed" in config["train"]:
    random.seed(config["train"]["seed"])
print(random.random())
# file: run.yaml
train:
  steps: 1  # finding: entropy-seed
--- each file that a run may be given
import argparse, random, yaml
parser = argparse.ArgumentParser()
parser.add_argument("path")
config = yaml.safe_load(open(parser.parse_args().path))
random.seed(config["seed"])
print(random.random(), config["steps"])
# file: conf/a.yaml
{seed: 1, steps: 1}
# file: conf/b.yaml
{seed: ~, steps: 1}  # finding: entropy-seed
# file: conf/c.yaml
base: base.yaml
seed:  # finding: entropy-seed
steps: 2
# file: conf/base.yaml
{seed: ~, steps: 1}
# file: .github/ci.yaml
{seed: ~, steps: 1}
# file: deploy.yaml
{kind: Job, metadata: {}, spec: {}, image: a, seed: ~}
--- data is no settings
import json, random, sys
for row in json.load(open(sys.argv[1])):
    print(random.Random(row["seed"]).random())
# file: config.json
{"seed": null}
--- a count of steps is no seed
import random, yaml, sys
config = yaml.safe_load(open(sys.argv[1]))
if config["seed_steps"] < 5:
    print(random.random())  # finding: unseeded-rng
# file: run.yaml
seed_steps: 10
--- a Python file that a flag names
import random
from absl import app, flags
from ml_collections import config_flags
config_flags.DEFINE_config_file("config", None)
def main(_):
    random.seed(flags.FLAGS.config.train.seed)  # finding: entropy-seed
    print(random.random())
app.run(main)
# file: conf/small.py
import ml_collections
def get_config():
    config = ml_collections.ConfigDict()
    config.train = train = ml_collections.ConfigDict()
    train.seed = None
    return config
--- a part that only an experiment adds
import hydra
@hydra.main(config_path="conf", config_name="run")
def main(cfg):
    for part in cfg.get("parts").values():
        print(hydra.utils.instantiate(part).random())
main()
# file: conf/run.yaml
defaults: [experiment: null]
# file: conf/experiment/a.yaml
# @package _global_
parts:
  first:
    _target_: random.Random  # finding: unseeded-generator
--- training arguments
import dataclasses, sys, torch, transformers
@dataclasses.dataclass
class Arguments(transformers.TrainingArguments):
    width: int = 1
(args,) = transformers.HfArgumentParser((Arguments,)).parse_json_file(json_file=sys.argv[1])
transformers.set_seed(args.seed)
transformers.Trainer(torch.nn.Conv2d(1, 1, args.width), args).train()
# file: run.json
{"output_dir": "out", "full_determinism": true}
--- lightning
import lightning, torch
from lightning.pytorch.cli import LightningCLI
class Model(lightning.LightningModule):
    def __init__(self, net):
        self.net = net
    def training_step(self, batch):
        return self.net(batch)
LightningCLI(Model)
# file: fit.yaml
seed_everything: false  # finding: entropy-seed
trainer:
  deterministic: true
  benchmark: true  # finding: determinism-off
model:
  net:
    class_path: torch.nn.Conv2d
    init_args: {in_channels: 1, out_channels: 1, kernel_size: 1}
--- lightning seeds by default
import lightning, torch
from lightning.pytorch.cli import LightningCLI
class Model(lightning.LightningModule):
    def __init__(self):
        self.net = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        return self.net(batch)
class CLI(LightningCLI):
    pass
CLI(Model)
"""


@pytest.mark.parametrize("text", **cases(PROGRAMS))
def test_findings(tmp_path, text):
    assert_findings(tmp_path, text)


def program(name):
    named = cases(PROGRAMS)
    return named["argvalues"][named["ids"].index(name)]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("a generator that the settings make", {"conf/run.yaml": ("rng\nother", "rng\n    seed: 42\nother")}),
        ("benchmark", {"run.yaml": ("benchmark: true", "benchmark: false")}),
        ("a switch that is off", {"run.yaml": ("no", "true")}),
        ("a missing seed", {"run.yaml": ("1\n", "1\n  seed: 42\n")}),
        ("each file that a run may be given", {"conf/b.yaml": ("~", "42"), "conf/c.yaml": ("seed:", "seed: 43")}),
    ],
)
def test_fixes(tmp_path, name, changes):
    write(tmp_path, program(name))
    wanted = {path: path.read_text() for path in tmp_path.rglob("*.*") if path.is_file()}
    wanted |= {tmp_path / name: wanted[tmp_path / name].replace(*change) for name, change in changes.items()}
    assert d9mlint(tmp_path, "--fix").status == 0
    assert {path: path.read_text() for path in wanted} == wanted


def test_a_generator_in_the_settings_follows_their_seed(tmp_path):
    write(tmp_path, program("a generator that the settings make").replace("unused:", "seed: 7\nunused:"))
    assert d9mlint(tmp_path, "--fix").status == 0
    assert OmegaConf.load(tmp_path / "conf/run.yaml").data.rng.seed == 7


@pytest.mark.parametrize(
    ("load", "use", "seed"),
    [
        ('OmegaConf.load("a.yaml")', "config.train.lr", "config.train.seed"),
        ('OmegaConf.to_container(OmegaConf.load("a.yaml"))', "config.keys()", 'config["train"]["seed"]'),
    ],
)
def test_a_fix_in_the_code_uses_the_seed_of_the_settings(tmp_path, load, use, seed):
    code = f"import random\nfrom omegaconf import OmegaConf\nconfig = {load}\nprint({use}, random.random())\n"
    write(tmp_path, f"{code}# file: a.yaml\ntrain: {{seed: 5, lr: 1}}\n")
    assert d9mlint(tmp_path, "--fix").status == 0
    assert f"random.seed({seed})" in (tmp_path / "main.py").read_text()
    assert output(tmp_path) == output(tmp_path)


def test_the_gate_holds_back_a_seed_that_generators_would_share(tmp_path):
    draws = "print([np.random.default_rng(seed).random() for _ in range(2)])"
    write(tmp_path, f'import numpy as np, yaml\nseed = yaml.safe_load(open("a.yaml"))["seed"]\n{draws}\n')
    (tmp_path / "a.yaml").write_text("seed: null\n")
    assert findings(tmp_path) == [("a.yaml", 1, "entropy-seed")]
    d9mlint(tmp_path, "--fix")
    assert (tmp_path / "a.yaml").read_text() == "seed: null\n"


GROUPS = """
# file: run.yaml
defaults:
  - base
  - _self_
  - db: mysql
  - db@backup: sqlite
  - server/web: nginx
  - plugins: [a, b]
  - optional local: absent
  - experiment: null
  - override hydra/job_logging: disabled
name: run
db: {port: 1, user: me}
# file: base.yaml
{name: base, seed: 1}
# file: db/mysql.yaml
defaults: [common, engine: fast]
port: 2
# file: db/sqlite.yaml
port: ???
# file: db/common.yaml
{port: 3, timeout: [1, 2]}
# file: db/engine/fast.yaml
speed: 9
# file: db/engine/slow.yaml
speed: 1
# file: server/web/nginx.yaml
defaults: [_self_, /db@cache: sqlite, /db/engine@_here_: slow]
speed: 5
# file: plugins/a.yaml
# @package extras.first
size: 1
# file: plugins/b.yaml
size: 2
# file: experiment/small.yaml
# @package _global_
defaults: [override /db: sqlite]
seed: null
"""


@pytest.mark.parametrize("choices", [{}, {"experiment": "small"}, {"db/engine": "slow"}, {"db": "sqlite"}])
def test_defaults_lists_compose_as_in_hydra(tmp_path, choices):
    def plain(node):
        return {key: plain(child) for key, child in node.children.items()} if node.is_mapping else node.entry.plain

    write(tmp_path, GROUPS)
    with initialize_config_dir(str(tmp_path), version_base=None):
        real = compose("run", [f"{group}={option}" for group, option in choices.items()])
    folder = Folder(tmp_path, list(tmp_path.rglob("*.yaml")), read_document)
    assert plain(Composition(folder, "run", choices).root) == OmegaConf.to_container(real)
