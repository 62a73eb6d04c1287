"""A library's public callables, and which of them could draw."""

import importlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tools.derive.subjects import NEVER, Subject

SEED = re.compile(r"(\w+_)?seed|random_state|rng|generator|random_generator|np_random")
USES = ("fit_resample", "fit", "split", "forward", "__call__", "__iter__", "__getitem__")
# The library calls these itself as an object is made or used, so what they draw counts as the class's draw.
_HOOKS = re.compile(
    r"_.*|reset_(\w+_)?parameters|\w*init\w*|randomize\w*|get_params_\w+|make_params|apply\w*|inverse\w*|set_random_\w+"
    r"|(partial_)?fit\w*|transform|forward\w*|generate_parameters|\w+_step|on_\w+|setup"
)
_RANDOM = re.compile(
    r"(?i)(\w*_)?(rand[a-z]*|rng|seed|shuffle|choices?|permutation|dropout\w*|bernoulli|multinomial|rvs|r?sample)(_\w*)?"
    r"|\w*(uniform|normal)_|R"
)
_FETCHES = re.compile(r"\w*(download|_from_url|_pretrained|urlopen|urlretrieve)\w*")
_DEEPEST = 4


@dataclass(eq=False)
class Public:
    target: Any
    names: list[str]
    owner: "Public | None" = None  # For a method, its class.

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        found = parameters_of(self.target)
        return {name: p for index, (name, p) in enumerate(found.items()) if index or name not in ("self", "cls")}

    @property
    def seeds(self) -> list[str]:
        """The parameters that take a seed or a generator. To a GAN or a data set, `generator` means something else."""
        names = [name for name, p in self.parameters.items() if SEED.fullmatch(name) and _takes_seed(p)]
        return sorted(names, key=lambda name: (name not in ("seed", "random_state", "rng"), name.count("_")))


def parameters_of(target: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(target).parameters)
    except (TypeError, ValueError):
        return {}


def public_callables(subject: Subject) -> list[Public]:
    found: dict[int, Public] = {}
    for path, module in _modules(subject):
        for name, target in _members(subject, path, module):
            if callable(target) and belongs(target, subject.module):
                is_shown = hasattr(module, "__path__") or name in getattr(module, "__all__", ())
                if is_shown or getattr(target, "__module__", None) == module.__name__:
                    found.setdefault(id(target), Public(target, [])).names.append(f"{path}.{name}")
    methods = [method for public in found.values() for method in _methods(subject, public)]
    return [*found.values(), *methods]


def belongs(target: Any, package: str) -> bool:
    module = getattr(target, "__module__", None) or type(getattr(target, "__self__", None)).__module__
    return isinstance(module, str) and module.partition(".")[0] == package


def is_suspect(public: Public, package: str) -> bool:
    """Only these are run: it takes a seed, has weights, or its code or what that calls has a word of chance."""
    target = public.target
    if public.seeds or is_layer(target):
        return True
    if functions := list(_functions_of(target, package)):
        return any(_mentions_chance(function, package, _DEEPEST) for function in functions)
    summary = str(getattr(target, "__doc__", ""))[:400]
    return bool(re.search(r"(?i)\b(random\w*|generator=|draws?)", summary))


def fetches(public: Public, package: str) -> bool:
    """Whether it gets weights or data, with no option to do without."""
    if any(re.search("pretrained|download|weights$", name) for name in public.parameters):
        return False
    target = getattr(public.target, "__init__", None) if inspect.isclass(public.target) else public.target
    return any(_FETCHES.fullmatch(word) for f in _functions_of(target, package) for word in _words(f.__code__))


def family(public: Public) -> int:
    """A method that classes share, or the factories of one kind of model. Only two of a family are run."""
    if public.owner:
        return id(unwrapped(public.target))
    return id(
        sys.modules[public.target.__module__]
        if "pretrained" in public.parameters and inspect.isfunction(public.target)
        else public
    )


def is_layer(target: Any) -> bool:
    bases = target.__mro__ if inspect.isclass(target) else ()
    return any((base.__module__.partition(".")[0], base.__name__) in _LAYERS for base in bases)


_LAYERS = {("torch", "Module"), ("keras", "Layer")}


def _takes_seed(parameter: inspect.Parameter) -> bool:
    if isinstance(parameter.default, bool) or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
        return False
    written = str(parameter.annotation)
    is_generator = re.search(r"(torch|_C|random|_generator)\.Generator", written) or parameter.default is None
    return parameter.name != "generator" or (bool(is_generator) and not re.search("Callable|Module", written))


def _is_skipped(subject: Subject, name: str) -> bool:
    inside = name.partition(".")[2]
    if any(name == shown or name.rpartition(".")[0] == shown for _, shown in subject.extras):
        return False
    is_private = any(part.startswith("_") for part in inside.split("."))
    return bool(is_private or re.search(NEVER, name) or (subject.skip and re.match(rf"({subject.skip})(\.|$)", inside)))


def _modules(subject: Subject) -> Iterator[tuple[str, ModuleType]]:
    """Breadth first. One that another package has imported is met under that name too."""
    roots = ((subject.module, subject.module), *subject.extras)
    pending = [(shown, importlib.import_module(real), True) for real, shown in roots]
    entered: set[tuple[int, bool]] = set()
    for path, module, is_own_name in pending:
        yield path, module
        if not (hasattr(module, "__path__") and (is_own_name or path.count(".") == 1)):
            continue
        if (key := (id(module), is_own_name)) in entered:
            continue
        entered.add(key)
        children = {name: value for name, value in vars(module).items() if _is_public_module(value, name, subject)}
        for found in pkgutil.iter_modules(list(module.__path__)):
            if found.name not in children and not _is_skipped(subject, f"{path}.{found.name}"):
                with suppress(Exception):  # It needs a package that is not installed.
                    children[found.name] = importlib.import_module(f"{module.__name__}.{found.name}")
        for name, child in sorted(children.items()):
            if not _is_skipped(subject, f"{path}.{name}"):
                is_own = is_own_name and _plain(child.__name__) == f"{_plain(module.__name__)}.{name}"
                pending.append((f"{path}.{name}", child, is_own))


def _is_public_module(value: Any, name: str, subject: Subject) -> bool:
    if not isinstance(value, ModuleType) or not vars(value).get("__name__", "").startswith(f"{subject.module}."):
        return False
    real = vars(value)["__name__"]  # A lazy module may refuse to be asked.
    return real.endswith(f".{name}") and not _is_skipped(subject, _plain(real))


def _plain(name: str) -> str:
    return name.replace("._api.v2", "")


def _members(subject: Subject, path: str, module: ModuleType) -> Iterator[tuple[str, Any]]:
    lazy = vars(module).get("_class_to_module", {})  # Hugging Face's modules import each name when it is asked for.
    for name in sorted({*dir(module), *vars(module).get("__all__", ())}):
        if not _is_skipped(subject, f"{path}.{name}") and not _is_skipped(subject, f"{path}.{lazy.get(name, name)}"):
            with suppress(Exception):
                yield name, getattr(module, name)


def _methods(subject: Subject, public: Public) -> Iterator[Public]:
    is_instance = not inspect.isroutine(public.target) and belongs(type(public.target), subject.module)
    if not (inspect.isclass(public.target) or is_instance):
        return
    for name in dir(public.target):
        if not (_HOOKS.fullmatch(name) or name in USES or re.search(NEVER, f".{name}")):
            with suppress(Exception):
                method = getattr(public.target, name)
                if inspect.isroutine(method) and belongs(method, subject.module):
                    yield Public(method, [f"{owner}.{name}" for owner in public.names], public)


def _functions_of(target: Any, package: str) -> Iterator[FunctionType]:
    if inspect.isroutine(target) and not inspect.isclass(target):
        parts = [target]
    else:
        bases = (target if inspect.isclass(target) else type(target)).__mro__
        parts = [value for base in bases if belongs(base, package) for value in vars(base).values()]
    for part in parts:
        if isinstance(function := unwrapped(part), FunctionType):
            yield function


def unwrapped(target: Any) -> Any:
    with suppress(Exception):
        target = getattr(target, "__func__", target)
        return inspect.unwrap(target) if inspect.isroutine(target) else target
    return target


@cache
def _mentions_chance(function: FunctionType, package: str, depth: int) -> bool:
    words = _words(function.__code__)
    if any(map(_RANDOM.fullmatch, words)):
        return True
    named = [function.__globals__.get(word) for word in words] if depth else []
    named += [vars(module).get(word) for module in named if isinstance(module, ModuleType) for word in words]
    callees = [callee for callee in named if isinstance(callee, type | FunctionType)]
    if any(map(is_layer, callees)):
        return True
    starts = (c.__init__ if isinstance(c, type) else c for c in callees if belongs(c, package))  # type: ignore[misc]
    return any(_mentions_chance(f, package, depth - 1) for start in starts for f in _functions_of(start, package))


@cache
def _words(code: CodeType) -> frozenset[str]:
    inner = (_words(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*inner)
