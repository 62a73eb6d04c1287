"""Stored traces, and the pairing of ops."""

import pytest

from d9mlint.source.errors import InputError
from d9mlint.verify import kernels, trace_files
from d9mlint.verify.logs import Details
from d9mlint.verify.traces import Version1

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
    return trace_files.load(folder / "trace", folder / "loaded")


def test_a_trace_of_version_1_opens_whole(tmp_path):
    trace = load(tmp_path, VERSION_1)
    assert (trace.length, trace.machine) == (1, {"cores": "2"})
    assert trace.version1 == Version1(["0123456789abcdef"], {"out": {"out/a": "0123456789abcdef"}})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":3', "format version 3, and this d9mlint reads 1 and 2"),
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
