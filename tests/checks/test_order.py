"""Sets, listings and completion order: only an order that reaches a result is reported."""

import pytest
from harness import assert_findings, cases

PROGRAMS = """
--- reductions that hide a set's order
words = set("a b c".split())
print(len(words), min(words), any(w.islower() for w in words), sum(len(w) for w in words))
print({w[0] for w in words} == words)
--- a list that is sorted before it is read
names = []
for word in set("a b c".split()):
    names.append(word)
names.sort()
print(names[0])
--- counting into a dict
counts = {}
for word in set("a b c".split()):
    counts[word] = counts.get(word, 0) + 1
print(counts["a"])
--- a set in an error message
missing = set("a b".split()) - {"a"}
if missing:
    raise ValueError(", ".join(missing))
print(1)
--- items that are not known
import json
print(list(set(json.load(open("ids.json")))))
--- a hash as an identity
class Key:
    def __hash__(self):
        return hash("key")
seen = set()
seen.add(hash("text"))
print(hash("a") == hash("b"), len(seen))
--- a float sum
total = 0.0
for word in set("a b c".split()):  # finding: unordered-iteration
    total += 1 / len(word)
print(total)
--- a list that each step updates
residual = [1.0, 2.0]
for word in {"a", "bb"}:  # finding: unordered-iteration
    residual = [value / 2 + len(word) for value in residual]
print(residual)
--- numbering by length
ids = {}
for word in {"a", "b"}:  # finding: unordered-iteration
    ids[word] = len(ids)
print(ids["a"])
--- a draw for each item
import random
random.seed(0)
weights = {word: random.random() for word in {"a", "b"}}  # finding: unordered-iteration
print(weights["a"])
--- ties in a vote
votes = "a b a b".split()
print(max(set(votes), key=votes.count))  # finding: unordered-iteration
--- a set that another function returns
def labels(text):
    return set(text.split())
print("-".join(labels("a b")))  # finding: unordered-iteration
--- one item of several
print({"a", "b"}.pop())  # finding: unordered-iteration
--- a layer for each name
import torch
torch.manual_seed(0)
print(torch.nn.ModuleDict({name: torch.nn.Linear(1, 1) for name in {"a", "b"}}))  # finding: unordered-iteration
--- the futures that wait() gives
from concurrent.futures import ThreadPoolExecutor, wait
pool = ThreadPoolExecutor()
done, _ = wait([pool.submit(abs, n) for n in range(9)])
print([future.result() for future in done])  # finding: unordered-iteration
--- a counter that only shows progress
import os
for count, name in enumerate(os.listdir("data")):
    print(count, "done")
    os.remove(name)
--- a record for each file
import glob
for path in glob.glob("*.pdf"):
    page = {"index": 0}
    page["index"] += 1
    page["name"] = f"{path}.png"
--- the only match
import glob
matches = glob.glob("*.ckpt")
assert len(matches) == 1
print(matches[0])
--- a walk that is sorted in place
import os
paths = []
for root, folders, files in os.walk("data"):
    folders.sort()
    paths += sorted(files)
print(paths[:3])
--- a walk whose folders are not sorted
import os
paths = []
for root, folders, files in os.walk("data"):  # finding: unsorted-listing
    paths += sorted(files)
print(paths[:3])
--- a library's dataset
from glob import glob as find
class Images:
    def __init__(self, folder):
        self.paths = [path for path in find(folder) if path]  # finding: unsorted-listing
    def __getitem__(self, index):
        return self.paths[index]
--- a seeded shuffle of a listing
import os, random
names = os.listdir("data")  # finding: unsorted-listing
random.Random(0).shuffle(names)
--- results that are sorted afterwards
from multiprocessing import Pool
if __name__ == "__main__":
    print(sorted(Pool().imap_unordered(abs, range(9))))
--- threads that append
import threading
results = []
for number in range(4):
    threading.Thread(target=results.append, args=(number,)).start()  # finding: completion-order
print(results)
--- one producer for each epoch
import queue, random, threading
random.seed(0)
def produce(batches):
    batches.put(random.random())
for epoch in range(3):
    batches = queue.Queue()
    threading.Thread(target=produce, args=(batches,)).start()
    print(batches.get())
--- the mode overrides tf.data's setting
import tensorflow as tf
tf.config.experimental.enable_op_determinism()
print(list(tf.data.Dataset.range(9).map(abs, num_parallel_calls=2, deterministic=False)))
"""


@pytest.mark.parametrize("program", **cases(PROGRAMS))
def test_order(tmp_path, program):
    assert_findings(tmp_path, program)
