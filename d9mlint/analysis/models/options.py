"""Command lines and environment variables: the defaults of options, and the functions that they run."""

from functools import partial

from d9mlint.analysis.interpreter import attributes, calls, library, mappings
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.models.registry import Invocation, model
from d9mlint.analysis.names import DETERMINISM, NEGATED, SEED
from d9mlint.analysis.settings import paths
from d9mlint.analysis.values import (
    ABSENT,
    BOOL,
    NONE,
    OPEN,
    PARTIAL,
    PER_WORKER,
    STR,
    UNKNOWN,
    Arguments,
    Class,
    Const,
    Data,
    Function,
    Instance,
    Items,
    Method,
    Option,
    Partial,
    Ref,
    Thing,
    Value,
    Within,
    is_none,
    is_setting,
    present,
    spread,
    text_of,
)
from d9mlint.source.files import Site

_OPTIONS, _COMMANDS, _CALLBACK = "<options>", "<commands>", "<callback>"


def option_value(default: Value, option: Option) -> Value:
    """An option's default, which the user may override."""
    if type(default) is not Const:
        return default
    if is_setting(default):
        return mappings.setting(option.name, default.value, default.site, soft=True)
    if isinstance(default.value, bool) and DETERMINISM.search(option.name):
        return Const(not NEGATED.search(option.name))  # The author built a switch, so it is judged switched on.
    if isinstance(default.value, bool) and SEED.search(option.name):
        return BOOL
    return Const(default.value, default.site, True, option)


def _declared(call: Invocation, names: list[str], default: Value | None) -> tuple[str, Value]:
    """The variable that an argparse or click option fills, and its value."""
    keywords = call.arguments.keywords
    plain = [name for name in names if not name.startswith("-")]
    flag = next((name for name in names if name.startswith("--")), names[0] if names else "").partition("/")[0]
    name = text_of(keywords.get("dest")) or (plain[0] if plain else flag.lstrip("-")).replace("-", "_")
    required = keywords.get("required")
    if call.arguments.open or (default is None and (not flag.startswith("-") or getattr(required, "value", False))):
        return name, paths.of_option(name)
    action = text_of(keywords.get("action")) or ("store_true" if "is_flag" in keywords or "/" in "".join(names) else "")
    if default is None or (action and getattr(default, "value", 0) is None):
        default = Const(action == "store_false") if action.startswith("store_") else Const(None)
    converter = keywords.get("type")
    if type(converter) is Ref and converter.name == "builtins.int" and (text := text_of(default)):
        default = Const(int(text)) if text.lstrip("-").isdecimal() else UNKNOWN
    return name, option_value(default, Option(name, call.site))


def _names(call: Invocation) -> list[str]:
    return [name for value in call.arguments.positional if (name := text_of(value))]


def _options_of(call: Invocation) -> Instance:
    parser = call.receiver
    if type(parser) is not Thing:  # As in `ArgumentParser.add_argument(self, ...)`.
        parser = Thing(call.name, call.site)
    found = next((o for o in spread(parser.slots.get(_OPTIONS, NONE)) if type(o) is Instance), None)
    if found is None:
        found = Instance(Class())
        found.born, found.slots[OPEN] = parser.born, mappings.UNDECLARED
        parents = parser.arguments.keywords.get("parents")
        for parent in parents.exact or () if type(parents) is Items else ():
            if type(parent) is Thing and type(inherited := parent.slots.get(_OPTIONS)) is Instance:
                found.slots.update(inherited.slots)
        call.vm.heap.store(parser, _OPTIONS, found)
    return found


@model("add-argument")
def _add_argument(call: Invocation) -> Value:
    name, value = _declared(call, _names(call), call.arguments.keywords.get("default"))
    call.vm.heap.add(_options_of(call), name, value)
    return UNKNOWN


@model("add-subparsers")
def _add_subparsers(call: Invocation) -> Value:
    """All subcommands share one set of options here, so any of them may be missing in a real run."""
    call.vm.heap.store(_options_of(call), PARTIAL, NONE)
    return call.receiver or UNKNOWN


@model("set-defaults")
def _set_defaults(call: Invocation) -> Value:
    options = _options_of(call)
    if call.arguments.open:
        attributes.forget(call.vm, options)
    for name, value in call.arguments.keywords.items():
        store = call.vm.heap.store if type(value) is Const or is_setting(value) else call.vm.heap.add
        value = present(value, options.slots.get(name, ABSENT))
        store(options, name, option_value(value, Option(name, call.site, name)))
    return NONE


@model("parse-arguments")
def _parse_arguments(call: Invocation) -> Value:
    parsed = Instance(Class())
    parsed.slots.update(_options_of(call).slots)
    if type(namespace := call.arguments.get(1, "namespace")) is Instance:  # What it holds comes before the defaults.
        for name, value in parsed.slots.items():
            call.vm.heap.store(namespace, name, present(namespace.slots.get(name, ABSENT), value))
        parsed = namespace
    given = call.arguments.get(0, "args")
    if type(given) is Items and given.exact:  # The program passes a command line of its own.
        attributes.forget(call.vm, parsed)
    return Items.of("tuple", (parsed, UNKNOWN)) if "known" in call.name else parsed


@model("define-flag")
def _define_flag(call: Invocation) -> Value:
    if name := text_of(call.get("name")):
        call.vm.heap.store(call.vm.flags, name, option_value(call.get("default"), Option(name, call.site)))
        holder = Instance(Class())
        holder.slots["value"] = call.vm.flags.slots[name]
        return holder
    return UNKNOWN


@model("os.getenv", "os.environ.get")
def _get_variable(call: Invocation) -> Value:
    name = text_of(call.arguments.first)
    if name is None:
        return UNKNOWN
    if _is_rank(name):
        return variable_that_is_set(call.vm, call.arguments.first)
    return variable(call.vm, name, call.arguments.get(1, "default") or Const(None), call.site)


def variable(vm: Machine, name: str, default: Value, site: Site) -> Value:
    """An environment variable is an option too, unless the program has set it."""
    return vm.flags.slots.get(f"${name}") or option_value(default, Option(name, site, "", textual=True))


@model("os.environ.setdefault", "os.putenv")
def _default_variable(call: Invocation) -> Value:
    if name := text_of(call.arguments.first):
        set_variable(call.vm, name, call.arguments.get(1) or UNKNOWN, call.site)
    return STR


def _is_rank(name: str) -> bool:
    return name.endswith("RANK") or name == "SLURM_PROCID"


def variable_that_is_set(vm: Machine, key: Value) -> Value:
    name = text_of(key) or ""
    if _is_rank(name):
        return Data("str", None, PER_WORKER)
    return vm.flags.slots.get(f"${name}", STR)


def set_variable(vm: Machine, name: str, value: Value, site: Site) -> None:
    vm.heap.store(vm.flags, f"${name}", value)
    library.assign(vm, f"os.environ.{name}", value, site)


def _function_in(value: Value) -> Function | None:
    while isinstance(value, Within | Partial):
        value = value.callee
    return value if type(value) is Function else None


@model("click-option")
def _click_option(call: Invocation) -> Value:
    name, value = _declared(call, _names(call), call.arguments.keywords.get("default"))
    return Partial(call.vm.ref("<attach-option>"), Arguments([Const(name), value]))


@model("<attach-option>")
def _attach_option(call: Invocation) -> Value:
    name, value, decorated = (*call.arguments.positional, UNKNOWN)[:3]
    owner = decorated.slots.get(_CALLBACK) if type(decorated) is Thing else decorated
    if function := _function_in(owner or UNKNOWN):
        call.vm.heap.store(function, ("option", text_of(name)), value)
    return decorated


@model("command")
def _command(call: Invocation) -> Value:
    """`@click.command()`, `@group.command()` and `@app.command()`, with or without the parentheses."""
    group = call.receiver or NONE
    if _function_in(call.arguments.first) is None:
        return Partial(call.vm.ref("<make-command>"), Arguments([group]))
    return calls.call(call.vm, call.vm.ref("<make-command>"), Arguments([group, call.arguments.first]), call.site)


@model("<make-command>")
def _make_command(call: Invocation) -> Value:
    group, function = (*call.arguments.positional, UNKNOWN)[:2]
    command = Thing("click.Command", call.site)
    command.slots[_CALLBACK] = function
    if type(group) is Thing:
        call.vm.heap.add(group, _COMMANDS, command)
    return function if type(group) is Thing and group.type == "typer.Typer" else command


@model("group-callback")
def _group_callback(call: Invocation) -> Value:
    if type(call.receiver) is not Thing or _function_in(call.arguments.first) is None:
        return Method(call.receiver or UNKNOWN, "callback")
    call.vm.heap.store(call.receiver, _CALLBACK, call.arguments.first)
    return call.arguments.first


@model("add-command")
def _add_command(call: Invocation) -> Value:
    if type(call.receiver) is Thing:
        call.vm.heap.add(call.receiver, _COMMANDS, call.arguments.first)
    return NONE


@model("run-command")
def _run_command(call: Invocation) -> Value:
    return run_main(call.vm, call.receiver or call.arguments.first, call.site)


@model("run-main")
def _run_main_by_name(call: Invocation) -> Value:
    """With no argument, it runs the script's `main`."""
    main = call.get("main")
    if is_none(main):
        main = call.vm.frame.scope.module.slots.get("main", UNKNOWN)
    return run_main(call.vm, main, call.site)


def run_main(vm: Machine, main: Value, site: Site) -> Value:
    """Call a function, or one of a group of them, as a command line does."""
    if type(main) is Thing and main not in vm.using:
        vm.using.add(main)
        for slot in (_CALLBACK, _COMMANDS):
            if found := main.slots.get(slot):
                vm.for_each(present(found), lambda command: run_main(vm, command, site))
        vm.using.discard(main)
    elif type(main) is Items:
        vm.for_each(main.value, lambda command: run_main(vm, command, site))
    elif isinstance(main, Class | Instance):
        owner = main if type(main) is Instance else calls.call(vm, main, Arguments(), site)
        names = [name for name in owner.cls.slots if not name.startswith("_")] if type(owner) is Instance else []
        vm.either([partial(run_main, vm, attributes.get(vm, owner, name, site), site) for name in names])
    elif function := _function_in(main):
        calls.call(vm, main, Arguments([], _defaults_of(function)), site)
    return UNKNOWN


def _defaults_of(function: Function) -> dict[str, Value]:
    values = {}
    for name, default in function.defaults.items():
        site = None if type(default) is not Const else default.site
        if type(default) is Thing and default.type in ("typer.Option", "typer.Argument"):
            site, default = default.site, default.arguments.get(0, "default") or UNKNOWN
        is_required = type(default) is Const and default.value is ...
        values[name] = option_value(default, Option(name, site)) if site else default
        values[name] = paths.of_option(name) if is_required else values[name]
    return values | {key[1]: value for key, value in function.slots.items() if type(key) is tuple}


@model("options-class")
def _options_class(call: Invocation) -> Value:
    """`tyro.cli(Config)` and the like."""
    cls = call.arguments.first
    if type(cls) is not Class:
        return run_main(call.vm, cls, call.site)
    return calls.call(call.vm, cls, Arguments([], field_defaults(cls)), call.site)


def field_defaults(cls: Class) -> dict[str, Value]:
    """The fields of a dataclass that have a plain default, as options."""
    found = {}
    for name in cls.fields:
        default = cls.find(name)
        site = default.site if isinstance(default, Const | Thing) else None
        if type(default) is Thing and default.type == "dataclasses.field":
            default = default.arguments.keywords.get("default")
        if type(default) is Const and site:
            found[name] = option_value(default, Option(name, site))
    return found


@model("task")
def _task(call: Invocation) -> Value:
    """A function that a long-lived worker runs on request."""
    function = _function_in(call.arguments.first)
    if function is None:
        return call.vm.ref(call.name) if call.receiver is None else Method(call.receiver, call.name.rpartition(".")[2])
    call.vm.tasks[function.node] = function
    return call.arguments.first
