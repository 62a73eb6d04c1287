"""What was seen of one callable. Notes pass from the library's process to the writer of the rows as JSON."""

from dataclasses import dataclass, field, replace
from typing import Any

# The stages: making the object whose method it is, the call itself, and using what the call made.
OWNER, MAKE, USE = "owner", "make", "use"


@dataclass
class Draw:
    stream: str
    stage: str
    basis: str
    given: list[tuple[str, str]] = field(default_factory=list)  # It takes one of these arguments, each as code.
    unless: list[tuple[str, str]] = field(default_factory=list)  # Any of these stops it.
    purpose: str = ""
    large: bool = False
    is_certain: bool = True
    ignores_seed: bool = False


@dataclass
class Note:
    names: list[str]
    kind: str  # `class`, `function` or `method`.
    positional: list[str] = field(default_factory=list)
    defaults: dict[str, str] = field(default_factory=dict)  # Those that are literals, as code.
    seed: list[str] = field(default_factory=list)
    bases: list[str] = field(default_factory=list)
    returns: list[str] = field(default_factory=list)  # A type and its bases, `self`, `first` or `item`.
    ran: list[str] = field(default_factory=list)  # The stages that could be run.
    draws: list[Draw] = field(default_factory=list)
    seeds: list[str] = field(default_factory=list)
    has_convolutions: bool = False
    is_idle: bool = False  # It touched a stream, and its result did not show it.
    takes_number: bool = True
    is_unclear: bool = False  # Its source draws from something that could not be told.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Note":
        draws = [Draw(**d | {key: list(map(tuple, d[key])) for key in ("given", "unless")}) for d in fields["draws"]]
        return replace(cls(**fields), draws=draws)
