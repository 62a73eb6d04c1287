"""The tables of the deep-learning libraries, checked against the installed libraries.

torchvision is not a test dependency, so its table gets the checks of form only.
"""

import ast
import importlib
import inspect
import operator
import pkgutil
import random
import re
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FOLDER = Path(__file__).parents[2] / "rules" / "libraries"
INSTALLED = ("torch", "lightning", "transformers", "peft", "accelerate", "tensorflow", "keras")
TABLES = {name: tomllib.loads((FOLDER / f"{name}.toml").read_text("utf-8")) for name in (*INSTALLED, "torchvision")}
COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

# Reached only through `tf.keras`, which keeps Keras 2's functions.
LEGACY = {"keras.backend.": "keras._tf_keras.keras.backend."}
# Gone from the installed version, and listed in a row beside the names that replaced them.
REMOVED = (
    "keras.*_generator",
    "keras.preprocessing.image.*Iterator",
    "keras.*.ImageDataGenerator.*",
    "tensorflow.contrib.*",
    "tensorflow.estimator.*",
)


def expand(text: str) -> Iterator[str]:
    if found := re.search(r"\{([^{}]*)\}", text):
        for choice in found[1].split(","):
            yield from expand(text[: found.start()] + choice + text[found.end() :])
    else:
        yield text


def names(row: dict, key: str = "names") -> list[str]:
    return [name for text in row.get(key, ()) for name in expand(text)]


def parameters(row: dict) -> ast.arguments:
    return ast.parse(f"lambda {row.get('params', '')}: 0", mode="eval").body.args


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


@cache
def installed_version(library: str) -> tuple[int, ...]:
    for distribution in TABLES[library].get("distributions", [library]):
        try:
            return numbers(metadata.version(distribution))
        except metadata.PackageNotFoundError:
            continue
    pytest.skip(f"{library} is not installed")


def current_rows(library: str) -> Iterator[dict]:
    installed_version(library)
    for row in TABLES[library]["call"]:
        bounds = re.findall(r"([a-z]*)([<>]=?)([\d.]+)", row.get("versions", ""))
        subject = (bounds[0][0] if bounds else "") or library
        if all(COMPARE[sign](installed_version(subject), numbers(bound)) for _, sign, bound in bounds):
            yield row


def rows_for(name: str, key: str) -> list[dict]:
    """The rows that match `name` in the installed version and have `key`."""
    rows = current_rows("torch" if name.startswith("?") else name.partition(".")[0])
    return [row for row in rows if key in row and any(fnmatchcase(name, n.replace("?", "[?]")) for n in names(row))]


def resolve(name: str) -> object | None:
    spellings = [name, *(name.replace(old, new) for old, new in LEGACY.items() if name.startswith(old))]
    if name.startswith("?."):
        spellings = [owner + name[1:] for owner in ("torch.Tensor", "torch.nn.Module")]
    elif name.startswith("tensorflow."):
        spellings.append(name.replace("tensorflow", "tensorflow.compat.v1", 1))
    for spelling in spellings:
        head, *rest = spelling.split(".")
        try:
            return operator.attrgetter(".".join(rest))(importlib.import_module(head))
        except AttributeError:
            try:
                return pkgutil.resolve_name(spelling)
            except (AttributeError, ImportError):
                continue
    return None


def checkable(library: str, name: str) -> bool:
    if "*" in name or name.endswith("=") or any(fnmatchcase(name, pattern) for pattern in REMOVED):
        return False
    return not name.startswith("?") or (library == "torch" and name != "?.rsample")


@pytest.mark.parametrize("library", TABLES)
def test_rows_are_well_formed(library):
    streams = {"self", "random", "numpy", *(name for table in TABLES.values() for name in table.get("streams", ()))}
    for row in TABLES[library]["call"]:
        arguments = parameters(row)
        declared = {argument.arg for argument in (*arguments.args, *arguments.kwonlyargs)}
        assert row["basis"] in ("measured", "source", "docs"), row
        assert {*row.get("seeds", ()), *row.get("mistaken-for", ()), row.get("draws", "self")} <= streams, row
        assert {*row.get("mend", ()), *row.get("sends", ()), *filter(None, [row.get("seed")])} <= declared, row
        condition = ast.parse(row.get("when", "True"), mode="eval")
        used = {node.id for node in ast.walk(condition) if isinstance(node, ast.Name)} - {
            "rank",
            "sparse",
            "type",
            "tracked",
            "self",
        }
        assert used <= declared or row["names"][0].endswith("__call__"), row
        assert ("op" in row) == ("strict" in row), row
        if row.get("strict") in ("raises", "varies"):
            assert row["why"], row
            assert len(row["remedy"]) <= 220, row
            assert not row["remedy"].endswith("."), row
        assert ("refusal" in row) == (row.get("strict") == "raises"), row


@pytest.mark.parametrize("library", INSTALLED)
def test_names_exist(library):
    listed = [name for row in current_rows(library) for name in names(row)]
    listed += [name for text in TABLES[library].get("hooks", ()) for name in expand(text)]
    assert sorted({name for name in listed if checkable(library, name) and resolve(name) is None}) == []


@pytest.mark.parametrize("library", INSTALLED)
def test_params_match_signatures(library):
    wrong = []
    for row in current_rows(library):
        ours = [argument.arg for argument in parameters(row).args]
        for name in names(row):
            target = resolve(name) if ours and checkable(library, name) else None
            if name.endswith(".__call__"):
                target = resolve(name.replace("__call__", "forward"))
            try:
                real = [p for p in inspect.signature(target).parameters.values() if p.name != "self"]
            except (TypeError, ValueError):  # Absent, or written in C.
                continue
            if any(p.kind is p.VAR_POSITIONAL for p in real[: len(ours)]):
                continue
            theirs = [p.name for p in real if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
            if ours != theirs[: len(ours)]:
                wrong.append((name, ours, theirs))
    assert wrong == []


def sample(stream: str) -> float:
    """The next number of a global stream."""
    if stream in ("random", "keras"):
        return random.random()
    if stream == "numpy":
        return np.random.random()
    if stream == "torch":
        return float(resolve("torch.rand")(()))
    return float(resolve("tensorflow.random.uniform")(()))


def seed(stream: str) -> None:
    seeders = {"numpy": "numpy.random.seed", "torch": "torch.manual_seed", "tensorflow": "tensorflow.random.set_seed"}
    resolve(seeders.get(stream, "random.seed"))(0)


@pytest.fixture(autouse=True)
def restore_global_state(monkeypatch):
    for variable in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "CUBLAS_WORKSPACE_CONFIG"):
        monkeypatch.setenv(variable, "")  # Recorded now, so that what Lightning sets is undone.
        monkeypatch.delenv(variable)
    yield
    if torch := sys.modules.get("torch"):
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "name",
    [
        "torch.manual_seed",
        "lightning.seed_everything",
        "transformers.set_seed",
        "accelerate.utils.set_seed",
        "tensorflow.random.set_seed",
        "keras.utils.set_random_seed",
    ],
)
def test_seed_calls_fix_their_streams(name):
    streams = sorted({stream for row in rows_for(name, "seeds") for stream in row["seeds"]} - {"torch.cuda"})
    assert streams
    runs = []
    for value in (1, 1, 2):
        resolve(name)(value)
        runs.append([sample(stream) for stream in streams])
    assert runs[0] == runs[1]
    assert all(first != other for first, other in zip(runs[0], runs[2], strict=True))


def test_lightning_without_a_seed_is_fixed():
    assert any("seed" not in row for row in rows_for("lightning.seed_everything", "seeds"))
    assert resolve("lightning.seed_everything")() == 0


def tiny_bert():
    return resolve("transformers.BertConfig")(
        vocab_size=8, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
    )


def ones(*shape):
    return resolve("torch.ones")(shape)


DRAWS = {
    "torch.randn": lambda f: f(3),
    "torch.randperm": lambda f: f(9),
    "torch.nn.init.kaiming_uniform_": lambda f: f(ones(3, 3)),
    "?.normal_": lambda f: f(ones(3)),
    "torch.nn.Linear": lambda f: f(2, 2),
    "torch.nn.LSTM": lambda f: f(2, 2),
    "torch.nn.functional.dropout": lambda f: f(ones(9)),
    "torch.utils.data.random_split": lambda f: f(range(9), [4, 5]),
    "transformers.BertModel": lambda f: f(tiny_bert()),
    "transformers.AutoModel.from_config": lambda f: f(tiny_bert()),
    "tensorflow.random.normal": lambda f: f((3,)),
    "tensorflow.image.random_brightness": lambda f: f(np.ones((2, 2, 3), "float32"), 0.1),
    "tensorflow.nn.dropout": lambda f: f(np.ones(9, "float32"), 0.5),
    "tensorflow.data.Dataset.shuffle": lambda f: f(resolve("tensorflow.data.Dataset").range(9), 9),
    "keras.layers.Dense": lambda f: f(2),
    "keras.layers.Embedding": lambda f: f(2, 2),
    "keras.layers.Dropout": lambda f: f(0.5),
    "keras.layers.RandomFlip": lambda f: f(),
    "keras.initializers.HeNormal": lambda f: f(),
    "keras.random.SeedGenerator": lambda f: f(),
    "keras.backend.random_normal": lambda f: f((3,)),
    "keras.utils.timeseries_dataset_from_array": lambda f: f(np.arange(9), None, 2, shuffle=True),
}
DRAWS_AT_USE = {
    "torch.nn.Dropout": (lambda f: f(0.5), lambda layer: layer(ones(9))),
    "torch.nn.LazyLinear": (lambda f: f(2), lambda layer: layer(ones(9))),
    "torch.utils.data.RandomSampler": (lambda f: f(range(9)), list),
    "torch.utils.data.DataLoader": (lambda f: f(range(9), shuffle=True), list),
}


def moves(stream: str, action) -> bool:
    seed(stream)
    untouched = sample(stream)
    seed(stream)
    action()
    return sample(stream) != untouched


@pytest.mark.parametrize("name", DRAWS)
def test_draws_move_their_stream(name):
    row = rows_for(name, "draws")[0]
    function = resolve(name)
    assert "at" not in row
    assert moves(row["draws"], lambda: DRAWS[name](function))


@pytest.mark.parametrize("name", DRAWS_AT_USE)
def test_deferred_draws_wait_for_use(name):
    (row,) = rows_for(name, "draws")
    make, use = DRAWS_AT_USE[name]
    assert row["at"] == "use"
    assert not moves(row["draws"], lambda: make(resolve(name)))
    assert moves(row["draws"], lambda: use(make(resolve(name))))


def test_keras_layers_without_a_random_initializer_do_not_draw():
    (row,) = rows_for("keras.layers.Dense", "draws")
    dense, seeded = resolve("keras.layers.Dense"), resolve("keras.initializers.HeNormal")(1)
    assert not moves(row["draws"], lambda: dense(2, kernel_initializer="zeros").build((1, 2)))
    assert not moves(row["draws"], lambda: dense(2, kernel_initializer=seeded).build((1, 2)))


def test_a_new_task_head_and_a_new_adapter_are_drawn(tmp_path):
    name = "transformers.AutoModelForSequenceClassification.from_pretrained"
    (head,), (adapter,) = rows_for(name, "draws"), rows_for("peft.get_peft_model", "draws")
    base = resolve("transformers.BertModel")(tiny_bert())
    base.save_pretrained(tmp_path)
    config = resolve("peft.LoraConfig")(r=2, target_modules=["query"])
    assert moves(head["draws"], lambda: resolve(name)(tmp_path))
    assert moves(adapter["draws"], lambda: resolve("peft.get_peft_model")(base, config))


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("deterministic", [None, True, False, "warn"])
def test_lightning_sets_the_mode_as_the_rows_say(deterministic, before):
    torch = pytest.importorskip("torch")
    expected = "on" if before else "off"
    for row in rows_for("lightning.Trainer", "sets"):
        if eval(row["when"], {"deterministic": deterministic, "benchmark": None}):
            expected = row["sets"].get("torch.mode", expected)
    torch.use_deterministic_algorithms(before)
    resolve("lightning.Trainer")(accelerator="cpu", deterministic=deterministic, logger=False)
    assert ("off", "warn", "on")[torch.get_deterministic_debug_mode()] == expected


REFUSED_ON_CPU = {
    "torch.nn.functional.max_unpool1d": lambda f: f(ones(1, 1, 2), ones(1, 1, 2).long(), 2),
    "torch.nn.functional.max_unpool2d": lambda f: f(ones(1, 1, 2, 2), ones(1, 1, 2, 2).long(), 2),
    "torch.nn.functional.max_unpool3d": lambda f: f(ones(1, 1, 2, 2, 2), ones(1, 1, 2, 2, 2).long(), 2),
    "?.put_": lambda f: f(ones(3), ones(2).long(), ones(2)),
}


@pytest.mark.parametrize("name", REFUSED_ON_CPU)
def test_torch_refusals_hold_their_fragment(name):
    (row,) = [row for row in rows_for(name, "refusal") if row.get("device") == "any"]
    resolve("torch.use_deterministic_algorithms")(True)
    with pytest.raises(RuntimeError, match="|".join(map(re.escape, row["refusal"]))):
        REFUSED_ON_CPU[name](resolve(name))
