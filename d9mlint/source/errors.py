"""The one error that is the user's to mend."""

from collections.abc import Callable, Iterable


class InputError(Exception):
    """Bad input. The message is one line that names the place and the cause."""


Complain = Callable[[InputError], None]


def did_you_mean(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """The question for the choice that is most like a wrong word, if one is close or starts with it."""
    from difflib import get_close_matches  # A run without errors has no need of it.

    choices, plain = list(choices), word[:100].lower().replace("_", "-")
    starting = [choice for choice in choices if len(plain.strip("-")) > 2 and choice.startswith(plain)]
    close = get_close_matches(plain, starting, n=1, cutoff=0) or get_close_matches(plain, choices, n=1, cutoff=0.7)
    return f"did you mean `{close[0]}`?" if close else otherwise
