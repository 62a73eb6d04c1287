"""The whole analysis: a run for each entry point, and one for the code that none of them reaches."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from d9mlint.analysis.effects import Arm, Effects, Scoped, Seed, Spawn, flatten
from d9mlint.analysis.entries import Entry, find_entries
from d9mlint.analysis.flow import PROCESSES, Trace, is_fixed, trace
from d9mlint.analysis.interpreter import attributes, calls, imports, usage
from d9mlint.analysis.interpreter.machine import Frame, Machine, Situation, Summaries
from d9mlint.analysis.leads import Leads, lead_names
from d9mlint.analysis.models import (  # noqa: F401  They self-register.
    agents,
    compilers,
    estimators,
    frames,
    iterables,
    language,
    memory,
    options,
    seeders,
    workers,
)
from d9mlint.analysis.modules import Modules
from d9mlint.analysis.names import SEED
from d9mlint.analysis.settings import hydra, parsers  # noqa: F401  So do these.
from d9mlint.analysis.values import (
    Arguments,
    Class,
    Const,
    Function,
    Instance,
    Items,
    Scope,
    Thing,
    Value,
    spread,
)
from d9mlint.source.files import Site, SourceFile
from d9mlint.source.project import Project
from d9mlint.tables.index import Tables
from d9mlint.tables.schema import Stream

_CONTEXTS_IN_PROGRAM = 12
_CONTEXTS_IN_LIBRARY = 1
_TASKS = re.compile(r"\.task|shared_task|@job|\.enqueue\(")


@dataclass(frozen=True)
class Helper:
    """A function that an entry script could call to seed these streams."""

    name: str
    takes_seed: bool
    streams: frozenset[Stream]


@dataclass(eq=False)
class Run:
    """What happens from one entry point. The run with no entry holds the code that no entry point reaches."""

    entry: Entry | None
    trace: Trace
    helpers: list[Helper] = field(default_factory=list)


class Program:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.tables = Tables(project)
        self.modules = Modules(project, self.tables.by_module)
        self.leads = Leads(self.modules, lead_names(self.tables, self.modules))
        self._vm = Machine(self.modules, self.tables)
        self.runs = [self._run(entry) for entry in find_entries(self.modules)]
        self.runs += self._run_the_rest()
        self._closures: dict[SourceFile, set[Path]] = {}

    @cached_property
    def counts(self) -> Counter[ast.AST]:
        """The most times that any run passes each seed, draw and function. Library code may run any number."""
        counts: Counter[ast.AST] = Counter()
        for run in self.runs:
            counts |= run.trace.counts if run.entry else Counter(dict.fromkeys(run.trace.counts, 2))
        return counts

    def operands_of(self, node: ast.AST) -> set[str]:
        """What a method that has an equivalent, or `@`, was seen to work on: `tensor`, `unknown` or `other`."""
        return self._vm.operands.get(node, set())

    def alike(self, setting: Site) -> list[Site]:
        """Where the other files that a run may be given have the same fault."""
        return self._vm.alike.get(setting.node, [])

    def files_of(self, entry: Entry) -> set[Path]:
        """The entry point's file and all that it imports."""
        if entry.file not in self._closures:
            found, pending = {entry.file.path}, [entry.file]
            while pending:
                new = self.modules.imports_of(pending.pop()) - found
                found |= new
                pending += filter(None, map(self.project.files.get, new))
            self._closures[entry.file] = found
        return self._closures[entry.file]

    def _begin(self, file: SourceFile, summaries: Summaries) -> Site:
        vm = self._vm
        vm.frame, vm.out, vm.now = Frame(Scope(file, None)), [], Situation(summaries, script=file)
        return _top_of(file)

    def _run(self, entry: Entry, task: Function | None = None) -> Run:
        vm, helpers = self._vm, []
        with vm.heap.run():
            site = self._begin(entry.file, Summaries(_CONTEXTS_IN_PROGRAM))
            if entry.function:
                main: Value = imports.load(vm, entry.file.path, site)
                for name in entry.function.split("."):
                    main = attributes.get(vm, main, name, site)
                with vm.inside(Scoped([], "main")), vm.inside(Scoped([], "task" if task else "")):
                    if task:
                        calls.call(vm, task, Arguments(open=True), site)
                    else:
                        options.run_main(vm, main, site)
            else:
                imports.run_module(vm, vm.frame.scope, "__main__")
                helpers = list(self._seed_helpers(vm.frame.scope, site))
            self._run_untraced_layers(site)
        return Run(entry, trace(vm.out, self.tables, is_program=True), helpers)

    def _run_untraced_layers(self, site: Site) -> None:
        """A layer that the program makes is run, even where its call could not be followed. Only its ops count."""
        vm = self._vm
        if vm.now.networks and any(type(effect) is Spawn and effect.kind in PROCESSES for effect in flatten(vm.out)):
            return  # It would be taken to run in the wrong process.
        with vm.inside(Scoped([], "ops-only")):
            for network in list(vm.now.networks):
                forward = network.cls.find("forward")
                if type(forward) is Function and not vm.now.summaries.counts[forward.node]:
                    calls.call(vm, forward, Arguments([network], open=True), site)

    def _seed_helpers(self, scope: Scope, site: Site) -> Iterator[Helper]:
        vm = self._vm
        for name, function in list(scope.slots.items()):
            if (
                type(function) is not Function
                or not SEED.search(name)
                or function.node in vm.reached
                or function.binding
            ):
                continue
            parameters = function.parameters
            if all(parameter in function.defaults for parameter in parameters[1:]):
                arm, arguments = Arm(), Arguments([Const(1)] if parameters else [])
                vm.try_arm(arm, partial(calls.call, vm, function, arguments, site))
                seeds = [effect for effect in flatten(arm.body) if type(effect) is Seed and not effect.made]
                if seeds and all(map(is_fixed, seeds)):
                    streams = frozenset(stream.base for seed in seeds for stream in seed.streams)
                    yield Helper(name, bool(parameters), streams)

    def _run_the_rest(self) -> list[Run]:
        vm = self._vm
        scripts = {run.entry.file for run in self.runs if run.entry and not run.entry.function}
        files = self.modules.sources
        if not files:
            return []
        # A flat module that a program loads is that program's own, so a function in it that nobody calls is dead.
        loaded = {module.scope.file for module in vm.loaded.values() if module.scope} | scripts
        closed = {file for file in loaded if not self.modules.is_package(file.path.parent)}
        effects: Effects = []
        leads, with_tasks = self.leads, set(self.modules.matching(_TASKS))
        for file in files:
            if file not in loaded and (leads.in_file(file) or file in with_tasks):
                site = self._begin(file, Summaries(_CONTEXTS_IN_LIBRARY))
                imports.load(vm, file.path, site)
                effects += vm.out
        runs = []
        for task in list(vm.tasks.values()):
            runs.append(self._run(Entry(task.scope.file, task.name, is_task=True), task))
        self._begin(files[0], Summaries(_CONTEXTS_IN_LIBRARY, leads))
        vm.out = effects
        wanted = set(files)

        def is_open(function: Function) -> bool:
            file = function.scope.file
            is_live = file not in closed or function in vm.escaped or function.name in vm.escaped
            return function.node not in vm.reached and file in wanted and is_live

        with vm.heap.run():
            for cls, site in list(vm.classes.values()):
                self._run_class(cls, site, is_open, leads)
            for function in list(vm.functions.values()):
                if function.owner is None and is_open(function) and leads.in_code(function.scope.file, function.node):
                    with vm.inside(Scoped([], "detached")):
                        self._call_from_outside(function, Site(function.scope.file, function.node))
        return [*runs, Run(None, trace(effects, self.tables, is_program=False))]

    def _call_from_outside(self, callee: Value, site: Site) -> None:
        """The caller passes anything, and runs the function or generator that comes back."""
        usage.use(self._vm, calls.call(self._vm, callee, Arguments(open=True), site), site, objects=False)

    def _run_class(self, cls: Class, site: Site, is_open: Callable[[Function], bool], leads: Leads) -> None:
        vm = self._vm
        methods = [method for method in cls.slots.values() if type(method) is Function and leads.in_file(site.file)]
        with_lead = [method for method in methods if leads.in_code(method.scope.file, method.node)]
        if not (with_lead and any(map(is_open, methods))):
            return
        with vm.inside(Scoped([], "detached")):
            instance = calls.call(vm, cls, Arguments(open=True), site)
            # A caller seeds an object before using it.
            for method in sorted(methods, key=lambda m: (not SEED.search(m.name), m not in with_lead)):
                if type(instance) is Instance and is_open(method) and (method in with_lead or _holds_lead(instance)):
                    at = Site(site.file, method.node)
                    bound = attributes.get(vm, instance, method.name, at)
                    if method.binding != "property":
                        self._call_from_outside(bound, at)


def _holds_lead(instance: Instance) -> bool:
    """Whether an object keeps a generator or something of varying order, which any of its methods may use."""
    values = (option for value in instance.slots.values() for option in spread(value))
    return any(v.stream if type(v) is Thing else type(v) is Items and (v.order or v.kind == "set") for v in values)


def _top_of(file: SourceFile) -> Site:
    return Site(file, file.tree.body[0] if file.tree.body else ast.Pass(lineno=1, col_offset=0))
