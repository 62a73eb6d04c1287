"""`d9mlint -`: an editor's unsaved text comes in, and with `--fix` goes out again."""

import argparse
import os
import re
import sys
from pathlib import Path

from d9mlint.source.disk import encoded
from d9mlint.source.errors import InputError
from d9mlint.source.files import SourceFile
from d9mlint.source.layout import Piped

_NOTEBOOK = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"(?:cells|metadata|nbformat\w*)"\s*:')


class Pipe:
    def __init__(self, options: argparse.Namespace) -> None:
        if set(options.paths) - {"-"}:
            raise InputError("standard input cannot be checked together with other paths")
        if options.write_baseline:
            raise InputError("--write-baseline cannot be used with standard input")
        if options.stdin_filename and os.path.isdir(options.stdin_filename):
            raise InputError(f"--stdin-filename: `{options.stdin_filename}` is a folder")
        data = _read()
        name = options.stdin_filename or ("<stdin>.ipynb" if _NOTEBOOK.match(data) else "<stdin>.py")
        self.piped = Piped(Path(os.path.realpath(name)), data)

    def save(self, old: SourceFile, new: SourceFile) -> None:
        self.piped = self.piped._replace(data=encoded(old, new, self.piped.data))

    def echo(self) -> None:
        """The editor replaces its text with this, so it is printed whole even if nothing was fixed."""
        sys.stdout.buffer.write(self.piped.data)


def _read() -> bytes:
    if sys.stdin is None:
        raise InputError("cannot read standard input: it is closed")
    try:
        return sys.stdin.buffer.read()
    except OSError as error:
        raise InputError(f"cannot read standard input: {error.strerror}") from None
