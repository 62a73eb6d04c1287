"""Parsers that fill classes from a command line or a file: `HfArgumentParser`, `LightningCLI` and their kin."""

import re

from d9mlint.analysis.doubts import Reason
from d9mlint.analysis.effects import Gate, Mark
from d9mlint.analysis.interpreter import calls, imports, mappings, ops, sequences
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.models import options
from d9mlint.analysis.models.registry import Invocation, model
from d9mlint.analysis.settings import candidates, loaders, paths, targets
from d9mlint.analysis.settings.nodes import Converter, Node
from d9mlint.analysis.values import (
    ABSENT,
    BASE,
    NONE,
    NOTHING,
    UNKNOWN,
    Arguments,
    Class,
    Const,
    Instance,
    Items,
    Option,
    Ref,
    Spelling,
    Thing,
    Value,
    is_none,
    join,
    present,
    spread,
    text_of,
)
from d9mlint.source.files import Site

_PARSERS = ("transformers.HfArgumentParser", "transformers.hf_argparser.HfArgumentParser", "trl.TrlParser")
_METHODS = ("parse_args_into_dataclasses", "parse_args_and_config", "parse_dict", "parse_json_file", "parse_yaml_file")
_TRAINING_KEYS = ("output_dir", "learning_rate", "num_train_epochs", "per_device_train_batch_size", "seed", "bf16")
_LIGHTNING_KEYS = ("model", "data", "trainer", "seed_everything", "fit", "optimizer", "lr_scheduler", "ckpt_path")
_TRAINING_SEED = 42
_GET_CONFIG = re.compile(r"^def get_config\(", re.MULTILINE)
_MOST_MODULES = 16


@model(*_PARSERS)
def _parser(call: Invocation) -> Value:
    return Thing(_PARSERS[0], call.site, call.arguments)


@model(*(f"{parser}.{method}" for parser in _PARSERS for method in _METHODS))
def _parse(call: Invocation) -> Value:
    vm, method = call.vm, call.name.rpartition(".")[2]
    given = call.receiver.arguments.first if type(call.receiver) is Thing else UNKNOWN
    classes = given.exact if type(given) is Items else (given,)
    if not classes:
        return UNKNOWN
    words = [*_TRAINING_KEYS, *(name for cls in classes if type(cls) is Class for name in cls.fields)]
    settings: Value = call.arguments.first if method == "parse_dict" else NONE
    if method.endswith("_file"):
        path = call.arguments.first
        path = paths.of_option("config", is_optional=True) if paths.spellings(path) == [Spelling("*")] else path
        settings = loaders.load(vm, path, ("json",) if "json" in method else loaders.YAML, call.site, words)
    elif method == "parse_args_and_config":
        settings = _optional_file(vm, call.site, words)
    made = [
        vm.for_each(cls, lambda one: _filled(vm, one, sequences.as_mapping(settings), call.site)) for cls in classes
    ]
    has_rest = getattr(call.arguments.keywords.get("return_remaining_strings"), "value", False)
    return Items.of("tuple", [*made, *[UNKNOWN] * bool(has_rest)])


def _optional_file(vm: Machine, site: Site, words: list[str] | tuple[str, ...]) -> Value:
    """What `--config` may be given. A project that holds no such file is run without one."""
    files = [] if vm.now.summaries.leads else candidates.chosen(vm, Spelling("*"), ("yaml",), site, words)
    nodes = [Node(file, file.root) for file in files if not file.root.value.keys().isdisjoint(words)]
    return Converter(vm, site, mappings.Origin(is_soft=True)).value(nodes) if nodes else NONE


def _filled(vm: Machine, cls: Value, settings: Items, site: Site) -> Value:
    """An object of a dataclass, whose fields are options. A library's class, or its part, takes all the keys."""
    is_open, entries = mappings.is_open(settings), {str(key): value for key, value in settings.entries.items()}
    if type(cls) is Ref:
        return _of_library(vm, cls.name, entries, is_open, site)
    if type(cls) is not Class:
        return UNKNOWN
    defaults = {} if is_open else options.field_defaults(cls)
    given = {name: present(entries.get(name, ABSENT), defaults.get(name, ABSENT)) for name in cls.fields}
    made = calls.call(vm, cls, Arguments([], {k: v for k, v in given.items() if v is not ABSENT}, is_open), site)
    if type(made) is Instance and (name := next((base for base in cls.foreign if base != "?"), "")):
        own = {key: value for key, value in made.slots.items() if key in cls.fields}
        if type(base := _of_library(vm, name, entries | own, is_open, site)) is Thing:
            base.receiver = made
            made.slots.update(base.slots | made.slots | {BASE: base})
    return made


def _of_library(vm: Machine, name: str, entries: dict[str, Value], is_open: bool, site: Site) -> Value:
    made = ops.call(vm, Ref(name), Arguments([], entries, is_open), site)
    if type(made) is Thing:
        made.slots.update({key: value for key, value in entries.items() if ABSENT not in spread(value)})
        made.slots.pop("seed", None)
        if not is_open and name.endswith(("TrainingArguments", "Config")) and not name.endswith("ModelConfig"):
            default = Const(_TRAINING_SEED, None, True, Option("seed", site))
            made.slots["seed"] = present(entries.get("seed", ABSENT), NOTHING if "seed" in entries else default)
    return made


@model("ml_collections.config_flags.DEFINE_config_file", "ml_collections.config_flags.config_flags.DEFINE_config_file")
def _define_config_file(call: Invocation) -> Value:
    """The flag holds what `get_config` returns, in its default file or else in any that has one."""
    vm, site, default = call.vm, call.site, text_of(call.arguments.get(1, "default")) or ""
    found = [file.path for file in vm.modules.matching(_GET_CONFIG)]
    found = [path for path in found if path.as_posix().endswith(default.partition(":")[0].lstrip("./"))]
    if not 0 < len(found) <= _MOST_MODULES:
        vm.doubt(site, Reason.SETTINGS, default)
    getters = [imports.member(vm, imports.load(vm, path, site), "get_config", site) for path in found[:_MOST_MODULES]]
    settings = calls.call(vm, join(getters or [UNKNOWN]), Arguments(), site)
    for mapping in filter(None, map(mappings.mapping_of, spread(settings))):
        loaders.soften(vm, mapping)
    vm.heap.store(vm.flags, text_of(call.arguments.get(0, "name")), settings)
    holder = Instance(Class())
    holder.slots["value"] = settings
    return holder


@model("lightning.cli.LightningCLI", "lightning.utilities.cli.LightningCLI")
def _lightning_cli(call: Invocation) -> Value:
    vm, given, site = call.vm, call.arguments, call.site
    own = given.keywords.get("args", NONE)
    settings = own if mappings.mapping_of(own) else _optional_file(vm, site, _LIGHTNING_KEYS)
    settings = loaders.merged(vm, [settings, mappings.attribute(settings, "fit") or NONE], site)
    _seed(vm, settings, given, site)
    cli = Thing(call.name, site)
    for attribute, key, position in (("model", "model", 0), ("datamodule", "data", 1)):
        cls = given.get(position, f"{attribute}_class") or NONE
        cli.slots[attribute] = _component(vm, cls, mappings.attribute(settings, key) or NONE, site)
    if cli.slots["model"] is UNKNOWN:
        vm.doubt(site, Reason.CODE)
    trainer = loaders.merged(
        vm, [given.keywords.get("trainer_defaults", NONE), mappings.attribute(settings, "trainer") or NONE], site
    )
    cli.slots["trainer"] = _component(
        vm, given.keywords.get("trainer_class") or vm.ref("lightning.Trainer"), trainer, site
    )
    if getattr(given.keywords.get("run"), "value", True):
        calls.call_method(
            vm, cli.slots["trainer"], "fit", Arguments([cli.slots["model"], cli.slots["datamodule"]]), site
        )
    return cli


@model("lightning.Trainer.add_argparse_args")
def _add_trainer_options(call: Invocation) -> Value:
    return call.arguments.first


@model("lightning.Trainer.from_argparse_args")
def _trainer_from_options(call: Invocation) -> Value:
    """Its options include `--gpus`."""
    given = call.arguments
    own = mappings.view_of(given.first) if type(given.first) is Instance else given.first
    entries = {str(key): value for key, value in sequences.as_mapping(own).entries.items()}
    call.vm.emit(Mark("gpu", call.site, "torch"))
    arguments = Arguments([], entries | given.keywords, given.open)
    return calls.call(call.vm, call.vm.ref("lightning.Trainer"), arguments, call.site)


@model("lightning.LightningModule.save_hyperparameters", "lightning.LightningDataModule.save_hyperparameters")
def _save_hyperparameters(call: Invocation) -> Value:
    """`self.hparams` holds the constructor's arguments, or the one mapping that is passed."""
    vm, function = call.vm, call.vm.frame.function
    names = function.parameters if function else []
    if names and type(owner := vm.frame.scope.slots.get(names[0])) is Instance:
        saved = mappings.mapping_of(call.arguments.first)
        if saved is None:
            saved = Items("dict")
            saved.slots.update({(name,): vm.frame.scope.slots.get(name, UNKNOWN) for name in names[1:]})
        vm.heap.store(owner, "hparams", saved)
    return NONE


def _seed(vm: Machine, settings: Value, given: Arguments, site: Site) -> None:
    """True asks for Lightning's own choice of a seed, and False for none."""
    default = given.keywords.get("seed_everything_default", UNKNOWN if given.open else Const(True))
    mapping = sequences.as_mapping(settings)
    seeds = spread(present(mapping.entries.get("seed_everything", ABSENT), default))
    if off := next((seed for seed in seeds if type(seed) is Const and seed.value is False), None):
        vm.emit(Gate(site, Const(None, off.site), skips_seeding=True))
        return
    seed = join(NONE if is_none(seed) or getattr(seed, "value", 0) is True else seed for seed in seeds)
    calls.call(vm, vm.ref("lightning.seed_everything"), Arguments([seed]), site)


def _component(vm: Machine, cls: Value, settings: Value, site: Site) -> Value:
    if mappings.attribute(settings, "class_path") or (is_none(cls) and not is_none(settings)):
        return targets.build(vm, settings, Arguments(), site)
    if is_none(cls):
        return UNKNOWN
    keywords = targets.keywords_of(vm, settings, site)
    return calls.call(vm, cls, Arguments([], keywords), site)
