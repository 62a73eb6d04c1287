"""Why the analysis could not see something."""

from enum import Enum


class Reason(Enum):
    """Each value heads one line of the summary. A doubt's subject follows it."""

    LIBRARY = "libraries with no table"
    CODE = "code that could not be found or read"
    SETTINGS = "settings that could not be read"
    SEED = "seeds that could not be traced"
    OPTION = "options that could not be read"
    BUDGET = "code beyond the analysis's bounds"
