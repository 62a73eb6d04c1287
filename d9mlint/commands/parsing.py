"""What the commands' parsers share."""

import argparse
from typing import NoReturn

from d9mlint.source.errors import InputError
from d9mlint.source.settings import MAX_SEED


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def seed(text: str) -> int:
    if not text.isdecimal() or len(text) > 10 or int(text) > MAX_SEED:
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 to {MAX_SEED}, not {text!r}")
    return int(text)
