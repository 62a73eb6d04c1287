"""Stored traces, the masks over output, and the pairing of ops."""

import json

import pytest

from d9mlint.source.errors import InputError
from d9mlint.verify import kernels, storing
from d9mlint.verify.logs import Details
from d9mlint.verify.masking import Masks

VERSION_1 = """\
{"format":"d9mlint-trace","version":1,"d9mlint":"0","command":["python"],"stopped_at":null,"machine":{"cores":"2"}}
{"type":"track","process":"main","thread":"","rank":null}
{"type":"step","step":1,"weights":"0123456789abcdef","loss_value":0.5,"generators":{},"sites":{"weights":["a.py",3]}}
{"type":"stdout","lines":["0123456789abcdef"]}
{"type":"output","name":"out","files":{"out/a":"0123456789abcdef"}}
{"type":"end"}
"""


def load(folder, text):
    (folder / "trace").write_text(text)
    return storing.load(folder / "trace", folder / "loaded")


def test_a_trace_of_version_1_is_written_as_it_was_read(tmp_path):
    storing.save(load(tmp_path, VERSION_1), tmp_path / "again")
    read, written = (list(map(json.loads, text.splitlines())) for text in (VERSION_1, (tmp_path / "again").read_text()))
    assert [written[0] | {"d9mlint": "0"}, *written[1:]] == read


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "format version 2, and this d9mlint reads 1"),
        ('{"type":"end"}\n', "", "cut short"),
        ('{"type":"end"}\n', '{"ty', "cut short"),
        ('{"type":"end"}\n', '{"ty\n', ":6: the trace is damaged"),
        ('"weights":"0123456789abcdef",', "", ":3: the trace is damaged"),
        ('["a.py",3]', '"a.py"', ":3: the trace is damaged"),
        ("0.5", '"x"', ":3: the trace is damaged"),
        ('"step":1', '"step":7', ":3: the trace is damaged"),
        ('"type":"track"', '"type":"other"', "the trace is damaged"),
        ('"type":"step"', '"type":"stap"', ":3: the trace is damaged"),
        ('"stopped_at":null', '"stopped_at":0', ":1: the trace is damaged"),
        ('{"cores":"2"}', "[]", ":1: the trace is damaged"),
        ('{"format"', "\x80\x04", "not a trace"),
    ],
)
def test_a_damaged_or_newer_trace(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, VERSION_1.replace(old, new))


MASKS = Masks(1_700_000_000, 1_700_000_060, "/runs/001")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("2024-03-01 10:00:01,123 loss 1", "2024-03-01 10:00:09,456 loss 1"),
        ("Fri Mar  1 10:00:01 2024 done", "Fri Mar  1 10:01:07 2024 done"),
        ("4/4 - 1s - 250ms/step - loss: 1", "4/4 - 0s - 9ms/step - loss: 1"),
        ("100%|#| 8/8 [00:01<00:00, 7.1it/s]", "100%|#| 8/8 [00:02<00:00, 13.55it/s]"),
        ('{"shared_object_id": 140011223344}', '{"shared_object_id": 140055667788}'),
        ("Finished in 0.0053.", "Finished in 0.0046."),
        ("{'latency_ms': 950.5} time (s): 3", "{'latency_ms': 1003.25} time (s): 4"),
        ("epoch time: 1.52 loss 1", "epoch time: 11.3 loss 1"),
        ("at 1700000001.25 <Model at 0x7f0011223344>", "at 1700000042.5 <Model at 0x7f0055667788>"),
    ],
)
def test_times_are_masked(one, other):
    assert MASKS.apply(one) == MASKS.apply(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("10:00:01 loss 0.51", "10:00:01 loss 0.52"),
        ("mean waiting time 1.5", "mean waiting time 1.6"),
        ("simulated 900 s", "simulated 901 s"),
        ("crc 3700000001", "crc 3700000002"),
        ("finished in 3 rounds", "finished in 4 rounds"),
        ("done in 2.5 epochs", "done in 3.5 epochs"),
        ("3 samples", "4 samples"),
        ("7/10 [ok]", "8/10 [ok]"),
    ],
)
def test_results_are_not_masked(one, other):
    assert MASKS.apply(one) != MASKS.apply(other)


def blamed(*replays):
    """Each op is written `name inputs outputs`, with a letter for each digest."""
    both = [Details(ranks={"main": None}), Details()]
    for details, replay in zip(both, replays, strict=True):
        for name, inputs, outputs in map(str.split, replay.split(", ")):
            op = {"op": name, "step": 1, "site": None, "number": 1, "backward": None, "drew": None}
            details.ops["main"].append(op | {"inputs": [*inputs], "outputs": [*outputs]})
    found = kernels.find(*both)
    return found and found.op["op"]


@pytest.mark.parametrize(
    ("one", "other", "op"),
    [
        ("add a b, mul b c", "add a x, mul x y", "add"),
        ("add a b, mul b c", "add x y, mul y z", None),
        ("item a a, add a b, mul b c", "add a b, mul b x", "mul"),
        ("add a b, mul a c", "mul a x, add a b", "mul"),
        ("attend a bs, attend_backward as c, add c d", "attend a bt, attend_backward at c, add c d", None),
        ("attend a bs, attend_backward as c", "attend a bt, attend_backward at x", "attend_backward"),
        ("topk a bi, gather ai c", "topk a bj, gather aj x", "topk"),
    ],
)
def test_the_first_op_with_equal_inputs_and_unequal_outputs(one, other, op):
    assert blamed(one, other) == op
