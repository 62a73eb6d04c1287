"""The one error that is the user's to mend."""


class InputError(Exception):
    """Bad input. The message is one line that names the place and the cause."""
