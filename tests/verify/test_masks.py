"""What is masked in a line, and how files and progress bars become lines."""

import base64
import collections
import contextlib
import io
import json
import os
import pickle
import sqlite3
import struct
import tarfile
import zipfile

import pytest

from d9mlint.commands import notebook
from d9mlint.verify.bars import shown_lines
from d9mlint.verify.contents import lines_of
from d9mlint.verify.masks import Evidence, Masks

BEGAN = 1_709_287_200  # 2024-03-01 10:00:00 UTC.
MADE = "3f2a9c1e5b7d4e6f8a0b1c2d3e4f5a6b", "b81c07d2a4f94c3e9d5f60718293a4b5"
MASKS = Masks(
    Evidence(
        spans=frozenset([(BEGAN, BEGAN + 60), (BEGAN + 61, BEGAN + 120)]),
        seconds=frozenset([60]),
        main_processes=frozenset([4100, 4200]),
        processes=frozenset([4100, 4101, 4200, 4201]),
        uuids=frozenset(MADE),
        temporary_names=frozenset(["tmpab_3xk9q", "tmp0z8y7x6w.pt"]),
        folders=frozenset(["version_0", "version_1"]),
    )
)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("2024-03-01 10:00:01,123 loss 1", "2024-03-01 10:01:09,456 loss 1"),
        ("2024-03-01T10:00:01.123456+00:00", "2024-03-01T10:01:09.5+00:00"),
        ("Fri Mar  1 10:00:01 2024 done", "Fri Mar  1 10:01:07 2024 done"),
        ("03/01/2024 10:00:01 AM - INFO", "03/01/2024 10:01:07 AM - INFO"),
        ("outputs/2024-03-01/10-00-01/a.log", "outputs/2024-03-01/10-01-07/a.log"),
        ("runs/Mar01_10-00-01_x/run_20240301-100001", "runs/Mar01_10-01-07_x/run_20240301-100107"),
        ("model_202403011000.pt", "model_202403011001.pt"),
        ("4/4 - 1s - 250ms/step - loss: 1", "4/4 - 0s - 9ms/step - loss: 1"),
        ("100%|#| 8/8 [00:01<00:00, 7.1it/s]", "100%|#| 8/8 [00:12<00:00,  1.55s/it]"),
        ('{"shared_object_id": 140011223344}', '{"shared_object_id": 140055667788}'),
        ("139816960154448: TensorSpec()", "139728104971088: TensorSpec()"),
        ("0 min 12 s", "1 min 0.5 s"),
        ("Finished in 0.0053.", "Finished in 0.0046."),
        ("{'latency_ms': 950.5} time (s): 3", "{'latency_ms': 1003.25} time (s): 4"),
        (
            "{'train_runtime': '0.25', 'train_steps_per_second': '16'}",
            "{'train_runtime': '1.5', 'train_steps_per_second': '2.6'}",
        ),
        ("Wall time: 35 \u03bcs", "Wall time: 1.2 ms"),
        ("took 0m 59s, eta: 2:10:00", "took 0m 3s, eta: 0:10:00"),
        ("|  fps  | 950  |", "|  fps  | 1203 |"),
        ("at 1709287201.25 <Model at 0x7f0011223344>", "at 1709287299.5 <Model at 0x7f0055667788>"),
        ("4100 started pid=4101", "4200 started pid=4201"),
        ("run 3f2a9c1e-5b7d-4e6f-8a0b-1c2d3e4f5a6b, 3f2a9c1e", "run b81c07d2-a4f9-4c3e-9d5f-60718293a4b5, b81c07d2"),
        ("in /tmp/tmpab_3xk9q/a", "in /tmp/tmp0z8y7x6w.pt/a"),
        ("logs/version_0 v_num=0", "logs/version_1 v_num=1"),
    ],
)
def test_what_the_runs_saw_or_made_is_masked(one, other):
    assert MASKS.apply(one) == MASKS.apply(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("10:00:01 loss 0.51", "10:00:01 loss 0.52"),
        ("2021-05-06", "2021-05-07"),
        ("2024-03-01 03:17:00", "2024-03-01 04:17:00"),
        ("2021-05-06 10:00:01", "2021-05-07 10:00:01"),
        ('{"eta": 0.1}', '{"eta": 0.2}'),
        ('{"pid": 4102}', '{"pid": 4202}'),
        ("correct 4101", "correct 4201"),
        ("00000000-0000-4000-8000-000000000001", "00000000-0000-4000-8000-000000000002"),
        ("/tmp/tmpaaaaaaaa", "/tmp/tmpbbbbbbbb"),
        ("version_7", "version_8"),
        ("mean waiting time 1.5", "mean waiting time 1.6"),
        ("simulated 900 s", "simulated 901 s"),
        ("speed 3.5 m/s", "speed 3.6 m/s"),
        ("reward 0.5/step", "reward 0.6/step"),
        ("crc 3700000001", "crc 3700000002"),
        ("finished in 3 rounds", "finished in 4 rounds"),
        ("done in 2.5 epochs", "done in 3.5 epochs"),
        ("3 samples", "4 samples"),
        ("mean 0.05 min 0.0 max 1.0", "mean 0.06 min 0.0 max 1.0"),
        ("mean: 0.05 min: -1", "mean: 0.06 min: -1"),
        ("loss 0.5 s=2", "loss 0.6 s=2"),
        ("crc 139816960154449", "crc 139728104971081"),
    ],
)
def test_anything_else_is_data(one, other):
    assert MASKS.apply(one) != MASKS.apply(other)


def test_only_the_last_state_of_a_bar_counts_and_only_for_its_numbers():
    bar = "\r{}%|#| {}/2 [00:00<00:00, 9it/s{}]".format
    printed = [
        bar(50, 1, "") + "a message\n",
        bar(50, 1, ", loss=3") + bar(100, 2, ", loss=2") + "\n",
        bar(50, 1, "") + "\x1b[A" + bar(100, 2, ", loss=1") + "\n",
        bar(100, 2, "") + "\n",
        "1/2 ━━━ 1s 9ms/step - loss: 3\n",
        "2/2 ━━━ 0s 9ms/step - loss: 2\n",
        "2/2 ━━━ 0s 9ms/step - loss: 2 - val_loss: 1\n",
    ]
    assert list(shown_lines(printed)) == ["a message", ", loss=1", "2/2 ━━━ 0s 9ms/step - loss: 2 - val_loss: 1"]
    assert list(shown_lines([bar(50, 1, ", loss=3") + "\n", "stopped\n"])) == ["stopped", ", loss=3"]
    assert list(shown_lines([bar(50, 1, ", loss=3") + "\n", "stopped\n", "\r   \r"])) == ["stopped"]


def test_a_column_that_is_alike_in_both_runs_takes_no_time():
    rows = [f"duration: {at % 2 * 50}.5, latency: 0.{{}}" for at in range(8 * os.cpu_count())]
    assert MASKS.could_all_take((row.format(1), row.format(2)) for row in rows)
    assert not MASKS.could_all_take((row.format(1), row.replace(".5", ".6").format(1)) for row in rows)


def masked(folder, name, data):
    (folder / name).write_bytes(data)
    return [MASKS.apply(line) for line in lines_of(folder / name, 0, "/runs")]


def test_a_checkpoint_is_masked_within(tmp_path):
    def checkpoint(folder, weight, names):
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            state = collections.OrderedDict(path=folder, weight=weight, names=dict.fromkeys(names).keys() | set())
            archive.writestr("last/data.pkl", pickle.dumps(state, 2))
        return masked(tmp_path, "last.pt", data.getvalue())

    assert checkpoint("10-00-01", 0.5, [0, 8]) == checkpoint("10-01-07", 0.5, [8, 0])
    assert checkpoint("10-00-01", 0.5, [0, 8]) != checkpoint("10-00-01", 0.25, [0, 8])
    assert checkpoint("10-00-01", 0.5, [0, 8]) != checkpoint("10-00-01", 0.5, [0, 9])


def test_a_pickle_runs_no_code(tmp_path):
    class Opener:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    assert "value: open of 2" in masked(tmp_path, "a.pkl", pickle.dumps(Opener()))
    assert not (tmp_path / "ran").exists()


def test_a_file_that_only_looks_like_an_archive_is_compared_by_its_bytes(tmp_path):
    for head in b"PK\3\4\0", b"\x80\4\0", b"\x1f\x8b\0":
        assert masked(tmp_path, "a", head + b"one") != masked(tmp_path, "a", head + b"two")


def test_the_order_of_a_safetensors_header_is_no_difference(tmp_path):
    def tensors(keys, data):
        header = json.dumps({"__metadata__": dict.fromkeys(keys, "")}).encode()
        return masked(tmp_path, "a.safetensors", struct.pack("<Q", len(header)) + header + data)

    assert tensors("ab", b"\0\1") == tensors("ba", b"\0\1") != tensors("ab", b"\0\2")


def test_tensorboard_events_are_compared_by_their_values(tmp_path):
    def events(when, loss, runtime):
        data = b""
        for tag, number in (b"loss", loss), (b"train/train_runtime", runtime):
            value = b"\x0a" + bytes([len(tag)]) + tag + b"\x15" + struct.pack("<f", number)
            event = (
                b"\x09" + struct.pack("<d", when) + b"\x10\x03\x2a" + bytes([len(value) + 2, 10, len(value)]) + value
            )
            data += struct.pack("<QI", len(event), 0) + event + bytes(4)
        return masked(tmp_path, "events.out.tfevents.1", data)

    assert events(1, 0.5, 2) == events(9, 0.5, 3) == ["step 3 loss: 0.5", "step 3 train/train_runtime:<>"]


def tarred(when, score):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("model/score")
        member.mtime, member.size = when, len(score)
        archive.addfile(member, io.BytesIO(score.encode()))
    return data.getvalue()


def progress(when, score):
    cells = [("time/total_timesteps", "64"), ("time/fps", str(when)), ("train/loss", score)][:: 1 if when == 1 else -1]
    return "".join(",".join(row) + "\n" for row in zip(*cells, strict=True))


def episodes(when, score):
    return base64.b64encode(pickle.dumps([{"r": float(score), "l": 9, "t": when / 7}])).decode()


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("model.tar.gz", tarred),
        ("cv.csv", lambda when, score: f'params,mean_fit_time,score\n"1,2",{when / 7},{score}\n'),
        ("monitor.csv", lambda when, score: f"#{{}}\nr,l,t\r\n{score},9,{when / 7}\r\n"),
        ("progress.csv", progress),
        ("data", lambda when, score: f'{{"serialized": "{episodes(when, score)}"}}'),
        ("a.pdf", lambda when, score: f"%PDF-1.4\n\0{score}\n<< /CreationDate (D:2024030110000{when}Z) >>"),
        ("a.svg", lambda when, score: f'<path id="m{when}" d="{score}"/>\n<use xlink:href="#m{when}"/>'),
    ],
)
def test_a_format_is_compared_by_its_results_and_not_its_times(tmp_path, name, make):
    made = (make(1, "0.5"), make(8, "0.5"), make(1, "0.6"))
    one, later, other = (masked(tmp_path, name, each.encode() if type(each) is str else each) for each in made)
    assert one == later != other


def test_a_database_is_compared_by_its_rows(tmp_path):
    def study(name, began, value):
        with contextlib.closing(sqlite3.connect(tmp_path / name)) as database, database:
            database.execute("CREATE TABLE trials (began, value)")
            database.execute("INSERT INTO trials VALUES (?, ?)", [f"2024-03-01 {began}", value])
        return [MASKS.apply(line) for line in lines_of(tmp_path / name, 0, "/runs")]

    assert study("a", "10:00:01", 0.3) == study("b", "10:01:07", 0.3) != study("c", "10:00:01", 0.1 + 0.2)


@pytest.mark.parametrize(
    ("kind", "form"),
    [("image/png", "AAA{score}"), ("text/html", "<style>#T{id} {{}}</style><td id='T{id}'>{score}</td>")],
)
def test_a_notebooks_figures_and_tables_are_printed_by_their_content(capsys, kind, form):
    for made, score in (1, 5), (2, 5), (1, 6):
        notebook._show({"data": {"text/plain": "<Figure>", kind: form.format(id=made, score=score)}})
    one, again, other = capsys.readouterr().out.splitlines()
    assert one == again != other


@pytest.mark.parametrize("compress", [0, 3])
def test_a_search_that_joblib_saves_differs_only_by_its_results(tmp_path, compress):
    joblib, np = pytest.importorskip("joblib"), pytest.importorskip("numpy")

    def masked(seconds, score):
        search = {"mean_fit_time": np.array([seconds, 0.1]), "refit_time_": seconds, "names": np.array(["a", "bc"])}
        search |= {"params": np.array([None, {}]), "time": np.array([score]), "nodes": np.zeros(3, "i8,f4")}
        joblib.dump(search, tmp_path / "search", compress)
        return list(map(Masks(Evidence(seconds=frozenset([2]))).apply, lines_of(tmp_path / "search", 0, "/run")))

    assert masked(0.25, 0.5) == masked(0.35, 0.5) != masked(0.25, 0.6)
    assert masked(250.0, 0.5) != masked(350.0, 0.5)
