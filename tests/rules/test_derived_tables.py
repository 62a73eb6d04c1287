"""The tables agree with the libraries that are installed, and the tool that derives them sees what it should."""

import inspect
import pkgutil
import re
import sys
import textwrap
from importlib import metadata, util

import pytest
from packaging.version import Version

from d9mlint.tables import reader
from tools.derive import coverage, manual
from tools.derive.conditions import condition
from tools.derive.notes import USE
from tools.derive.observer import observe, open_tables
from tools.derive.subjects import SUBJECTS

pytestmark = pytest.mark.filterwarnings("ignore")

TABLES = open_tables(with_derived=True)
SAMPLES = {
    "gymnasium": r"spaces\.(Discrete|Text)|random_map",
    "imblearn": r"Random(Over|Under)Sampler$|TomekLinks$",
    "networkx": r"^networkx\.(\w*random_graph|betweenness_centrality|spring_layout)$",
    "polars": r"Series\.(sample|shuffle)|set_random_seed",
}
ACME = """
import os, random, socket
import numpy as np

def pick(n, replace=False, seed=None):
    return np.random.RandomState(seed).rand() if seed is not None else np.random.rand() if replace else n
def idle(seed=None):
    np.random.rand()
    return 1
def fresh(n, rng=None):
    return np.random.default_rng(rng).random(n)
def prepare(seed):
    random.seed(seed)
class Jitter:
    def __call__(self, x):
        return x + random.random()
class Reduce:
    def __init__(self, random_state=None):
        self.random_state = random_state
    def fit(self, X, y):
        self.start = np.random.rand() if len(X) > 500 else 0
        return self
def fussy(thing):
    thing.open()
    return random.random()
def endless(seed=None):
    while True:
        pass
def fatal(seed=None):
    os._exit(1)
def greedy(seed=None):
    return bytearray(8 << 30), np.random.rand()
def chatty(seed=None):
    socket.socket().close()
    return np.random.rand()
def messy(seed=None):
    open(os.path.join(os.path.dirname(__file__), "litter"), "w").close()
def fetch_rows(seed=None):
    return np.random.rand()
"""


def derived_for_installed(module):
    """A release older than the one that the table was derived from may lack some of its names."""
    if util.find_spec(module) is None:
        pytest.skip(f"{module} is not installed")
    library = TABLES.library_of(module)
    wanted = re.search(r"# \S+ (\S+):", (reader.DERIVED / f"{module}.toml").read_text())[1]
    for name in (*library.distributions, library.library, f"{library.library}-cpu"):
        for found in metadata.distributions(name=name):
            if Version(found.version.partition("+")[0]) < Version(wanted):
                pytest.skip(f"{module} is older than {wanted}")
    return reader.derived(library)


def resolve(name):
    for real, shown in SUBJECTS[name.partition(".")[0]].extras:
        name = real + name.removeprefix(shown) if name.startswith(f"{shown}.") else name
    others = (alias + name.removeprefix(to) for alias, to in TABLES.aliases.items() if f"{name}.".startswith(f"{to}."))
    for spelling in (name, *others):
        try:
            return pkgutil.resolve_name(spelling)
        except (ImportError, AttributeError, ValueError):
            continue
    return None


@pytest.mark.parametrize("module", sorted(path.stem for path in reader.DERIVED.glob("*.toml")))
def test_each_seed_is_where_the_table_says(module, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    table = derived_for_installed(module)
    names = {name for row in table.rows if row.seed for name in row.names}
    names |= set(reader.expand_all(name for names in table.positions.values() for name in names))
    wrong = []
    for name in sorted(names):
        if (target := resolve(name)) is None:
            continue  # It is reached by another path, or only through an alias that is gone.
        parameters = inspect.signature(target).parameters if not inspect.isbuiltin(target) else {}
        order = [p.name for p in parameters.values() if p.kind < p.VAR_POSITIONAL and p.name not in ("self", "cls")]
        for row in TABLES.rows(name):
            for seed in row.seed[:1]:
                is_misplaced = seed in order and row.positional[order.index(seed) :][:1] != [seed]
                wrong += [name] * (is_misplaced or (row in table.rows and bool(parameters) and seed not in parameters))
    assert wrong == []
    assert sum(resolve(name) is None for name in names) <= len(names) // 20


@pytest.mark.parametrize("module", SAMPLES)
def test_a_fresh_run_agrees_with_the_rows(module):
    derived_for_installed(module)
    notes = [note for note in observe(module, SAMPLES[module]) if note.ran]
    assert any(note.draws for note in notes)
    assert [note.names[0] for note in notes if coverage.matters(note) and not coverage.is_covered(note, TABLES)] == []
    for note in notes:
        if not note.draws and (USE in note.ran or note.kind == "function"):
            rows = TABLES.rows(coverage.spelled(note, TABLES))
            assert not [row for row in rows if row.draws in TABLES.streams and not (row.when or row.may)], note.names


def test_each_row_is_found_by_its_names():
    for library in reader.builtin():
        for name in (name for row in library.rows for name in row.names):
            top = name.partition(".")[0]
            is_standard = library.library == "python" and top in sys.stdlib_module_names
            assert top in library.modules or name in library.foreign or is_standard, name
        TABLES.entries(library)


@pytest.mark.parametrize("page", manual.LISTS, ids=lambda page: page.name)
def test_the_manual_lists_the_tables(page):
    assert page.read_text("utf-8") == manual.updated(page), "run `python -m tools.derive.manual`"


@pytest.fixture(scope="module")
def acme(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    (folder / "acme.py").write_text(textwrap.dedent(ACME))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder))
        return folder, {note.names[0].removeprefix("acme."): note for note in observe("acme")}


@pytest.mark.parametrize(
    ("name", "draws"),
    [
        ("pick", [("numpy", "make", "measured", "replace", False)]),
        ("idle", []),
        ("fresh", [("entropy", "make", "measured", "", False)]),
        ("Jitter", [("random", "use", "measured", "", False)]),
        ("Reduce", [("numpy", "use", "measured", "", True)]),
        ("fussy", [("random", "make", "source", "", False)]),
    ],
)
def test_the_tool_finds_each_kind_of_draw(acme, name, draws):
    note = acme[1][name]
    assert [(d.stream, d.stage, d.basis, condition(note, d)[0], d.large) for d in note.draws] == draws


def test_the_tool_finds_a_seed_call(acme):
    assert acme[1]["prepare"].seeds == ["random"]


def test_the_tool_confines_what_it_runs(acme):
    folder, notes = acme
    assert [name for name in ("endless", "fatal", "greedy", "chatty", "messy") if notes[name].ran] == []
    assert "fetch_rows" not in notes
    assert not (folder / "litter").exists()
