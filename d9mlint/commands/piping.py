"""`d9mlint -`: an editor's unsaved text comes in, and with `--fix` goes out again."""

import argparse
import os
import sys
from pathlib import Path

from d9mlint.source.disk import encoded
from d9mlint.source.errors import InputError
from d9mlint.source.files import SourceFile
from d9mlint.source.layout import Piped

_NAMELESS = "<stdin>.py"


class Pipe:
    def __init__(self, options: argparse.Namespace) -> None:
        if set(options.paths) - {"-"}:
            raise InputError("standard input cannot be checked together with other paths")
        if options.write_baseline:
            raise InputError("--write-baseline cannot be used with standard input")
        path = Path(os.path.realpath(_NAMELESS if options.stdin_filename is None else options.stdin_filename))
        if os.path.isdir(path):
            raise InputError(f"--stdin-filename: `{options.stdin_filename}` is a folder")
        if sys.stdin is None:
            raise InputError("cannot read standard input: it is closed")
        try:
            self.piped = Piped(path, sys.stdin.buffer.read())
        except OSError as error:
            raise InputError(f"cannot read standard input: {error.strerror}") from None

    def save(self, old: SourceFile, new: SourceFile) -> None:
        self.piped = self.piped._replace(data=encoded(old, new, self.piped.data))

    def echo(self) -> None:
        """The editor replaces its text with this, so it is printed whole even if nothing was fixed."""
        sys.stdout.buffer.write(self.piped.data)
