"""The format of a table. docs/libraries.md describes each key."""

import ast
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from d9mlint.tables.equivalents import same_path


@dataclass(eq=False)
class Library:
    library: str
    modules: list[str]
    distributions: list[str] = field(default_factory=list)
    newest: str = ""
    import_as: str = ""
    framework: str = ""
    values: str = ""
    common_name: bool = False
    aliases: dict[str, str] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    hooks: dict[str, list[str]] = field(default_factory=dict)
    streams: dict[str, dict[str, Any]] = field(default_factory=dict)
    switch: list[dict[str, Any]] = field(default_factory=list)
    supports: dict[str, str] = field(default_factory=dict)
    short_names: dict[str, str] = field(default_factory=dict)
    bases: dict[str, list[str]] = field(default_factory=dict)
    exports: dict[str, list[str]] = field(default_factory=dict)
    positions: dict[str, list[str]] = field(default_factory=dict)
    foreign: frozenset[str] = field(default=frozenset(), init=False)  # Its rows' names that are outside its modules.
    read_rows: Callable[[], list["Row"]] = field(default_factory=lambda: list, init=False)

    @cached_property
    def rows(self) -> list["Row"]:
        return self.read_rows()


@dataclass(eq=False)
class Row:
    library: Library
    names: list[str]
    basis: str
    except_: list[str] = field(default_factory=list)
    params: str = ""
    when: str = ""
    versions: str = ""
    seed: list[str] = field(default_factory=list)
    seeds: list[str] = field(default_factory=list)
    implicit: bool = False
    mistaken_for: list[str] = field(default_factory=list)
    draws: str = ""
    at: str = ""
    purpose: str = ""
    may: bool | str = False
    generator: bool | str = False
    guarded: bool = False
    derive_from: str = "numpy"
    seed_with: dict[str, str] = field(default_factory=dict)
    reseeds: list[str] = field(default_factory=list)
    stream: str = ""
    entropy: bool = False
    unordered: str = ""
    reorders: bool = False
    order_blind: bool = False
    workers: str = ""
    sends: list[str] = field(default_factory=list)
    mend: dict[str, str] = field(default_factory=dict)
    op: str = ""
    strict: str = ""
    phase: str = "backward"
    device: str = "cuda"
    cudnn: bool = False
    backend: str = ""
    unless: str = ""
    why: str = ""
    remedy: str = ""
    refusal: list[str] = field(default_factory=list)
    equivalent: bool | str = False
    substituted: bool = False
    sets: dict[str, str] = field(default_factory=dict)
    marks: list[str] = field(default_factory=list)
    rank_code: str = ""
    later_rank_code: str = ""
    returns: str = ""
    rank: int | str | None = None
    attributes: dict[str, str] = field(default_factory=dict)
    scope: str = ""
    does: str = ""

    def __post_init__(self) -> None:
        if self.backend:  # It is that framework's mode that governs the op.
            self.library = copy(self.library)
            self.library.framework = self.backend

    def equivalent_of(self, name: str) -> str:
        """The drop-in for one of the row's names, or the empty string. That of a layer's call is the layer's."""
        if isinstance(self.equivalent, str):
            return self.equivalent
        return same_path(name.removesuffix(".__call__")) if self.equivalent else ""

    @cached_property
    def signature(self) -> ast.arguments:
        function = ast.parse(f"lambda {self.params}: 0", mode="eval").body
        assert isinstance(function, ast.Lambda)
        return function.args

    @cached_property
    def positional(self) -> list[str]:
        return [parameter.arg for parameter in (*self.signature.posonlyargs, *self.signature.args)]

    @cached_property
    def defaults(self) -> dict[str, ast.expr]:
        pairs = zip(reversed(self.positional), reversed(self.signature.defaults), strict=False)
        named = zip(self.signature.kwonlyargs, self.signature.kw_defaults, strict=True)
        return dict(pairs) | {parameter.arg: default for parameter, default in named if default}

    @cached_property
    def condition(self) -> ast.expr:
        return ast.parse(f"({self.when or True})", mode="eval").body


@dataclass(eq=False)
class Stream:
    """A sequence of random numbers: a library's global one, or that of one generator object, which has no name."""

    name: str = ""
    title: str = ""
    seed_code: str = ""
    covers: tuple[str, ...] = ()
    derive: str = ""
    unseeded: str = ""
    same_as: "Stream | None" = None

    @property
    def base(self) -> "Stream":
        return self.same_as or self
