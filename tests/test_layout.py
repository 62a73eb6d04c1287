"""What each package may import."""

import ast
import functools
import graphlib
import subprocess
import sys

import pytest
from harness import ROOT, write

FRAMEWORKS = {"jax", "keras", "numpy", "tensorflow", "torch"}

# Each part of a package, and the parts that it may import.
ANALYZER = ["source", "tables", "analysis", "checks", "fixes", "engine"]
LAYERS = {
    "d9m": {
        "_core": "",
        "_kernels": "",
        "_startup": "",
        "_ops": "_core _kernels",
        **dict.fromkeys(["tf", "torch", "torchvision"], "_core _ops"),
        "_adapters": "_core _kernels _ops",
        "_guard": "_core _adapters _startup",
        "_seeder": "_core _adapters",
        "_record": "_core _adapters",
        "__init__": "_core _guard _seeder",
        "_census": "_core _adapters __init__",
        "_host": "_core _adapters _census _guard _startup",
    },
    "d9mlint": {
        **{part: " ".join(["__init__", *ANALYZER[:place]]) for place, part in enumerate(ANALYZER)},
        "report": " ".join(["__init__", *ANALYZER]),
        **dict.fromkeys(["verify", "census"], " ".join(["__init__", *ANALYZER, "report"])),
        "commands": " ".join(["__init__", *ANALYZER, "report", "verify", "census"]),
        "pytest_plugin": "",
        "__init__": "",
        "__main__": "commands",
    },
}
# Only libcst knows the newest grammar, and only the fixer may import it.
EXCEPTIONS = {("d9mlint.source.parser", "d9mlint.fixes.syntax")}


@functools.cache
def graph():
    """For each of our modules, the modules that it imports anywhere in its code."""
    files = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for root, package in ((ROOT, "d9mlint"), (ROOT / "runtime", "d9m"))
        for path in (root / package).rglob("*.py")
    }
    found = {module: set() for module in files}
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found[module] |= {each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{each.name}" for each in node.names)
                found[module] |= {name if name in files else node.module for name in names}
    return found


def edges(package):
    found = [(module, name) for module, names in graph().items() if top(module) == package for name in sorted(names)]
    assert found
    return found


def top(module):
    return module.partition(".")[0]


def part(module):
    return f"{module}.__init__".split(".")[1]


@pytest.mark.parametrize("package", LAYERS)
def test_each_part_imports_only_those_below_it(package):
    inner = [(module, name) for module, name in edges(package) if top(name) == package and part(name) != part(module)]
    assert {
        (module, name) for module, name in inner if part(name) not in LAYERS[package][part(module)].split()
    } <= EXCEPTIONS


def test_the_runtime_has_no_circle():
    graphlib.TopologicalSorter({name: needs for name, needs in graph().items() if top(name) == "d9m"}).prepare()


def test_only_adapters_and_ops_import_more_than_the_standard_library():
    foreign = [(module, name) for module, name in edges("d9m") if top(name) not in {*sys.stdlib_module_names, "d9m"}]
    assert {part(module) for module, name in foreign if name not in ("tomli", "tomllib")} <= {
        "_adapters",
        "_ops",
        "tf",
        "torch",
        "torchvision",
    }
    assert {"d9mlint", "libcst"}.isdisjoint(top(name) for _, name in foreign)


def test_the_analyzer_imports_no_framework_and_one_door_to_the_runtime():
    assert FRAMEWORKS.isdisjoint(top(name) for _, name in edges("d9mlint"))
    assert {name for _, name in edges("d9mlint") if top(name) == "d9m"} == {"d9m", "d9m._host"}


def test_only_the_fixer_imports_libcst():
    assert {part(module) for module, name in edges("d9mlint") if top(name) == "libcst"} == {"fixes"}


def test_a_check_loads_no_framework_and_runs_none_of_the_users_code(tmp_path):
    write(tmp_path, "import torch\nopen('ran', 'w')\nprint(torch.nn.Conv2d(1, 1, 1).cuda()(0).backward())\n")
    script = "import sys; from d9mlint.commands.main import main; main([]); print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Found 2 problems" in done.stdout
    assert {*FRAMEWORKS, "d9m", "libcst"}.isdisjoint(done.stderr.split())
    assert not (tmp_path / "ran").exists()


def test_guard_can_be_imported_from_d9mlint():
    import d9m
    from d9mlint import guard

    assert guard is d9m.guard
