"""Programs that use Hugging Face's `datasets`, which caches what their functions give."""

import subprocess
import sys

import pytest

WARM = ("numpy.random", "datasets")
MAPPING = """
import os, random
import datasets

def noisy(row):
    return {{"y": row["x"] + {noise}}}  # here

datasets.disable_progress_bars()
rows = datasets.Dataset.from_json("rows.jsonl", cache_dir="../cache")
print(list(rows.map(noisy, num_proc={workers})["y"]))
# file: rows.jsonl
{{"x": 1}}
{{"x": 2}}
"""


@pytest.mark.parametrize("workers", [None, 2])
def test_the_cache_hides_no_draw(warm, workers):
    found = warm.difference(MAPPING.format(noise="random.random()", workers=workers))
    assert found["rule"] == ("worker-rng" if workers else "unseeded-rng")


def test_plain_runs_are_misled_by_that_cache(warm):
    warm.identical(MAPPING.format(noise="1", workers=None))
    (warm.folder / "main.py").write_text(
        (warm.folder / "main.py").read_text().replace("+ 1", "+ int(os.urandom(4).hex(), 16)")
    )
    runs = [
        subprocess.run([sys.executable, "main.py"], cwd=warm.folder, capture_output=True, timeout=120) for _ in "ab"
    ]
    assert runs[0].stdout == runs[1].stdout != b""
    assert warm.verdict(None)["verdict"] == "different"
