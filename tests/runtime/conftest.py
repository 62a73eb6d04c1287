import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def run(tmp_path):
    """Run source as `train.py` in a new process, for what depends on import order or cannot be undone."""

    def run(source, *args, status=0, **variables):
        (tmp_path / "train.py").write_text(textwrap.dedent(source).lstrip("\n"))
        result = subprocess.run(
            [sys.executable, "train.py", *args],
            cwd=tmp_path,
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == status, result.stderr
        return result

    return run
