"""OmegaConf's `${key}`. A resolved entry keeps its template, since a later merge may change what it points to."""

import re
from collections.abc import Sequence

from d9mlint.analysis.interpreter import mappings
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.values import (
    NONE,
    STR,
    UNKNOWN,
    Const,
    Data,
    Entropy,
    Items,
    Union,
    Value,
    join,
    present,
    spread,
    text_of,
)
from d9mlint.source.entries import MAX_VALUES

MISSING = Data(pattern="<missing>")  # `???`, which the command line must fill in.
_REFERENCE = re.compile(r"\$\{(\.*)([\w.\-]+)\}")
_DEEPEST = 12


def resolved(vm: Machine, value: Value, root: Value | None = None) -> Value:
    """The same value, with its templates filled in."""
    _Resolver(vm).walk(value, [root] if root else [])
    return value


def carry(vm: Machine, source: Items, target: Items, key: object) -> None:
    """An entry's template goes with it."""
    if (slot := f"${key}") in source.slots or slot in target.slots:
        vm.heap.store(target, slot, source.slots.get(slot, NONE))


def lookup(value: Value, keys: Sequence[str]) -> Value:
    for key in keys:
        value = join(filter(None, (mappings.attribute(option, key) for option in spread(value))))
    return value if spread(value) else UNKNOWN


def _is_template(value: Value) -> bool:
    return any((text := text_of(option)) and ("${" in text or text == "???") for option in spread(value))


class _Resolver:
    def __init__(self, vm: Machine) -> None:
        self._vm = vm
        self._done: set[tuple[Items, object]] = set()
        self._walked: set[Value] = set()
        self._count = 0

    def walk(self, value: Value, above: list[Value]) -> None:
        for option in spread(value) if len(above) < _DEEPEST else ():
            if option in self._walked:
                continue
            self._walked.add(option)
            if mapping := mappings.mapping_of(option):
                for key in mapping.entries:
                    is_own = mapping.slots.get(f"${key}", NONE) is NONE and not _is_template(mapping.slots[(key,)])
                    entry = self._entry([*above, mapping], key)
                    if is_own:
                        self.walk(entry, [*above, mapping])
            elif type(option) is Items:
                self.walk(option.item if option.literal is None else Union(option.literal), [*above, option])
                if option.literal and any(map(_is_template, option.literal)):
                    option.literal = tuple(self._filled(item, [*above, option]) for item in option.literal)

    def _entry(self, chain: list[Value], key: object) -> Value:
        mapping = mappings.mapping_of(chain[-1])
        if mapping is None or (key,) not in mapping.slots:
            return UNKNOWN
        template = mapping.slots.get(f"${key}", NONE)
        template = mapping.slots[(key,)] if template is NONE else template
        if (mapping, key) not in self._done and _is_template(template):
            self._done.add((mapping, key))
            self._vm.heap.store(mapping, f"${key}", template)
            self._vm.heap.store(mapping, (key,), UNKNOWN)  # For a template that leads back to itself.
            self._vm.heap.store(mapping, (key,), self._filled(template, chain))
        return mapping.slots[(key,)]

    def _filled(self, value: Value, chain: list[Value]) -> Value:
        if type(value) is Union:
            return join(self._filled(option, chain) for option in value.options)
        if type(value) is not Const or not _is_template(value):
            return value
        if value.value == "???":
            return MISSING
        if "${now:" in value.value and value.site:
            return Data("str", None, Entropy(value.site))
        if whole := _REFERENCE.fullmatch(value.value):
            return self._expanded(whole, chain)
        parts = {found[0]: self._way_to(found, chain)[-1] for found in _REFERENCE.finditer(value.value)}
        texts = {name: str(part.value) for name, part in parts.items() if type(part) is Const}
        text = _REFERENCE.sub(lambda found: texts.get(found[0], found[0]), value.value)
        if "${" in text or len(text) > 1000:
            return UNKNOWN if text.startswith("${") and text.endswith("}") else STR
        return value.derive(text)

    def _expanded(self, reference: re.Match[str], chain: list[Value]) -> Value:
        """A mapping or list counts once for each use, as with YAML's aliases, and may not come to hold itself."""
        *above, target = self._way_to(reference, chain)
        self.walk(target, above)
        pending = [target]
        while pending:
            for option in spread(pending.pop()):
                if type(option) is Items:
                    pending += [*(option.literal or ()), *option.slots.values()]
                    self._count += len(option.literal or option.slots)
                    if self._count > MAX_VALUES or option in chain:
                        return UNKNOWN
        return target

    def _way_to(self, reference: re.Match[str], chain: list[Value]) -> list[Value]:
        dots = len(reference[1])
        chain = chain[: max(len(chain) - dots + 1, 1) if dots else 1]
        for key in reference[2].split("."):
            chain = [*chain, join(present(self._entry([*chain[:-1], o], key)) for o in spread(chain[-1]))]
        return chain if spread(chain[-1]) else [UNKNOWN]
