"""What the guard changes in PyTorch, beyond its switches."""

from d9m._scopes import Hook
from d9m.torch import _substitution

HOOKS = [
    Hook("torch", _substitution.substitute, lambda policy: policy.substitute),
    Hook("torch._inductor.lowering", _substitution.substitute_in_inductor, lambda policy: policy.substitute),
]
