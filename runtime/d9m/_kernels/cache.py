"""Keep verdicts on disk, one small JSON file each. Any failure only costs the time to read the code again."""

import contextlib
import hashlib
import json
import os
import sys
import tempfile
from pathlib import Path

VERSION = 1  # Raise it with any change to what `ptx`, `sass` or `flow` report.


def load(key: bytes) -> dict[str, str] | None:
    try:
        path = _path(key)
        entry = json.loads(path.read_bytes())
        suspects = entry["suspects"]
        if entry["check"] == _check(path, suspects) and all(isinstance(each, str) for each in suspects.values()):
            return dict(suspects)
    except (OSError, RuntimeError, ValueError, LookupError, TypeError, AttributeError):
        pass
    return None


def store(key: bytes, suspects: dict[str, str]) -> None:
    with contextlib.suppress(OSError, RuntimeError):  # `Path.home` raises the second for a user with no home.
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
        try:
            with open(handle, "w", encoding="utf-8") as file:
                json.dump({"suspects": suspects, "check": _check(path, suspects)}, file)
            os.replace(draft, path)
        except BaseException:
            os.unlink(draft)
            raise


def _check(path: Path, suspects: object) -> str:
    """Damage that leaves valid JSON must not pass a kernel."""
    return hashlib.sha256(json.dumps([path.name, suspects]).encode()).hexdigest()


def _path(key: bytes) -> Path:
    folder = os.environ.get("D9M_CACHE_DIR")
    if not folder:
        base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
        folder = os.path.join(base or Path.home() / ".cache", "d9m")
    return Path(folder, f"kernels-v{VERSION}", f"{hashlib.sha256(key).hexdigest()}.json")
