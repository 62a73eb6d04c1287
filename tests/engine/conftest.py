import pytest

from d9mlint.engine import analyser


@pytest.fixture
def analysed(monkeypatch):
    """The names of the files in each part that is analysed anew, in this process, with the cache on."""
    parts, analyse_part = [], analyser.analyse_part

    def counting(part):
        if not part.settings.no_cache:
            parts.append(sorted(path.name for path in part.files))
        return analyse_part(part)

    monkeypatch.setattr(analyser, "analyse_part", counting)
    return parts
