"""The ops that vary or are refused in deterministic mode. This does not import TensorFlow.

A refusal on a GPU is TensorFlow's own, so it is right for any version. These conditions foretell it on the CPU, and
find the ops that vary with no refusal. An op runs on the CPU if it has no GPU kernel for its type.
"""

import enum
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from d9m._core import tables
from d9m._core.errors import Offence, Refusal
from d9m._core.imports import release

_ONE_THREAD = 26_000  # The CPU does not share a count of this many values among threads.
_MISSING = "deterministic GPU implementation of "
_NOT_YET = "Determinism is not yet supported for "
_NOT_YET_ON_GPU = "Determinism is not yet supported in GPU implementation of "
_CROP = "Deterministic GPU implementation of CropAndResizeBackprop"
_POOL = "GPU MaxPool gradient ops do not yet have a deterministic XLA implementation"


class _Kind(NamedTuple):
    problem: str
    why: str
    remedy: str


_NO_KERNEL = _Kind(
    "has no deterministic implementation on the GPU",
    "TensorFlow's GPU kernel for this op may give another result on each run.",
    'Compute it from other ops, or run it under `tf.device("/CPU:0")`.',
)
_NO_XLA_KERNEL = _Kind(
    "has no deterministic backward pass",
    "The code that XLA generates for this op may give another result on each run.",
    "Pass `jit_compile=False`.",
)
_CLOCK = _Kind("reads the clock", "The time differs on each run.", "Read the clock in Python, with `time.time()`.")
_NO_SEED = _Kind(
    "has no seed",
    "With no global seed and none of its own, a random op starts from another state on each run.",
    "Give a seed first: `d9m.guard(seed=0)`, `d9m.enable(seed=0)` or `keras.utils.set_random_seed(0)`.",
)
_NO_GENERATOR_SEED = _Kind(
    "has no seed",
    "The global generator starts from another state on each run, and `tf.random.set_seed` does not reach it.",
    "Give a seed first: `d9m.guard(seed=0)`, `d9m.enable(seed=0)` or "
    "`tf.random.set_global_generator(tf.random.Generator.from_seed(0))`.",
)
_ENTROPY = _Kind(
    "takes no seed",
    "It starts a generator from another state on each run.",
    "Call `tf.random.Generator.from_seed` instead.",
)
_NO_OP_SEED = _Kind("has no seed of its own", "This op ignores the global seed.", "Pass it a non-zero `seed=`.")

# A pattern for TensorFlow's message, the op's name if the pattern has no group for it, and what went wrong.
_MESSAGES = [
    (r"GPU MaxPool gradient ops do not yet have a deterministic XLA", "MaxPoolGrad", _NO_XLA_KERNEL),
    (r"HLO instruction (\S+) does not have a deterministic implementation", "", _NO_XLA_KERNEL),
    (r"GPU (Scatter ops for dtype \w+) do not yet have a deterministic implementation", "", _NO_KERNEL),
    (r"[Dd]eterministic GPU implementation of (.+?)(?:,| is | not |\.|$)", "", _NO_KERNEL),
    (r"Determinism is not yet supported (?:in GPU implementation of|for) (.+?)(?:\.| with | when |$)", "", _NO_KERNEL),
    (r"(\w+) that would have been executed is not deterministic", "", _NO_KERNEL),
    (r"Timestamp cannot be called when determinism is enabled", "tf.timestamp", _CLOCK),
    (r"Random ops require a seed to be set when determinism is enabled", "tf.random", _NO_SEED),
    (r'"get_global_generator" cannot be called', "tf.random.get_global_generator", _NO_GENERATOR_SEED),
    (r'"from_non_deterministic_state" cannot be called', "tf.random.Generator.from_non_deterministic_state", _ENTROPY),
    (r"random ops must have a seed specified", "tf.raw_ops", _NO_OP_SEED),
    (r'(tf\.[\w.]+) requires (?:a non-zero seed|"seed" (?:or|and) "seed2" to be non-zero)', "", _NO_OP_SEED),
]


def recognise(error: BaseException) -> Refusal | None:
    errors = sys.modules.get("tensorflow.python.framework.errors_impl")
    if errors is None or not isinstance(error, RuntimeError | ValueError | errors.OpError):
        return None
    return next(_among(str(error)), None)


def foretold(message: str) -> Refusal:
    """The refusal that TensorFlow would make with this message."""
    return next(_among(message))


def _among(text: str) -> Iterator[Refusal]:
    for line in text.splitlines():
        for pattern, op, kind in _MESSAGES:
            if match := re.search(pattern, line):
                yield Refusal("tensorflow", line, op or match[1], *kind)


if TYPE_CHECKING:
    from d9m._ops.tf.kernel import Call


class Kernels(enum.Enum):
    """Which of an op's kernels are at fault."""

    GPU = enum.auto()
    NATIVE = enum.auto()  # On any device, outside XLA.
    XLA = enum.auto()


class Hazard(NamedTuple):
    op: str
    refusal: str = ""  # A part of TensorFlow's message.
    silent: str | Offence = ""  # Or, if TensorFlow lets it vary, its name in the tables or the whole offence.
    when: Callable[["Call"], object] = lambda call: True
    kernels: Kernels = Kernels.GPU
    forward: str = ""  # The op whose gradient this is.
    watched: bool = True  # Whether its function is wrapped. If not, it is found only in graphs.


def _is_float(call: "Call", index: int = 0) -> bool:
    return bool(call.inputs[index].dtype.is_floating or call.inputs[index].dtype.is_complex)


def _has_work(call: "Call", index: int = 0) -> bool:
    return _is_float(call, index) and call.inputs[index].shape.num_elements() != 0


def _is_frozen(call: "Call") -> bool:
    return not call.attribute("is_training") and _has_work(call)


def _counts_on_gpu(call: "Call") -> bool:
    return call.inputs[2].dtype.name in ("int32", "float32")


def _is_shared_count(call: "Call") -> bool:
    """A matrix's rows go to one thread each. A flat count is split wherever the threads happen to be."""
    values, _, weights = call.inputs
    size = weights.shape.num_elements()
    threads = sys.modules["tensorflow"].config.threading.get_intra_op_parallelism_threads()
    return _is_float(call, 2) and values.shape.rank != 2 and (size is None or size > _ONE_THREAD) and threads != 1


def _is_column(call: "Call") -> bool:
    matrix = call.inputs[0]
    return matrix.dtype.name in ("float32", "float64") and matrix.shape[-1] == 1 and _has_work(call)


def _avoids_cudnn(call: "Call") -> bool:
    images, channels = call.inputs[0], 1 if call.attribute("data_format") == "NCHW" else -1
    return (
        release(sys.modules["tensorflow"]) < (2, 10) and images.dtype.name != "float16" and images.shape[channels] != 1
    )


def _has_no_seed(call: "Call") -> bool:
    return not call.attribute("seed") and not call.attribute("seed2")


def _unseeded(op: str, name: str) -> Hazard:
    why = "Without a seed of its own it ignores the global one."
    offence = Offence(name, "chooses other regions on each run", why, "Pass a non-zero `seed`.", (name,))
    return Hazard(op, silent=offence, when=_has_no_seed, kernels=Kernels.NATIVE)


def _draw(op: str) -> Hazard:
    offence = Offence(
        op,
        "draws other numbers on each run under XLA",
        "XLA compiles a stateful random op to a generator of its own, which ignores TensorFlow's seeds.",
        "Use `tf.random.stateless_*`, `tf.random.Generator` or `keras.random`, or remove `jit_compile=True`.",
        (op, "random under XLA"),
    )
    return Hazard(op, silent=offence, kernels=Kernels.XLA, watched=False)


TIMESTAMP = Hazard("Timestamp", "Timestamp cannot be called when determinism is enabled", kernels=Kernels.NATIVE)
XLA_POOL = Hazard("MaxPoolGrad", _POOL, kernels=Kernels.XLA, forward="MaxPool")

# Of an op's hazards, the first that applies is reported.
HAZARDS = [
    Hazard(
        "ResizeNearestNeighborGrad",
        f"{_MISSING}ResizeNearestNeighborGrad",
        "",
        _is_float,
        forward="ResizeNearestNeighbor",
    ),
    Hazard("CropAndResizeGradImage", f"{_CROP}Image", forward="CropAndResize"),
    Hazard("CropAndResizeGradBoxes", f"{_CROP}Boxes", when=lambda call: _is_float(call, 1), forward="CropAndResize"),
    *(
        Hazard(
            f"FusedBatchNormGrad{v}",
            f"{_MISSING}fused batch-norm backprop",
            when=_is_frozen,
            forward=f"FusedBatchNorm{v}",
        )
        for v in ("", "V2", "V3")
    ),
    *(
        Hazard(op, f"{_NOT_YET}{op}", when=_is_float, forward="Dilation2D")
        for op in ("Dilation2DBackpropInput", "Dilation2DBackpropFilter")
    ),
    Hazard("MaxPoolGradWithArgmax", f"{_NOT_YET}MaxPoolGradWithArgmax", when=_is_float, forward="MaxPoolWithArgmax"),
    *(
        Hazard(f"{op}Gradient", f"{_NOT_YET_ON_GPU}{op}Gradient", forward=op)
        for op in ("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
    ),
    Hazard(
        "DepthwiseConv2dNativeBackpropFilter",
        f"{_MISSING}DepthwiseConvBackpropFilter",
        when=_avoids_cudnn,
        forward="DepthwiseConv2dNative",
    ),
    XLA_POOL,
    Hazard("MaxPoolGradV2", _POOL, kernels=Kernels.XLA, watched=False),
    Hazard("AdjustContrastv2", f"{_MISSING}AdjustContrastv2", when=_has_work),
    Hazard(
        "SparseTensorDenseMatMul",
        f"{_MISSING}SparseTensorDenseMatmulOp",
        when=lambda call: _has_work(call, 1) and _has_work(call, 3),
    ),
    *(Hazard(op, f"{_NOT_YET_ON_GPU}{op}", when=_counts_on_gpu) for op in ("Bincount", "DenseBincount")),
    *(Hazard(op, "", "bincount", _is_shared_count, Kernels.NATIVE) for op in ("Bincount", "DenseBincount")),
    Hazard("Svd", f"{_NOT_YET}SVD of matrices with 1 column", when=_is_column),
    *(
        Hazard(op, f"implementation of {op} that would have been executed is not deterministic")
        for op in ("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
    ),
    Hazard(
        "DebugNumericSummaryV2",
        f"{_NOT_YET}DebugNumericSummaryV2",
        when=lambda call: _is_float(call) and call.attribute("tensor_debug_mode") in (3, 4),
    ),
    # Such an op runs where its variable is, so it cannot be moved to the CPU.
    *(
        Hazard(f"Scatter{how}", f"{_NOT_YET_ON_GPU}Scatter ops", when=_is_float, watched=False)
        for how in ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max")
    ),
    TIMESTAMP,
    _unseeded("FractionalAvgPool", "fractional_avg_pool"),
    _unseeded("FractionalMaxPool", "fractional_max_pool"),
    *map(_draw, ("RandomUniform", "RandomUniformInt", "RandomStandardNormal", "RandomShuffle", "Multinomial")),
    *map(_draw, ("TruncatedNormal", "ParameterizedTruncatedNormal")),
]

BY_OP = {hazard.op: [each for each in HAZARDS if each.op == hazard.op] for hazard in HAZARDS}


@functools.cache
def offence_of(hazard: Hazard) -> Offence:
    if isinstance(hazard.silent, Offence):
        offence = hazard.silent
    elif hazard.silent:
        offence = tables.silent("tensorflow", hazard.silent, "may give another result on each run on the CPU")
    else:
        offence = tables.explain(foretold(hazard.refusal), None, backward=bool(hazard.forward))
        if hazard.forward and hazard.kernels is Kernels.GPU:
            offence = offence._replace(problem="has no deterministic backward pass on the GPU")
    return offence._replace(names=tuple(dict.fromkeys([*offence.names, *_names(hazard)])))


def _names(hazard: Hazard) -> tuple[str, ...]:
    """What exempts the op in `allow`, besides its names in the tables."""
    own = hazard.silent.names if isinstance(hazard.silent, Offence) else ()
    return tuple(filter(None, [*own, hazard.op, hazard.forward]))


NAMES = frozenset(name for hazard in HAZARDS for name in _names(hazard))
