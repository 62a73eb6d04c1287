"""Where `d9m` keeps the deterministic equivalent of an op: at the op's own path, under another root."""

METHODS = "d9m.torch.Tensor."
# The first that fits is used, in either direction.
_ROOTS = (
    ("?.", METHODS),
    ("torch.", "d9m.torch."),
    ("torchvision.", "d9m.torchvision."),
    ("keras.", "d9m.tf.keras."),
    ("tensorflow.", "d9m.tf."),
)


def same_path(name: str) -> str:
    """The empty string for a library that `d9m` does not mirror."""
    return next((ours + name.removeprefix(theirs) for theirs, ours in _ROOTS if name.startswith(theirs)), "")


def original_path(name: str) -> str:
    """The empty string for a name that mirrors nothing."""
    return next((theirs + name.removeprefix(ours) for theirs, ours in _ROOTS if name.startswith(ours)), "")
