"""Random programs, saved in random forms: `--fix` does the same to each form, and keeps every byte that it can."""

import difflib
import json
import random
import re

import pytest
from harness import d9mlint
from notebooks import notebook, sources_of

HEADS = [
    "import glob, os, random\nimport time\nimport numpy as np\n",
    '"""Train."""\nfrom __future__ import annotations\n\nimport glob\nimport os, random, time\n\nimport numpy as np\n',
]
# A fix may rewrite only the lines that end in `#!`.
BLOCKS = [
    "print('é', random.random())\n",
    "größe = np.random.rand(3); print(größe)\n",
    "größe = 'é'; print(größe, os.listdir('ü')[0])  #!\n",
    "for name in glob.glob(  #!\n    '*.png',  # Café.\n):  #!\n    print(name)\n",
    "rng = np.random.default_rng()  #!\nprint(rng.random())\n",
    "def make():\n    '''Doc\n    é.'''\n    return np.random.default_rng()  #!\n"
    "for _ in range(3): print(make().random())\n",
    "print(list({'é', 'b', 'c'}))  #!\n",
    "print(random.random())\nrandom.seed(1)  #!\n",
    "np.random.seed(int(time.time()))  #!\nprint(np.random.rand())\n",
    "np.random.seed = 0  #!\nprint(np.random.rand())\n",
    "if len(os.environ) > \\\n        1:\n    # A comment.\n    print(random.choice('ab'))\n",
    "import torch\nx = torch.rand(2, requires_grad=True).cuda()\nx.cumsum(0).sum().backward()  #!\n",
    "text = '''\n# random.random()\n%é\n'''\n",
    "\n# A note.\nN = 3\n",
]
MAGICS = ["%matplotlib inline", "!echo 'é", "%%bash\nls (", "## Notes"]


def program(rng):
    blocks = [rng.choice(BLOCKS[:10]), *rng.sample(BLOCKS, rng.randint(0, 3))]
    rng.shuffle(blocks)
    if rng.random() < 0.3:
        body = re.sub(r"(?m)^(?=.)", "    ", "".join(blocks))
        blocks = [f"def main():\n{body}", "if __name__ == '__main__':\n    main()\n"]
    return [rng.choice(HEADS), *blocks]


def reshaped(rng, lines):
    """The same program with other indentation and line ends, and with form feeds."""
    indent, ends = rng.choice(["    ", "\t", "  "]), rng.choice([["\n"], ["\r\n"], ["\r"], ["\n", "\r\n"]])
    for number, line in enumerate(lines, 1):
        line = re.sub(r"^(    )+", lambda found: indent * (len(found[0]) // 4), line)
        feed = "\f" * (line.startswith(("print", "def", "for", "if", "import", "random", "np")) and rng.random() < 0.2)
        yield feed + line + ("" if number == len(lines) and rng.random() < 0.5 else rng.choice(ends))


def run(folder, name, data):
    """The findings, and the bytes after a fix that a second one does not change."""
    folder.mkdir()
    (folder / "pyproject.toml").write_text("[tool.d9mlint]\nplain-fixes = false\nno-cache = true\n")
    (folder / name).write_bytes(data)
    found = json.loads(d9mlint(folder, "--output-format", "json").out)
    assert d9mlint(folder, "--fix").err == ""
    fixed = (folder / name).read_bytes()
    assert " fixed, " not in d9mlint(folder, "--fix").out
    assert (folder / name).read_bytes() == fixed
    assert (fixed != data) == any(finding["fix"] for finding in found)
    return found, fixed


def kept_lines(before, after):
    """Pairs of indices of the lines that are unchanged, which must be all that no fix is about."""
    blocks = difflib.SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks()
    pairs = [(old + step, new + step) for old, new, size in blocks for step in range(size)]
    lost = (line for index, line in enumerate(before) if index not in dict(pairs) and line not in after)
    assert [line for line in lost if not (line.endswith("#!") or "import" in line or "; " in line)] == []
    return pairs


@pytest.mark.parametrize("seed", range(20))
def test_a_script_in_any_form(tmp_path, seed):
    rng = random.Random(seed)
    encoding = rng.choice(["utf-8", "utf-8-sig", "latin-1"])
    lines = "".join(["# coding: latin-1 é\n" if encoding == "latin-1" else "# A script.\n", *program(rng)]).splitlines()
    lines[0], first = "# A script.", lines[0]
    clean_found, clean = run(tmp_path / "clean", "a.py", "\n".join([*lines, ""]).encode())
    shaped = list(reshaped(rng, [first, *lines[1:]]))
    found, fixed = run(tmp_path / "a b", "a.py", "".join(shaped).encode(encoding))

    def named(findings, text):
        places = ((f["code"], f["location"]["row"], f["location"]["column"]) for f in findings)
        return [(code, row, text[row - 1][column - 1 :].strip()) for code, row, column in places]

    assert named(found, shaped) == named(clean_found, lines)
    assert fixed.startswith(shaped[0].encode(encoding))
    text = fixed.decode(encoding)
    compile(text, "a.py", "exec")
    after, clean_after = re.findall(r"[^\r\n]*(?:\r\n?|\n)|.+", text), clean.decode().splitlines()
    assert [line.strip() for line in after[1:]] == [line.strip() for line in clean_after[1:]]
    for old, new in kept_lines(lines, clean_after):
        if lines[old].startswith("import") and shaped[old] in after:  # The match may be its twin, which a fix added.
            continue
        assert after[new] == shaped[old] or (old == len(lines) - 1 and after[new].rstrip("\r\n") == shaped[old])
    assert set(re.findall(r"\r\n?|\n", text)) <= set(re.findall(r"\r\n?|\n", "".join(shaped)))


@pytest.mark.parametrize("seed", range(12))
def test_a_notebook_in_any_form(tmp_path, seed):
    rng = random.Random(seed)
    blocks, end = program(rng), rng.choice(["\n", "\r\n"])
    layout = {"indent": rng.choice([1, 2, None]), "ensure_ascii": rng.random() < 0.5, "as_lines": rng.random() < 0.7}
    cells = []
    for block in blocks:
        cells += rng.sample(MAGICS, rng.randint(0, 1))
        cells.append((rng.choice(["", "", "%%time\n"]) + block[: rng.choice([-1, None])]).replace("\n", end))
    found, fixed = run(tmp_path / "book", "a.ipynb", notebook(*cells, **layout).encode())
    script_found, _ = run(tmp_path / "script", "a.py", "".join(blocks).encode())
    assert [f["code"] for f in found] == [f["code"] for f in script_found]
    sources = sources_of(fixed)
    assert fixed == notebook(*sources, **layout).encode()
    for old, new in zip(cells, sources, strict=True):
        kept_lines(old.splitlines(), new.splitlines())
        if old in MAGICS:
            assert new == old
        else:
            assert new.startswith("%%time") == old.startswith("%%time")
            compile(new.removeprefix("%%time"), "cell", "exec")
