import pytest


@pytest.fixture(autouse=True)
def verdicts(tmp_path, monkeypatch):
    """An empty cache, so that no test reads or writes the user's."""
    monkeypatch.setenv("D9M_CACHE_DIR", str(tmp_path / "verdicts"))
    return tmp_path / "verdicts"
