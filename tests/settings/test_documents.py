"""Settings files as source: their bytes, their limits, and what the command does with findings in them."""

import json
import subprocess
import sys

import pytest
from harness import commit_all, d9mlint, findings, write

LOADERS = {"yaml": "yaml.safe_load", "json": "json.load", "toml": "tomllib.load"}
PROGRAM = """import random, {module}
seed = {loader}(open("run.{suffix}", "rb"))["train"].get("seed")
if seed is not None and seed >= 0:
    random.seed(seed)
print(random.random())
"""
NULL = b"train:\n  seed: null\n"


def project(folder, data=NULL, suffix="yaml"):
    loader = LOADERS[suffix]
    write(folder, PROGRAM.format(module=loader.partition(".")[0], loader=loader, suffix=suffix))
    (path := folder / f"run.{suffix}").write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("yaml", "\ufeff# é\r\ntrain:\r\n  name: é😀\r\n  seed:   «~|42»   # Why.\r\n"),
        ("yaml", "---\ntrain: {name: 'é😀\u2028', seed: «Null|42»}"),
        ("yaml", "train:\r  seed:«| 42»\r  lr: 1\r"),
        ("yaml", "train:\n  seed: &seed «null|42»\ndata: {split_seed: *seed}\n"),
        ("yaml", "none: &none\ntrain:\n  seed: «*none|42»\n"),
        ("yaml", "train:\r\n  lr: 1  # Rate.«|\r\n  seed: 42»\r\n  more:\r\n    - a\r\n"),
        ("yaml", "train:\n    «|seed: 42\n    »more:\n      a: 1"),
        ("yaml", "train: {«|seed: 42»}\n"),
        ("json", '\ufeff{\r\n\t"train": {"é": "\\u00e9", "seed" : «null|42»}\r\n}'),
        ("json", '{"train": {\n    "lr": 1«|,\n    "seed": 42»\n}}\n'),
        ("json", '{"train": {"lr": [1]«|, "seed": 42»}}'),
        ("toml", 'text = """\n[train]\nseed = -1"""\n[[runs]]\nseed = -1\n[ "train" ] # [x]\nseed = «-1|42» # Off.\n'),
        ("toml", "day = 1979-05-27 07:32:00\ntrain = {lr = [1, {a = ']'}], seed = «-1|42»}\n"),
        ("toml", "[train]\r\nlr = 1 # Rate.«|\r\nseed = 42»\r\n\r\n[other]\r\n"),
    ],
)
def test_a_fix_keeps_every_other_byte(tmp_path, suffix, text):
    start, old, new, end = text.replace("«", "|").replace("»", "|").split("|")
    path = project(tmp_path, (start + old + end).encode(), suffix)
    assert d9mlint(tmp_path, "--fix").status == 0
    assert path.read_bytes() == (start + new + end).encode()


def test_a_null_that_another_key_shares_is_left(tmp_path):
    path = project(tmp_path, data := b"train:\n  seed: &none null\ncheckpoint: *none\n")
    d9mlint(tmp_path, "--fix")
    assert path.read_bytes() == data


BOMB = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"train: [", "not valid YAML at line"),
        (b"train: &a [*a]", "no complete anchor"),
        (b"train: \0", "not valid YAML"),
        (NULL.decode().encode("utf-16"), "UTF-16"),
        (b"train: \xe9", "wrong encoding"),
        (b"[" * 60, "nested more than 50 deep"),
        (BOMB.encode(), "more than 10,000 values"),
        (b"#" * 2**21, "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_doubt(tmp_path, data, cause):
    project(tmp_path, data)
    result = d9mlint(tmp_path, "--strict")
    assert (result.status, result.err) == (1, "")
    assert cause in result.out.partition("` could not be read: ")[2]


def test_broken_json_is_doubt_and_large_json_is_data(tmp_path):
    path = project(tmp_path, b'{"train": {},}', "json")
    assert "not valid JSON" in d9mlint(tmp_path).out
    path.write_text(json.dumps([0] * 20_000))
    assert "run.json" not in d9mlint(tmp_path).out


def test_an_optional_file_that_the_project_lacks_overrides_nothing(tmp_path):
    program = """
        import argparse, random, yaml
        parser = argparse.ArgumentParser()
        parser.add_argument("--config")
        parser.add_argument("--seed", default=1)
        if path := parser.parse_args().config:
            parser.set_defaults(**yaml.safe_load(open(path)))
        print(random.Random(parser.parse_args().seed).random())
    """
    write(tmp_path, program)
    assert findings(tmp_path, "--strict") == []


@pytest.mark.parametrize(
    "text",
    [
        "a0: {x: 1}\n"
        + "".join(f"a{n + 1}:\n" + "".join(f"  k{k}: ${{a{n}}}\n" for k in range(20)) for n in range(12)),
        "".join(f"{a}:\n" + "".join(f"  k{k}: ${{{b}}}\n" for k in range(20)) for a, b in ("ab", "ba", "cc")),
        "".join(f"a{n}: ${{a{n + 1}}}${{a{n + 1}}}\n" for n in range(2000)) + "a2000: ${a0}x\n",
        "? [1, 2]\n: 3\n~: 1\n2001-01-01: 2\nyes: !!int x\n"
        "defaults: [1, [2], {3: 4}, ../../a, run, {'': ''}]\n_target_: 7\n",
    ],
    ids=["doubling", "circles", "a long chain", "odd keys"],
)
def test_odd_settings_are_followed_to_an_end(tmp_path, text):
    program = """
        import hydra, random
        from omegaconf import OmegaConf
        @hydra.main(config_path=".", config_name="run")
        def main(cfg):
            hydra.utils.instantiate(cfg := OmegaConf.merge(cfg, cfg))
            print(random.Random(cfg.seed).random())
        main()
    """
    write(tmp_path, program)
    (tmp_path / "run.yaml").write_text(f"seed: null\n{text}")
    assert findings(tmp_path) == [("run.yaml", 1, "entropy-seed")]


def test_a_tag_is_never_constructed(tmp_path):
    project(tmp_path, b"made: !!python/object/apply:os.mkdir [ran]\n" + NULL)
    assert findings(tmp_path) == [("run.yaml", 3, "entropy-seed")]
    assert not (tmp_path / "ran").exists()


def test_a_missing_file_is_doubt(tmp_path):
    project(tmp_path).unlink()
    assert "run.yaml" in d9mlint(tmp_path).out


def test_a_link_out_of_the_project_is_not_read(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (path := project(folder)).rename(tmp_path / "outside.yaml")
    path.symlink_to(tmp_path / "outside.yaml")
    assert "outside the project" in d9mlint(folder, "--strict").out


def test_suppressions(tmp_path):
    path = project(tmp_path, b"train:\n  seed: null  # d9mlint: ignore[entropy-seed]\n")
    assert findings(tmp_path, "--report-unused-suppressions") == []
    path.write_text(path.read_text().replace("null", "1"))
    assert findings(tmp_path, "--report-unused-suppressions") == [("run.yaml", 2, "unused-suppression")]
    project(tmp_path, b'{"train": {"seed": null}}', "json")
    code = tmp_path / "main.py"
    code.write_text(code.read_text().replace(">= 0:", ">= 0:  # d9mlint: ignore[entropy-seed]"))
    assert findings(tmp_path) == []


def test_a_baseline(tmp_path):
    path = project(tmp_path)
    d9mlint(tmp_path, "--baseline", "known.json", "--write-baseline")
    path.write_bytes(b"lr: 1\n" + NULL)
    assert findings(tmp_path, "--baseline", "known.json") == []
    path.write_bytes(NULL.replace(b"null", b"1"))
    assert "1 problem now gone" in d9mlint(tmp_path, "--baseline", "known.json").out


def test_every_format_has_the_place(tmp_path):
    project(tmp_path)
    for _ in range(2):  # The second time from the cache.
        shown = {name: d9mlint(tmp_path, "--output-format", name).out for name in ("full", "github", "json", "sarif")}
        assert shown["full"].startswith("run.yaml:2:9: entropy-seed") and "2 |   seed: null" in shown["full"]
        assert "file=run.yaml,line=2,endLine=2,col=9,endColumn=13" in shown["github"]
        (edit,) = json.loads(shown["json"])[0]["fix"]["edits"]
        assert (edit["content"], edit["location"]) == ("42", {"row": 2, "column": 9})
        (change,) = json.loads(shown["sarif"])["runs"][0]["results"][0]["fixes"][0]["artifactChanges"]
        assert change["artifactLocation"]["uri"] == "run.yaml"


def test_the_cache_follows_each_change(tmp_path):
    path = project(tmp_path)
    for data, rows in ((NULL, [2]), (NULL.replace(b"null", b"1111"), []), (None, []), (b"\n" + NULL, [3])):
        path.write_bytes(data) if data else path.unlink()
        assert [row for _, row, _ in findings(tmp_path)] == rows


def test_naming_the_settings_file_alone_checks_the_program(tmp_path):
    project(tmp_path)
    write(tmp_path, "# file: other.yaml\n[[ broken\n")
    commit_all(tmp_path)
    assert findings(tmp_path, "run.yaml") == findings(tmp_path, "main.py") == [("run.yaml", 2, "entropy-seed")]
    assert d9mlint(tmp_path, "other.yaml") == (0, "", "")
    assert d9mlint(tmp_path, "--fix", "run.yaml").status == 0


def test_pyyaml_is_imported_only_for_a_file_that_the_program_loads(tmp_path):
    project(tmp_path, b'{"train": {"seed": 1}}', "json")
    (tmp_path / "other.yaml").write_bytes(NULL)
    script = "import sys; from d9mlint.commands.main import main; sys.exit(main([]) or 'yaml' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=60)
