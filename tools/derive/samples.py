"""Made-up arguments for a callable, chosen by each parameter's name and annotation."""

import ast
import inspect
import itertools
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np

from tools.derive.callables import SEED
from tools.derive.subjects import Subject

Recipe = dict[
    str, str
]  # Code for each argument. Each run evaluates it afresh, since a call may change what it is given.

SMALL = (60, 4)
LARGE = ((250, 4), (20, 50), (600, 520), (10_050, 3))  # Where libraries switch to randomised solvers, or subsample.
_ATTEMPTS = 14
_IMAGES = ["array(2, 3, 16, 16)", "array(3, 16, 16)", "array(2, 16, 16, 3)", "array(1, 8, 8, 8)", "pixels()"]
_ARRAYS = ["table()", *_IMAGES, "array(8, 8)", "array(2, 8, 8)", "array(8)", "array(2, 8, 8, 8)"]
_BY_LIBRARY = {
    "albumentations": {"transforms": ["[lib.HorizontalFlip(), lib.VerticalFlip()]"], "im(g|age)": ["pixels()"]},
    "datasets": {"dataset": ["rows()"], "datasets|dsets": ["[rows(), rows()]"], "self": ["rows()", "rows(True)"]},
    "gensim": {"corpus": ["[[(0, 2), (1, 1)], [(1, 3), (2, 1)]]"], "sentences": ["[['a', 'b']] * 9"]},
    "monai": {
        "keys|\\w+_key": ["'image'"],
        "data": ["{'image': array(1, 8, 8, 8), 'label': array(1, 8, 8, 8).round()}", "[array(1, 8, 8)] * 4"],
        "img|image": ["array(1, 8, 8, 8)", "array(1, 16, 16)"],
        "(roi|spatial|patch)_size": ["(4, 4, 4)", "(4, 4)"],
        "spatial_dims": ["2", "3"],
    },
    "networkx": {
        "G\\d?|H|graph": ["graph()", "graph().to_directed()"],
        "n|n\\d|N": ["12"],
        "p|q|p_in|p_out": ["0.4"],
        "l": ["2"],
        "distribution": ["[1, 2, 3]"],
        "m|k|d|m\\d": ["2", "4"],
        "\\w*sequence|w|sizes": ["[2, 2, 3, 3, 2, 2]"],
    },
    "pandas": {"self": ["lib.DataFrame(table())", "lib.Series(array(9))", "lib.Series(array(9)).groupby(labels(9))"]},
    "polars": {"self": ["lib.DataFrame(table())", "lib.Series(table()[:, 0])"]},
    "scipy": {"A|B|M": ["symmetric()"], "data|samples?": ["(array(20), array(20))", "table()"], "x|y": ["array(20)"]},
    "torch_geometric": {"data": ["lib_graph()"], "x|pos|z": ["array(8, 8)"], "batch": ["labels(8) * 0"]},
}  # fmt: skip
_BY_NAME = {
    "(random_)?generator|rng|np_random|random_state": ["np.random.default_rng(7)", "load('torch').Generator()", "7"],
    "seed": ["7", "(7, 7)"],
    "X|X_\\w+|obs": ["table()"],
    "y|labels?|targets?|groups|y_true": ["labels()", "labels(2)", "array(2, 3, 16, 16)"],
    "\\w*edge_index": ["edges()"],
    "(base_)?estimator|classifier": [
        "load('sklearn.linear_model').LogisticRegression()",
        "load('sklearn.linear_model').Ridge()",
    ],
    "env": ["load('gymnasium').make('CartPole-v1')", "load('gymnasium').make('Pendulum-v1')"],
    "\\w*space": ["load('gymnasium').spaces.Box(0, 1, (3,))", "load('gymnasium').spaces.Discrete(9)"],
    "policy": ["'MlpPolicy'"],
    "model|module|encoder|nn|net|layer": ["load('torch').nn.Linear(8, 8)"],
    "transforms": ["[abs, lambda x: x * 2]"],
    "dataset|data_source|indices|population": ["list(range(24))"],
    "func|fun|f|fn|objective|statistic": ["lambda x, *rest: (np.asarray(x) ** 2).sum()"],
    "bounds": ["[(-1, 1), (-1, 1)]"],
    "x0|mean|v0": ["array(2)", "0.5", "array(20)"],
    "p|q|prob\\w*|rate|\\w+_(rate|prob|ratio)|factor": ["0.5", "(0.2, 0.8)"],
    "alpha|beta|scale|sigma|std\\w*|frac\\w*|noise": ["0.5", "(0.2, 0.8)"],
    "low|lower|minval|a_min|min\\w*": ["0", "0.1"],
    "\\w*shape": ["(8, 8)", "(8,)", "8"],
    "kernel_size|ksize": ["3", "(3, 3)"],
    "\\w*heads|n_components|n_clusters|k|d|num_layers|stride": ["2", "1"],
    "size|\\w+_size": ["8", "(8, 8)"],
    "x|inputs?|inpts?|im(g|age)s?|tensor|value|a|data|preds|logits|arrays?|weights?|sample|src": _ARRAYS,
}  # fmt: skip
_BY_TYPE = {
    "Tensor|ndarray|[aA]rray": _ARRAYS,
    "bool": ["True", "False"],
    "(?i:tuple|list|sequence).*int": ["(8, 8)", "8", "(8, 8, 8)"],
    "(?i:tuple|list|sequence).*float": ["(0.2, 0.8)", "0.5"],
    "int": ["8", "2", "32"],
    "float": ["0.5", "2.0"],
    "Module": _BY_NAME["model|module|encoder|nn|net|layer"],
    "str": ["'a'"],
}
_QUICK = {"max_iter": "3", "maxiter": "3", "n_estimators": "3", "n_resamples": "20", "n_permutations": "3"}
_ANYTHING = ["8", "0.5", "2", "array(8, 8)", "(2, 4)", "array(8)"]
_RATES = re.compile(r"p|\w*(prob|drop|noise|jitter)\w*")
# These fetch, start processes or only change what is shown or returned.
_NOT_VARIED = re.compile(
    r"verbose|warm_start|lazy|copy\w*|inplace|return_\w+|\w*(pretrained|download|progress|workers|jobs|cache)\w*"
)


def recipes(subject: Subject, parameters: Mapping[str, inspect.Parameter]) -> Iterator[Recipe]:
    """Ways to fill the required parameters, the likeliest first. `*` names the arguments for a `*args`."""
    required = [p for p in parameters.values() if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    choices = {"*" if p.kind is p.VAR_POSITIONAL else p.name: candidates(subject, p) for p in required}
    offline = {name: "False" for name in parameters if re.fullmatch(r"(\w+_)?(pretrained|download)", name)}
    offline |= {name: "None" for name in parameters if name == "weights_backbone"}
    offline |= {name: code for name, code in _QUICK.items() if name in parameters}
    longest, chance = max(map(len, choices.values()), default=1), random.Random(0)
    in_step = (tuple(codes[min(index, len(codes) - 1)] for codes in choices.values()) for index in range(longest))
    mixed = (tuple(map(chance.choice, choices.values())) for _ in range(_ATTEMPTS))
    for codes in itertools.islice(dict.fromkeys((*in_step, *mixed)), _ATTEMPTS):
        yield dict(zip(choices, codes, strict=True)) | offline
    unset = [
        name
        for name, p in parameters.items()
        if p.default is None and named(subject, name) and not SEED.fullmatch(name)
    ]
    for names in (*([name] for name in unset[:3]), unset) if unset else ():  # One of several may be required.
        extra = {name: named(subject, name)[0] for name in names}
        yield {name: codes[0] for name, codes in choices.items()} | extra | offline


def candidates(subject: Subject, parameter: inspect.Parameter) -> list[str]:
    if parameter.kind is parameter.VAR_POSITIONAL:
        if codes := named(subject, parameter.name):
            return [f"({code},)" for code in codes]
        return ["()", "(0.5,)", "(2, 3)", "(2, 3, 4)", "(9, 0.5)", "(2, 3, 4, 5)", *(f"({code},)" for code in _ARRAYS)]
    written = "" if parameter.annotation is parameter.empty else str(parameter.annotation)
    by_type = next((codes for pattern, codes in _BY_TYPE.items() if re.search(rf"\b({pattern})\b", written)), [])
    return list(dict.fromkeys((*named(subject, parameter.name), *_literals(written), *by_type))) or _ANYTHING


def named(subject: Subject, name: str) -> list[str]:
    pairs = (*_BY_LIBRARY.get(subject.module, {}).items(), *_BY_NAME.items())
    return next((codes for pattern, codes in pairs if re.fullmatch(pattern, name)), [])


def variations(subject: Subject, target: Any, parameter: inspect.Parameter) -> list[str]:
    """Other values of an option, which may decide whether the call draws."""
    name, default = parameter.name, parameter.default
    if default is parameter.empty or _NOT_VARIED.fullmatch(name):
        return []
    if isinstance(default, bool):
        return [repr(not default)]
    constraints = getattr(target, "_parameter_constraints", {}).get(name, ())  # scikit-learn lists its choices.
    choices = sorted(repr(choice) for rule in constraints for choice in getattr(rule, "options", ()))
    if choices := choices or _literals(str(parameter.annotation)):
        return [choice for choice in choices if choice != repr(default)]
    if _RATES.fullmatch(name) and (default is None or isinstance(default, int | float)):
        return [repr(rate) for rate in ((0.0, 0.5, 1.0) if default else (0.5,)) if rate != default]
    return named(subject, name)[:1] if default is None else []


def build(subject: Subject, recipe: Recipe, shape: tuple[int, int]) -> dict[str, Any]:
    names = {"np": np, "load": import_module, "lib": import_module(subject.module)}
    makers = _Makers(subject, shape)
    names |= {name: getattr(makers, name) for name in dir(makers) if not name.startswith("_")}
    return {name: eval(code, names) for name, code in recipe.items()}


def _literals(annotation: str) -> list[str]:
    with suppress(SyntaxError, ValueError):
        if found := re.search(r"Literal(\[.*?\])", annotation):
            return [repr(value) for value in ast.literal_eval(found[1])]
    return []


class _Makers:
    """The functions that a recipe may call."""

    def __init__(self, subject: Subject, shape: tuple[int, int]) -> None:
        self._arrays, self._shape, self._chance = subject.arrays, shape, np.random.default_rng(0)

    def array(self, *shape: int) -> Any:
        return self._convert(self._chance.random(shape, "float64" if self._arrays == "numpy" else "float32"))

    def table(self) -> Any:
        return self.array(*self._shape)

    def labels(self, count: int = 0) -> Any:
        return self._convert((np.arange(count or self._shape[0]) % 3 == 0).astype("int64"))

    def pixels(self) -> Any:
        values = self._chance.integers(0, 255, (32, 32, 3), "uint8")
        return import_module("PIL.Image").fromarray(values) if self._arrays == "torch" else values

    def symmetric(self) -> Any:
        half = self.array(20, 20)
        return half @ half.T

    def edges(self) -> Any:
        ring = np.arange(8)
        return self._convert(np.block([[ring, np.roll(ring, 1)], [np.roll(ring, 1), ring]]))

    def graph(self) -> Any:
        return import_module("networkx").connected_watts_strogatz_graph(14, 4, 0.4, seed=0)

    def lib_graph(self) -> Any:
        parts = {"x": self.array(8, 8), "pos": self.array(8, 3), "y": self.labels(8), "edge_index": self.edges()}
        return import_module("torch_geometric.data").Data(**parts)

    def rows(self, streamed: bool = False) -> Any:
        rows = import_module("datasets").Dataset.from_dict({"a": list(range(24))})
        return rows.to_iterable_dataset() if streamed else rows

    def _convert(self, values: Any) -> Any:
        if self._arrays == "numpy":
            return values
        module = import_module(self._arrays)
        return module.from_numpy(values) if self._arrays == "torch" else module.constant(values)
