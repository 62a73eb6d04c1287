"""Calls of code that cannot be read: what they leave in doubt, and whether they train."""

import ast
import re
import sys
from collections.abc import Iterable
from itertools import islice

from d9mlint.analysis.doubts import UNREAD_SETTINGS, Reason, is_inert
from d9mlint.analysis.effects import Doubt, Mark
from d9mlint.analysis.interpreter import usage
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.names import SEEDING, dotted
from d9mlint.analysis.values import UNKNOWN, Arguments, Const, Data, Function, Instance, Items, Method, Thing, Value
from d9mlint.source.files import Site

UNSEEN = Data()  # What a library with no table returned.
TRAINS = re.compile(r"fit|learn|train|fit_one_cycle|fine_?tune|(run|start|do)_training|train_(model|loop)")

_ONLY_LOOK = ("builtins.", "functools.wraps", "functools.update_wrapper", "inspect.", "logging.", "typing.")
# What an unknown library does with `seed=` may be to seed everything, but not in a function that makes data.
_KEEPS_ITS_SEED = re.compile(r"^(make|load)(_|$)|sample|split|shuffle|layout|graph|Dataset$|Loader$|Sampler$|Env$")
_REPORTS = re.compile(r"(log|plot|print|show|report|track|notify|save|write)(_|$)|.*(Logger|Writer|Bar|Progress)$")
_A_NETWORK = re.compile(r"model|net|module|^self$|coder|head|backbone|generator|discriminator|critic|actor", re.I)
_DRAWS = re.compile(r"\brandom\.|\.rand\w*\(|\b(shuffle|choice|randint)\(")
_DRAWING_MODULE = re.compile(r"random|models|transforms|init|layers|augment|albumentations|\.nn$")
_MOST_CANDIDATES = 40
_EXACT_FITS = {"lifelines", "lmfit", "statsmodels"}  # Their `fit` solves an equation.
_WEIGHTS = ("parameters", "named_parameters")


def call_unlisted(vm: Machine, name: str, arguments: Arguments, site: Site) -> Value:
    """A function or class of a library that has no table."""
    top, last = name.partition(".")[0], name.rpartition(".")[2]
    is_standard, is_class = top in sys.stdlib_module_names, last[:1].isupper()
    # Something that is named for reporting, and gives nothing back to the program, has no part in its result.
    only_reports = _REPORTS.match(last) and (is_class or isinstance(site.parent, ast.Expr))
    is_unseen = not (is_standard or is_inert(name) or only_reports)
    if UNREAD_SETTINGS.fullmatch(name):
        vm.doubt(site, Reason.SETTINGS)
    if is_unseen:
        given = (key for key, value in arguments.keywords.items() if not _is_off(value))
        takes_seed = any(map(SEEDING.search, given)) and not _KEEPS_ITS_SEED.search(last)
        may_seed = takes_seed or (not is_class and bool(SEEDING.search(last)))
        if vm.modules.resolve(site.file.path, top):  # The project's own package lacks the module.
            vm.doubt(site, Reason.CODE, name, seeds=may_seed)
        else:
            vm.doubt(site, Reason.LIBRARY, top, seeds=may_seed)
    for value in arguments.values():
        if type(value) is Items:
            value.needs_set = True
    if is_class:
        return Thing(name, site, arguments)
    if name.startswith(_ONLY_LOOK):
        return UNKNOWN
    usage.hand_over(vm, arguments, site, objects=not is_standard)
    if is_unseen:
        note_layer(vm, UNSEEN, site)
    if is_unseen and TRAINS.fullmatch(last):
        vm.emit(Mark("trains-unseen", site))
    return UNSEEN if is_unseen else UNKNOWN


def call_method(vm: Machine, receiver: Value, name: str, arguments: Arguments, site: Site) -> None:
    """A method that neither the project nor a table describes."""
    if vm.now.summaries.leads:
        return
    if receiver is UNKNOWN and name in vm.methods:
        note_candidates(vm, vm.methods[name].values(), site)
    if not (name in _WEIGHTS or TRAINS.fullmatch(name)):
        return
    is_foreign = _is_foreign(vm, receiver)
    if not (is_foreign or type(receiver) is Method or (type(receiver) is Data and not receiver.kind)):
        return
    if name in _WEIGHTS:
        vm.emit(Mark("unseen-model", site, "foreign" if is_foreign else ""))
    elif not _only_sets_mode(name, arguments, site):
        if not is_foreign:
            vm.doubt(site, Reason.CODE)
        usage.hand_over(vm, arguments, site, objects=True)
        vm.emit(Mark("trains-unseen", site))


def note_candidates(vm: Machine, candidates: Iterable[Value], site: Site) -> None:
    """A call that was not traced may be of one of these methods, which nothing else has run."""
    methods = (each for each in islice(candidates, _MOST_CANDIDATES) if type(each) is Function)
    if any(method.node not in vm.reached and _mentions_draws(vm, method) for method in methods):
        vm.emit(Doubt(site, Reason.CODE, if_unseeded=True))


def note_library(vm: Machine, name: str, site: Site) -> None:
    """Any member of a library's module may be used here."""
    top = name.partition(".")[0]
    if top == "random" or (top not in sys.stdlib_module_names and vm.tables.library_of(name)):
        if _DRAWING_MODULE.search(name):
            vm.emit(Doubt(site, Reason.CODE, if_unseeded=True))
    elif not (top in sys.stdlib_module_names or is_inert(name)):
        vm.doubt(site, Reason.LIBRARY, top)


def note_layer(vm: Machine, callee: Value, site: Site) -> None:
    """A model's forward pass runs something that a library with no table made."""
    function = vm.frame.function
    if (
        function
        and ("forward" in function.name or function.name == "call")
        and not vm.now.summaries.leads
        and _is_foreign(vm, callee)
    ):
        vm.emit(Mark("unseen-model", site, "foreign"))


def _mentions_draws(vm: Machine, method: Function) -> bool:
    if method.node not in vm.mentions_draws:
        vm.mentions_draws[method.node] = bool(_DRAWS.search(Site(method.scope.file, method.node).text))
    return vm.mentions_draws[method.node]


def _is_off(value: Value) -> bool:
    return type(value) is Const and (value.value is None or value.value is False)


def _is_foreign(vm: Machine, value: Value) -> bool:
    names = [value.type] if type(value) is Thing else value.cls.foreign if type(value) is Instance else []
    tops = {name.partition(".")[0] for name in names if not is_inert(name)} - sys.stdlib_module_names - _EXACT_FITS
    return value is UNSEEN or any(vm.tables.library_of(top) is None for top in tops)


def _only_sets_mode(name: str, arguments: Arguments, site: Site) -> bool:
    """`model.train()`, as against `trainer.train()`."""
    callee = dotted(site.node.func).split(".") if isinstance(site.node, ast.Call) else []
    owner = callee[-2] if len(callee) > 1 else ""
    is_bare = len(arguments.positional) < 2 and arguments.keywords.keys() <= {"mode"}
    return name == "train" and is_bare and (not owner or bool(_A_NETWORK.search(owner)))
