"""What the guard changes in TensorFlow, beyond its switch."""

from d9m._scopes import Hook
from d9m.tf import _substitution

HOOKS = [Hook("tensorflow", _substitution.substitute, lambda policy: policy.substitute)]
