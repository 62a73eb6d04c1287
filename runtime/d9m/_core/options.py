"""A guard's options."""

from fnmatch import fnmatchcase
from typing import NamedTuple

from d9m._core.errors import Offence

MODES = ("raise", "warn")


class Policy(NamedTuple):
    mode: str = "raise"
    allow: tuple[str, ...] = ()
    substitute: bool = True
    preview: bool = False

    @property
    def lenient(self) -> bool:
        """Whether an op that the framework refuses may have to run."""
        return self.mode == "warn" or bool(self.allow)

    def allows(self, offence: Offence) -> bool:
        return any(name == each or fnmatchcase(name, each) for each in self.allow for name in offence.names)

    def under(self, imposed: "Policy") -> "Policy":
        """Take on each option that `imposed` does not leave at its default."""
        return Policy(
            "warn" if imposed.mode == "warn" else self.mode,
            tuple(dict.fromkeys([*self.allow, *imposed.allow])),
            self.substitute and imposed.substitute,
            self.preview or imposed.preview,
        )
