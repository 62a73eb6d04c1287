"""Sets, listings and completion order: only an order that reaches a result is reported."""

import pytest
from harness import assert_findings, cases, fix, output, write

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
--- labels from a csv file
import csv
names = {row[1] for row in csv.reader(open("a.csv"))}
print(list(names)[0])  # finding: unordered-iteration
--- a column of text in an array
import numpy as np
table = np.genfromtxt("cora.content", dtype=np.dtype(str))
print(list(set(table[:, -1]))[:2])  # finding: unordered-iteration
print(dict(enumerate(set(table[:, 0].astype(int)))))
--- labels of unknown type that are numbered
import datasets, json, pandas as pd
frame, ids = pd.read_csv("a.csv"), {}
print(dict(zip(set(frame.breed), range(99))))  # finding: unordered-iteration
for tag in {item["tag"] for item in json.load(open("a.json"))}:  # finding: unordered-iteration
    ids[tag] = len(ids)
kinds = list(set(datasets.load_dataset("a")["train"]["intent"]))  # finding: unordered-iteration
print(kinds.index("refund"))
--- labels that are numbered by position or by a library
import datasets, json
tags = list({row["tag"] for row in json.load(open("a.json"))})  # finding: unordered-iteration
print({tags[number]: number for number in range(len(tags))})
print(datasets.ClassLabel(names=list(set(json.load(open("b.json"))))))  # finding: unordered-iteration
--- labels that are numbers, or are only drawn in colours
import numpy as np, torch, plots
print({c: i for i, c in enumerate(set(np.load("y.npy").tolist()))}, dict(enumerate(set(torch.ones(3).tolist()))))
print(dict(enumerate(set(np.loadtxt("y.txt")))), dict(enumerate({int(row) for row in plots.rows})))
for number, cluster in enumerate(set(plots.clusters())):
    plots.scatter(cluster, colour=number)
--- a norm over a set of tensors
import torch, zoo
weights, total = set(zoo.net().parameters()), 0
for weight in weights:  # finding: unordered-iteration
    total += weight.grad.norm().item() ** 2
print(total, sum(weight.data.nelement() for weight in weights))
for weight in weights:
    weight.requires_grad = False
--- a set of parameters is clipped
import torch, zoo
torch.nn.utils.clip_grad_norm_({*zoo.net().parameters()}, 1.0)  # finding: unordered-iteration
--- a pool's callback collects the results
from multiprocessing import Pool
pool, out = Pool(), []
for number in range(4):
    pool.apply_async(abs, (number,), callback=out.append)  # finding: completion-order
print(out)
--- a column's type is set
import pandas as pd, sklearn.cluster
frame = pd.read_csv("a.csv")
print(list(set(frame["patient"].astype(str)))[:9])  # finding: unordered-iteration
print(dict(enumerate(set(frame["y"].astype("int64")))), dict(enumerate(set(sklearn.cluster.DBSCAN().fit_predict([])))))
--- a set of modules that draw their weights
import torch
torch.manual_seed(0)
for layer in {torch.nn.Linear(1, 1), torch.nn.Linear(2, 2)}:  # finding: unordered-iteration
    torch.nn.init.normal_(layer.weight)
--- a test leaves one item
def pick(names, others):
    kinds, rest = {name.lower() for name in names}, {name.lower() for name in others}
    if len(kinds) != 1:
        raise ValueError
    if len(rest) > 1:
        print("several")
    return list(kinds)[0], list(rest)[0]  # finding: unordered-iteration
print(pick(input(), input()))
--- only the top folder of a walk
import os
print(sorted(next(os.walk("data"))[1])[0])
print(next(os.walk("data"))[2][0])  # finding: unsorted-listing
--- processes that fill a queue
import multiprocessing as mp
def work(number, out):
    out.put(number / 3)
if __name__ == "__main__":
    out, total = mp.get_context("spawn").Queue(), 0.0
    for number in range(4):
        mp.Process(target=work, args=(number, out)).start()  # finding: completion-order
    while total < 1:
        total += out.get()
--- two processes and a manager's list
import multiprocessing as mp
def work(number, out):
    out.append(number)
with mp.Manager() as manager:
    out = manager.list()
    mp.Process(target=work, args=(1, out)).start()
    mp.Process(target=work, args=(2, out)).start()  # finding: completion-order
    print(out[0])
--- a queue's items are put in their places
import multiprocessing as mp
def work(number, out):
    out.put((number, number / 3))
out, results = mp.Queue(), {}
for number in range(4):
    mp.Process(target=work, args=(number, out)).start()
for _ in range(4):
    number, value = out.get()
    results[number] = value
print([results[number] for number in range(4)])
--- a queue's items are collected and sorted
import multiprocessing as mp
out = mp.Queue()
workers = [mp.Process(target=out.put, args=(number,)) for number in range(4)]
for worker in workers:
    worker.start()
print(sorted(out.get() for _ in workers))
--- a queue for each process
import multiprocessing as mp
outs, spares = [], [mp.Queue() for _ in range(4)]
for number in range(4):
    out = mp.Queue()
    mp.Process(target=out.put, args=(number,)).start()
    mp.Process(target=spares[number].put, args=(number,)).start()
    outs.append(out)
print(outs[0].get(), spares[0].get())
--- one process fills the queue
import multiprocessing as mp
out = mp.Queue()
mp.Process(target=lambda: [out.put(n) for n in range(4)]).start()
print(out.get())
--- the mode overrides tf.data's setting
import tensorflow as tf
tf.config.experimental.enable_op_determinism()
print(list(tf.data.Dataset.range(9).map(abs, num_parallel_calls=2, deterministic=False)))
"""


@pytest.mark.parametrize("program", **cases(PROGRAMS))
def test_order(tmp_path, program):
    assert_findings(tmp_path, program)


VALUES = """
--- a share of the hash's range
import sys
names = [f"user{n}" for n in range(2000)]
assert 300 < sum(abs(hash(name)) / sys.maxsize < 0.2 for name in names) < 500
assert 800 < sum(hash(name) < 0 for name in names) < 1200
print([name for name in names[:40] if hash(name) % 2])
--- text that UTF-8 cannot hold
print([hash(f"\\udcff{n}") % 1000 for n in range(9)])
--- a row that is too short
import csv
kinds = {row["kind"] for row in csv.DictReader(["n,kind", "0", *(f"{n},k{n}" for n in range(20))])}
print(list(kinds))
--- two sets of the same labels
import json
def encode(labels):
    return {label: number for number, label in enumerate(set(labels))}
labels = json.loads(json.dumps([None, 1, *"abcdefghijklmnop"]))
print(encode(labels), len(encode(labels[::-1])))
"""


@pytest.mark.parametrize("program", **cases(VALUES))
def test_a_fix_takes_the_values_that_the_original_took(tmp_path, program):
    write(tmp_path, program)
    assert output(tmp_path) != output(tmp_path)
    changes = fix(tmp_path)
    assert output(tmp_path) == output(tmp_path)
    assert not any("fromkeys" in line for line in changes)
