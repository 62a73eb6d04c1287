"""How long each `d9m.tf` op takes, forward and backward, as a multiple of TensorFlow's op with the mode off.

python benchmarks/tensorflow_ops.py [--small] [NAME ...]
"""

import argparse
import functools
import hashlib
import operator
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import d9m

GPUS = tf.config.list_physical_devices("GPU")


class Case(NamedTuple):
    path: str
    use: str
    call: Callable[..., Any]  # Takes the op, then the tensors.
    tensors: Callable[[], list[Any]]


class Result(NamedTuple):
    seconds: float
    distinct: int
    peak_bytes: int


def cases(small: bool) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    batch, channels, nodes = (2, 16, 2_000) if small else (16, 256, 170_000)
    edges, boxes = 7 * nodes, 32 * batch

    def floats(*shapes: tuple[int, ...]) -> list[Any]:
        return [rng.standard_normal(shape, np.float32) for shape in shapes]

    def feature_map(*others: tuple[int, ...]) -> list[Any]:
        return floats((batch, 56, 56, channels), *others)

    def regions() -> list[Any]:
        corners = np.sort(rng.random((boxes, 2, 2), np.float32), 1).reshape(boxes, 4)
        return [*feature_map(), corners, rng.integers(batch, size=boxes, dtype=np.int32)]

    def messages(order: Callable[[Any], Any]) -> list[Any]:
        return [*floats((edges, channels // 2)), order(rng.integers(nodes, size=edges))]

    def ranges(*shape: int) -> list[Any]:
        return [*feature_map(), np.full(shape, -1, np.float32), np.full(shape, 1.5, np.float32)]

    def plain(op: Any, *tensors: Any) -> Any:
        return op(*tensors)

    yield Case("image.resize", "decoder, 2x", lambda op, x: op(x, [112, 112], "nearest"), feature_map)
    yield Case("image.resize", "56 to 97", lambda op, x: op(x, [97, 97], "nearest"), feature_map)
    yield Case("compat.v1.image.resize_nearest_neighbor", "decoder, 2x", lambda op, x: op(x, [112, 112]), feature_map)
    yield Case("image.adjust_contrast", "augmentation", plain, lambda: floats((batch, 224, 224, 3), ()))
    yield Case("image.crop_and_resize", "region pooling", lambda op, *x: op(*x, [14, 14]), regions)
    yield Case(
        "compat.v1.nn.fused_batch_norm",
        "frozen backbone",
        lambda op, *x: op(*x, tf.zeros(channels), tf.ones(channels), is_training=False),
        lambda: feature_map((channels,), (channels,)),
    )
    yield Case(
        "sparse.sparse_dense_matmul",
        "graph convolution",
        lambda op, indices, values, x: op(tf.SparseTensor(indices, values, [nodes, nodes]), x),
        lambda: [rng.integers(nodes, size=(edges, 2)), *floats((edges,), (nodes, channels // 2))],
    )
    yield Case("math.bincount", "node degrees", plain, lambda: [rng.integers(nodes, size=edges, dtype=np.int32)])
    for kind in ("sum", "mean"):
        yield Case(f"math.segment_{kind}", "message passing", plain, lambda: messages(np.sort))
        yield Case(
            f"math.unsorted_segment_{kind}", "message passing", lambda op, *x: op(*x, nodes), lambda: messages(np.array)
        )
    yield Case("nn.bias_add", "convolution", plain, lambda: feature_map((channels,)))
    for kind in ("dilation", "erosion"):
        yield Case(
            f"nn.{kind}2d",
            "3 by 3",
            lambda op, *x: op(*x, [1] * 4, "SAME", "NHWC", [1] * 4),
            lambda: feature_map((3, 3, channels)),
        )
    yield Case("nn.max_pool_with_argmax", "3 by 3, stride 2", lambda op, x: op(x, 3, 2, "SAME"), feature_map)
    yield Case("quantization.fake_quant_with_min_max_vars", "activations", plain, ranges)
    yield Case("quantization.fake_quant_with_min_max_vars_per_channel", "activations", plain, lambda: ranges(channels))
    yield Case("linalg.svd", "one column", plain, lambda: floats((batch, channels, 1)))


def step(call: Callable[..., Any], weights: Any, *tensors: Any) -> list[Any]:
    floats = [tensor for tensor in tensors if tensor.dtype.is_floating]
    with tf.GradientTape() as tape:
        tape.watch(floats)
        output = tf.nest.flatten(call(*tensors))[0]
    return [output, *(tape.gradient(output, floats, weights) if floats else ())]


def measure(call: Callable[..., Any], tensors: list[Any], repeats: int) -> Result:
    output = tf.nest.flatten(call(*tensors))[0]
    weights = tf.constant(np.random.default_rng(1).standard_normal(output.shape, np.float32))
    del output
    traced = tf.function(functools.partial(step, call), autograph=False)
    digests = {
        hashlib.sha256(b"".join(result.numpy().tobytes() for result in traced(weights, *tensors))).digest()
        for _ in range(repeats)
    }

    held = 0
    if GPUS:
        tf.config.experimental.reset_memory_stats("GPU:0")
        held = tf.config.experimental.get_memory_info("GPU:0")["current"]
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        traced(weights, *tensors)
        tf.test.experimental.sync_devices()
        times.append(time.perf_counter() - start)
    peak = tf.config.experimental.get_memory_info("GPU:0")["peak"] - held if GPUS else 0
    return Result(statistics.median(times), len(digests), peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="run only the ops whose path holds one of these")
    parser.add_argument("--small", action="store_true", help="small sizes, which are the default without a GPU")
    parser.add_argument("--repeats", type=int, default=20)
    options = parser.parse_args()
    chosen = [
        case for case in cases(options.small or not GPUS) if any(name in case.path for name in options.names or [""])
    ]
    if not chosen or options.repeats < 2:
        parser.error("no op has such a name" if not chosen else "--repeats must be 2 or more")

    device = tf.config.experimental.get_device_details(GPUS[0]).get("device_name", "a GPU") if GPUS else "the CPU"
    print(f"TensorFlow {tf.__version__} on {device}; distinct results are out of {options.repeats} runs.\n")
    print("| Op | Use | Native | d9m | Ratio | Distinct, native | Distinct, d9m | Peak memory ratio |")
    print("| --- " * 8 + "|")
    ratios, varied = [], []
    for case in chosen:
        tensors = [tf.constant(array) for array in case.tensors()]
        native_call, our_call = (
            functools.partial(case.call, operator.attrgetter(case.path)(root)) for root in (tf, d9m.tf)
        )
        native = measure(native_call, tensors, options.repeats)
        with d9m.guard(substitute=False):
            ours = measure(our_call, tensors, options.repeats)
        ratios.append(ours.seconds / native.seconds)
        varied += [case.path] if ours.distinct > 1 else []
        memory = f"{ours.peak_bytes / native.peak_bytes:.2f}" if native.peak_bytes else "-"
        times = f"{native.seconds * 1e3:.2f} ms | {ours.seconds * 1e3:.2f} ms | {ratios[-1]:.2f}"
        print(f"| `{case.path}` | {case.use} | {times} | {native.distinct} | {ours.distinct} | {memory} |", flush=True)
    print(f"\nGeometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")
    if varied:
        sys.exit(f"error: did not repeat: {', '.join(varied)}")


if __name__ == "__main__":
    main()
