"""All that d9mlint may import."""

# Every name that is imported here is exported.
# ruff: noqa: F401
# mypy: implicit-reexport

from d9m._adapters.python import note_entropy
from d9m._adapters.refusals import translate
from d9m._census import MODES as CENSUS_MODES
from d9m._census import Job, Result, tf_cases, torch_cases
from d9m._core.cases import SIZES, Array, Call, Case, Outcome, Scaled
from d9m._core.scopes import MODES
from d9m._guard import checked_allow, checked_policy, checked_seed
from d9m._guard.children import environment as guarded_environment
from d9m._guard.process import close_scope, open_scope
from d9m._startup import environment, is_kept_out
