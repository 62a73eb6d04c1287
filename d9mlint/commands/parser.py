"""What the commands' parsers share."""

import argparse
import re
from collections.abc import Callable
from typing import NoReturn

from d9mlint.source.errors import InputError, did_you_mean
from d9mlint.source.settings import MAX_SEED


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = re.sub(r", maybe you meant '[\w-]+'\?", "", message)  # Python 3.15 adds a hint of its own.
        if hint := self._hint(message):
            raise InputError(f"{message}; {hint}")
        raise InputError(f"{message} (see `{self.prog} --help`)")

    def _hint(self, message: str) -> str:
        if flag := re.match(r"unrecognized arguments: .*?(--[\w-]+)", message):
            return did_you_mean(flag[1], self._option_string_actions)
        wrong = re.search(r"invalid choice: '(.*)' \(choose from (.*)\)", message)
        return did_you_mean(wrong[1], re.findall(r"[\w-]+", wrong[2])) if wrong else ""


def names(needed: str) -> Callable[[str], list[str]]:
    """A reader of names between commas, which says what is `needed` if there is none."""

    def read(text: str) -> list[str]:
        found = [name.strip() for name in text.split(",") if name.strip()]
        if not found:
            raise argparse.ArgumentTypeError(f"needs {needed}")
        return found

    return read


def seed(text: str) -> int:
    if not text.isdecimal() or len(text) > 10 or int(text) > MAX_SEED:
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 to {MAX_SEED}, not {text!r}")
    return int(text)
