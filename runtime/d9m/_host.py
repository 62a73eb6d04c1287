"""All that d9mlint may import."""

from d9m._adapters.python import note_entropy
from d9m._adapters.refusals import translate
from d9m._core.options import MODES
from d9m._guard.allow import checked as checked_allow
from d9m._guard.api import checked_policy, checked_seed
from d9m._guard.children import environment as guarded_environment
from d9m._guard.process import close_scope, open_scope
from d9m._startup import environment

__all__ = [
    "MODES",
    "checked_allow",
    "checked_policy",
    "checked_seed",
    "close_scope",
    "environment",
    "guarded_environment",
    "note_entropy",
    "open_scope",
    "translate",
]
