"""Made-up projects in the shapes that could make a whole-program analysis blow up."""

from pathlib import Path

DRAW = "import random\n\n\ndef step(x):\n    return x + random.random()\n"
MAIN = '\n\nif __name__ == "__main__":\n    print(step({}))\n'


def call_chain(project: Path, size: int) -> None:
    """Each function calls the next, in another file every hundred."""
    for file in range(size // 100):
        steps = (f"\n\ndef step{n}(x):\n    return step{n + 1}(x + 1) * 2\n" for n in range(99, -1, -1))
        text = f"from m{file + 1} import step as step100\n{''.join(steps)}\n\nstep = step0\n"
        (project / f"m{file}.py").write_text(text)
    (project / f"m{size // 100}.py").write_text(DRAW)
    (project / "main.py").write_text("from m0 import step\n" + MAIN.format(0))


def call_lattice(project: Path, size: int) -> None:
    """Layers of twenty functions or more, each with three calls of the layer below: 3**50 paths."""
    width = size // 50
    (project / "m0.py").write_text(DRAW + "".join(f"\n\ndef f{n}(x):\n    return step(x)\n" for n in range(width)))
    for layer in range(1, 51):
        text = f"import m{layer - 1} as m\n"
        for n in range(width):
            a, b, c = (f"m.f{(3 * n + k) % width}" for k in range(3))
            text += f"\n\ndef f{n}(x):\n    if x:\n        return {a}(x) + {b}({n})\n    return {c}(x - 1)\n"
        (project / f"m{layer}.py").write_text(text)
    (project / "main.py").write_text("from m50 import f0 as step\n" + MAIN.format("input()"))


def import_cycle(project: Path, size: int) -> None:
    """A ring of modules, each of which also imports two others."""
    for n in range(size):
        imports = "".join(f"import m{other % size}\n" for other in (n + 1, n * 7 + 3, n - 1))
        (project / f"m{n}.py").write_text(f"{imports}{DRAW}\n\nSTART = step({n})\n")
    (project / "main.py").write_text("from m0 import step\n" + MAIN.format(0))


def many_scripts(project: Path, size: int) -> None:
    """Scripts that each run all of one library of 500 functions."""
    (project / "draw.py").write_text(DRAW)
    functions = (
        f"\n\ndef f{n}(x):\n    y = [x, {n}]\n    return "
        + (f"f{2 * n + 1}(y[0]) + f{2 * n + 2}(x)\n" if n < 249 else "step(x)\n" if n % 50 == 0 else "len(y)\n")
        for n in range(500)
    )
    (project / "library.py").write_text("from draw import step\n" + "".join(functions))
    for n in range(size):
        (project / f"run{n}.py").write_text("from library import f0 as step\n" + MAIN.format(n))


SHAPES = {
    "A chain of calls": (call_chain, 5000),
    "A lattice of calls": (call_lattice, 1000),
    "An import cycle": (import_cycle, 300),
    "Scripts over shared code": (many_scripts, 100),
}
