"""Reading and decoding files, and replacing them so that each is either old or new whatever fails."""

import atexit
import codecs
import contextlib
import io
import os
import re
import stat
import sys
import threading
import tokenize
from pathlib import Path

from d9mlint.source.errors import InputError
from d9mlint.source.files import SourceFile, display
from d9mlint.source.notebooks import Notebook
from d9mlint.source.parser import MAX_CODE

MAX_NOTEBOOK = 256 * 2**20  # Outputs take most of it.
MAX_OTHER = 32 * 2**20
_UTF_16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)

# The command works in a daemon thread, which Python drops after Ctrl-C without running its `finally` blocks. So the
# exit waits for a write that has begun, and lets no other begin.
_writing = threading.Lock()
atexit.register(_writing.acquire)


def read_bytes(path: Path, limit: int = MAX_OTHER) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
            raise InputError(f"{display(path)}: cannot read: not a regular file")
        if status.st_size > limit:
            raise InputError(f"{display(path)}: not checked: the file is larger than the limit of {limit >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{display(path)}: cannot read: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{display(path)}: cannot read: {error}") from None


def read_code(path: Path) -> bytes:
    """The bytes of a Python file or a notebook."""
    return read_bytes(path, MAX_NOTEBOOK if path.suffix == ".ipynb" else MAX_CODE)


def read_source(path: Path, data: bytes | None = None) -> SourceFile:
    """`data` stands in for what is on the disk."""
    data = read_code(path) if data is None else data
    if path.suffix == ".ipynb":
        encoding = utf_8_of(data)
        return Notebook(path, decode(path, data, encoding), encoding)
    encoding = _declared_encoding(path, data)
    return SourceFile(path, decode(path, data, encoding, "save the file as UTF-8 or declare its encoding"), encoding)


def utf_8_of(data: bytes) -> str:
    """The codec that writes a byte order mark back only if there was one."""
    return "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"


def decode(path: Path, data: bytes, encoding: str = "utf-8-sig", remedy: str = "save the file as UTF-8") -> str:
    if data.startswith(_UTF_16):
        raise InputError(f"{display(path)}:1: wrong encoding: the file is in UTF-16; save it as UTF-8")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        row, byte = error.object.count(b"\n", 0, error.start) + 1, error.object[error.start]
        cause = f"byte 0x{byte:02x} is not valid {encoding.removesuffix('-sig')}"
        raise InputError(f"{display(path)}:{row}: wrong encoding: {cause}; {remedy}") from None
    except (LookupError, UnicodeError):
        raise InputError(f"{display(path)}:1: wrong encoding: the file cannot be read as {encoding}") from None


def _declared_encoding(path: Path, data: bytes) -> str:
    # `readline` does not stop at a bare carriage return, and `tokenize` wants UTF-8 even on the coding line itself.
    head = re.sub(rb"\r\n?", b"\n", data[:4096])
    mark = codecs.BOM_UTF8 if head.startswith(codecs.BOM_UTF8) else b""
    head = mark + re.sub(rb"[\0\x80-\xff]", b"?", head[len(mark) :])
    try:
        return tokenize.detect_encoding(io.BytesIO(head).readline)[0]
    except SyntaxError as error:
        cause = "the coding line contradicts the byte order mark" if "problem" in error.msg else error.msg
        raise InputError(f"{display(path)}:1: wrong encoding: {cause}") from None


def encoded(old: SourceFile, new: SourceFile, current: bytes) -> bytes:
    """The bytes that are to replace `current`, from which `old` was read."""
    name = display(old.path)
    if current.decode(old.encoding, errors="replace") != old.content:
        raise InputError(f"{name}: not fixed: the file changed while it was being checked")
    try:
        if current != old.content.encode(old.encoding):
            raise InputError(
                f"{name}: not fixed: writing it in {old.encoding} would change other bytes; save it as UTF-8"
            )
        return new.content.encode(old.encoding)
    except UnicodeEncodeError:
        raise InputError(f"{name}: not fixed: the fix cannot be written in {old.encoding}") from None


def write_source(old: SourceFile, new: SourceFile) -> None:
    try:
        replace_file(old.path, encoded(old, new, old.path.read_bytes()))
    except OSError as error:
        raise InputError(f"{display(old.path)}: not fixed: {cause_of(error)}") from None


def cause_of(error: OSError) -> str:
    """Why `replace_file` failed."""
    return f"cannot write: {error.strerror}" if error.strerror else str(error)


def replace_file(path: Path, data: bytes) -> None:
    """Create or replace a file in one step. It keeps its mode and, if it may, its owners. A link to it stays one."""
    target = Path(os.path.realpath(path))
    status = target.stat() if os.path.lexists(target) else None
    if status and not os.access(target, os.W_OK):
        raise OSError("the file is read-only")
    swap_in(target, data, status)


def swap_in(target: Path, data: bytes, status: os.stat_result | None = None, *, is_durable: bool = True) -> None:
    """Put a new file in the place of whatever has this name. What can be made again need not be `is_durable`."""
    with _writing:
        _swap_in(target, data, status, is_durable)


def _swap_in(target: Path, data: bytes, status: os.stat_result | None, is_durable: bool) -> None:
    temporary = target.with_name(f".d9mlint-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if status else 0o666)) as out:
            out.write(data)
            out.flush()
            if is_durable:
                os.fsync(out.fileno())
        if status:
            _copy_access(status, temporary)
        os.replace(temporary, target)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def _copy_access(status: os.stat_result, path: Path) -> None:
    if sys.platform != "win32":
        for owner in ((-1, status.st_gid), (status.st_uid, -1)):  # A member may set the group, but only root the owner.
            with contextlib.suppress(OSError):
                os.chown(path, *owner)
    if path.stat().st_mode != status.st_mode:  # A share or a bucket may give all files one mode, and refuse to set it.
        os.chmod(path, stat.S_IMODE(status.st_mode))
