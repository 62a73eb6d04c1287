"""The ways in which programs load settings. Each must be followed to the seed, and agree with the real library."""

import importlib.util
import re
import runpy
import sys

import pytest
from harness import cases, d9mlint, findings, write

USE = """
import random
if seed is not None:
    random.seed(seed)
print(random.random())
"""

# `SEED` stands in the one file whose value the program ends up with.
WAYS = """
--- yaml
import yaml
with open("conf/a.yaml") as file:
    seed = (yaml.safe_load(file) or {})["train"].get("seed")
# file: conf/a.yaml
common: &common
  seed: SEED
train:
  <<: *common
# file: conf/b.yaml
train: {seed: 1}
--- json beside the script
import json, pathlib
seed = json.loads((pathlib.Path(__file__).parent / "a.json").read_text())["seed"]
# file: a.json
{"seed": SEED}
--- json with a hook
import json, os, types
path = os.path.join(os.path.dirname(__file__), "a.json")
seed = json.load(open(path), object_hook=lambda d: types.SimpleNamespace(**d)).train.seed
# file: a.json
{"train": {"seed": SEED}}
--- a name that an option picks
import argparse, yaml
parser = argparse.ArgumentParser()
parser.add_argument("--name", default="b")
seed = yaml.safe_load(open(f"conf/{parser.parse_args().name}.yml"))["seed"]
# file: conf/a.yml
seed: 1
# file: conf/b.yml
seed: SEED
--- an option with no default
import argparse, json
def read(name):
    with open(name) as file:
        return json.load(file)
parser = argparse.ArgumentParser()
parser.add_argument("--config", required=True)
found = read(parser.parse_args().config)
seed, steps = found["seed"], found["steps"]
# file: a.json
{"steps": 1, "seed": SEED}
# file: b.json
{"steps": 1, "seed": 2}
# file: package.json
{"steps": 1, "seed": null}
--- defaults of a parser
import argparse, yaml
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=None)
parser.set_defaults(**yaml.safe_load(open("a.yaml")))
seed = parser.parse_args().seed
# file: a.yaml
seed: SEED
--- setattr on the options
import argparse, yaml
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
args = parser.parse_args()
for key, value in yaml.safe_load(open("a.yaml")).items():
    setattr(args, key, value)
seed = args.seed
# file: a.yaml
lr: 1
seed: SEED
--- update of the options
import argparse, yaml
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
args = parser.parse_args()
vars(args).update(yaml.safe_load(open("a.yaml")))
seed = args.seed
# file: a.yaml
seed: SEED
--- options over the file
import argparse, yaml
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
parser.add_argument("--lr", default=1)
config = yaml.safe_load(open("a.yaml"))
config.update({key: value for key, value in vars(parser.parse_args()).items() if value is not None})
seed = config["seed"]
# file: a.yaml
seed: SEED
--- options over the file, in a loop
import argparse, yaml
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
config = yaml.safe_load(open("a.yaml"))
for key, value in vars(parser.parse_args()).items():
    if value is not None:
        config[key] = value
seed = config["seed"]
# file: a.yaml
seed: SEED
--- nested namespaces
import argparse, yaml
def wrap(config):
    space = argparse.Namespace()
    for key, value in config.items():
        setattr(space, key, wrap(value) if isinstance(value, dict) else value)
    return space
seed = wrap(yaml.safe_load(open("a.yaml"))).run.train.seed
# file: a.yaml
data: {seed: 5}
run: {train: {seed: SEED}}
--- a subclass of dict
import yaml
class Config(dict):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        for key, value in self.items():
            if isinstance(value, dict):
                self[key] = Config(value)
        self.__dict__ = self
seed = Config(yaml.safe_load(open("a.yaml"))).train.seed
# file: a.yaml
train: {seed: SEED}
--- a subclass with borrowed methods
import yaml
class Config(dict):
    __getattr__ = dict.__getitem__
    __setattr__ = dict.__setitem__
config = Config(**yaml.safe_load(open("a.yaml")))
config.other = config.seed
seed = config["other"]
# file: a.yaml
seed: SEED
--- a wrapper
import json
class Config:
    def __init__(self, path):
        self._values = json.load(open(path))
    def __getattr__(self, name):
        return self._values[name]
seed = Config("a.json").seed
# file: a.json
{"seed": SEED}
--- an object's own dict
import json
class Params:
    def __init__(self, path):
        with open(path) as file:
            self.__dict__.update(json.load(file))
seed = Params("a.json").seed
# file: a.json
{"seed": SEED}
--- a dataclass
import dataclasses, yaml
@dataclasses.dataclass
class Config:
    lr: float = 1
    seed: object = None
seed = Config(**yaml.safe_load(open("a.yaml"))).seed
# file: a.yaml
seed: SEED
--- an include and a recursive merge
import os, yaml
def merge(base, new):
    for key in new:
        if key in base and isinstance(new[key], dict):
            merge(base[key], new[key])
        else:
            base[key] = new[key]
    return base
def load(path):
    with open(path) as file:
        config = yaml.safe_load(file)
    if "_base_" in config:
        return merge(load(os.path.join(os.path.dirname(path), config.pop("_base_"))), config)
    return config
config = load("conf/a.yaml")
seed = config["train"]["seed"] if config["train"]["lr"] else 0
# file: conf/a.yaml
_base_: b.yaml
train: {lr: 1}
# file: conf/b.yaml
_base_: c.yaml
train: {seed: SEED}
# file: conf/c.yaml
train: {seed: 9, lr: 0}
--- keywords of a constructor
import argparse, json
class Params:
    def __init__(self, **kwargs):
        for key, value in kwargs.items():
            if type(value) == dict:
                value = Params(**value)
            self[key] = value
    def __setitem__(self, key, value):
        return setattr(self, key, value)
parser = argparse.ArgumentParser()
parser.add_argument("--config", default="./conf/a.json")
with open(parser.parse_args().config) as file:
    text = file.read()
seed = Params(**json.loads(text)).run.train.seed
# file: conf/a.json
{"run": {"train": {"seed": SEED}}}
--- sections made flat
import argparse, copy, yaml
class Node(dict):
    def __init__(self, values=None):
        values = {} if values is None else values
        for key, value in values.items():
            if type(value) is dict:
                values[key] = Node(value)
        super(Node, self).__init__(values)
    def __getattr__(self, name):
        if name in self:
            return self[name]
        raise AttributeError(name)
def load(path):
    flat, sections = {}, yaml.safe_load(open(path))
    for name in sections:
        for key, value in sections[name].items():
            flat[key] = value
    return Node(flat)
def main():
    global config
    config = copy.deepcopy(load("a.yaml"))
main()
seed = config.seed
# file: a.yaml
DATA: {size: 1}
TRAIN: {seed: SEED}
--- a merge into a module's defaults, with a list of bases
import argparse, os, yaml
from yacs.config import CfgNode
config = CfgNode({"SEED": None, "BASE": [""], "STEPS": 1})
def update(config, path):
    with open(path) as file:
        own = yaml.load(file, Loader=yaml.FullLoader)
    for base in own.setdefault("BASE", [""]):
        if base:
            update(config, os.path.join(os.path.dirname(path), base))
    config.merge_from_file(path)
parser = argparse.ArgumentParser()
parser.add_argument("--config", default="conf/a.yaml")
update(config, parser.parse_args().config)
seed = config.SEED
# file: conf/a.yaml
BASE: [b.yaml]
STEPS: 2
# file: conf/b.yaml
SEED: SEED
--- a merge that makes its own dicts
import argparse, yaml
from easydict import EasyDict
def merge(config, new):
    for key, value in new.items():
        if not isinstance(value, dict):
            config[key] = value
            continue
        if key not in config:
            config[key] = EasyDict()
        merge(config[key], value)
def load(path, config):
    with open(path) as file:
        try:
            new = yaml.safe_load(file, Loader=yaml.FullLoader)
        except TypeError:
            new = yaml.safe_load(file)
        merge(config, new)
config = EasyDict()
parser = argparse.ArgumentParser()
parser.add_argument("--config", required=True)
load(parser.parse_args().config, config)
seed = config.TRAIN.seed
# file: a.yaml
TRAIN: {seed: SEED}
# file: b.yaml
TRAIN: {seed: 1, lr: 1}
--- easydict
import yaml
from easydict import EasyDict
config = EasyDict()
config.seed = None
config.update(EasyDict(yaml.safe_load(open("a.yaml"))).train)
seed = getattr(config, "seed", None)
# file: a.yaml
train: {seed: SEED}
--- munch
import munch, yaml
seed = munch.munchify(yaml.safe_load(open("a.yaml"))).train.seed
# file: a.yaml
train: {seed: SEED}
--- ml_collections
import ml_collections, yaml
seed = ml_collections.ConfigDict(yaml.safe_load(open("a.yaml"))).train.seed
# file: a.yaml
train: {seed: SEED}
--- ruamel
from ruamel.yaml import YAML
seed = YAML(typ="safe").load(open("a.yaml"))["seed"]
# file: a.yaml
seed: SEED
--- omegaconf
from omegaconf import OmegaConf
config = OmegaConf.merge(OmegaConf.load("base.yaml"), OmegaConf.load("a.yaml"), OmegaConf.from_cli())
seed = OmegaConf.to_container(config, resolve=True)["data"]["seed"]
# file: base.yaml
train: {seed: 9}
data:
  own: ${train.seed}
  seed: ${.own}
# file: a.yaml
train: {seed: SEED}
data:
  own: ???
--- a structured config
import dataclasses, typing
from omegaconf import OmegaConf
@dataclasses.dataclass
class Config:
    seed: typing.Optional[int] = None
seed = OmegaConf.select(OmegaConf.merge(OmegaConf.structured(Config), OmegaConf.load("a.yaml")), "seed")
# file: a.yaml
seed: SEED
--- yacs
import argparse
from yacs.config import CfgNode as CN
_C = CN()
_C.TRAIN = CN()
_C.TRAIN.SEED = None
_C.TRAIN.LR = 1
parser = argparse.ArgumentParser()
parser.add_argument("--config", default="a.yaml")
parser.add_argument("opts", nargs=argparse.REMAINDER)
args, config = parser.parse_args(), _C.clone()
config.merge_from_file(args.config)
config.merge_from_list(args.opts)
config.freeze()
seed = config.TRAIN.SEED
# file: a.yaml
TRAIN:
  SEED: SEED
--- hydra
import hydra
with hydra.initialize_config_dir(__file__.replace("main.py", "conf"), version_base=None):
    seed = hydra.compose("a").train.seed
# file: conf/a.yaml
defaults: [train: short, _self_]
# file: conf/train/short.yaml
seed: SEED
--- loops that rewrite the overrides and the text values
from omegaconf import OmegaConf
settings, given = OmegaConf.load("a.yaml"), OmegaConf.from_cli()
for key, value in given.items():
    if value is None:
        given[key] = True
settings.merge_with(given)
for key, value in settings.items():
    if isinstance(value, str):
        settings[key] = value.strip()
seed = settings.seed
# file: a.yaml
name: trial
seed: SEED
--- transformers
import dataclasses, typing
from transformers import HfArgumentParser
@dataclasses.dataclass
class Options:
    seed: typing.Optional[int] = dataclasses.field(default=None)
seed = HfArgumentParser(Options).parse_yaml_file("a.yaml")[0].seed
# file: a.yaml
seed: SEED
"""


def project(folder, text, seed):
    """Returns the place of the seed."""
    code, mark, files = text.partition("# file:")
    name, content = next(
        pair for pair in re.findall(r" (\S+)\n((?:[^#].*\n)*)", files) if re.search("SEED(?!:)", pair[1])
    )
    write(folder, code + USE + mark + re.sub("SEED(?!:)", seed, files))
    return name, content[: re.search("SEED(?!:)", content).start()].count("\n") + 1


@pytest.mark.parametrize("text", **cases(WAYS))
def test_a_null_seed_is_reported_where_it_is_written(tmp_path, text):
    place = project(tmp_path, text, "null")
    assert findings(tmp_path) == [(*place, "entropy-seed")]


@pytest.mark.parametrize("text", **cases(WAYS))
def test_a_seed_that_is_set_leaves_no_doubt(tmp_path, text):
    project(tmp_path, text, "3")
    assert findings(tmp_path, "--strict") == []


@pytest.mark.parametrize("text", **cases(WAYS))
def test_the_library_gives_the_seed_that_the_fix_wrote(tmp_path, monkeypatch, text):
    for name in re.findall(r"\b(easydict|munch|ml_collections|ruamel|transformers)\b", text):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed")
    name, _ = project(tmp_path, text, "null")
    before = {path: path.read_text() for path in tmp_path.rglob("*.*")}
    assert d9mlint(tmp_path, "--fix", "--no-cache").status == 0
    before[tmp_path / name] = before[tmp_path / name].replace("null", "42")
    assert {path: path.read_text() for path in before} == before
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["main.py", *(["--config", name] if "required" in text else [])])
    assert runpy.run_path(str(tmp_path / "main.py"))["seed"] == 42


CANDIDATES = """\
import argparse, random, yaml
parser = argparse.ArgumentParser()
parser.add_argument("--config")
settings = yaml.safe_load(open(parser.parse_args().config))
{seeding}
print(random.random() * settings["size"], settings.get("palette"))
# file: configs/a.yaml
size: 1
seed: 7
# file: configs/b.yaml
size: 2
# file: configs/c.yaml
size: 3
# file: configs/plots.yaml
palette: dark
"""


@pytest.mark.parametrize(
    "seeding", ['random.seed(settings.get("seed"))', 'if "seed" in settings:\n    random.seed(settings["seed"])']
)
def test_a_seed_that_only_some_files_have(tmp_path, seeding):
    write(tmp_path, CANDIDATES.format(seeding=seeding))
    assert findings(tmp_path) == [("configs/b.yaml", 1, "entropy-seed"), ("configs/c.yaml", 1, "entropy-seed")]
    assert d9mlint(tmp_path, "--fix").status == 0
    seeds = [re.findall(r"^seed: (\d+)$", path.read_text(), re.M) for path in sorted(tmp_path.glob("configs/*"))]
    assert seeds == [["7"], ["42"], ["43"], []]


def test_a_default_stands_in_where_a_file_has_no_seed(tmp_path):
    write(tmp_path, CANDIDATES.format(seeding='random.seed(settings.get("seed", 0))'))
    assert findings(tmp_path, "--strict") == []
