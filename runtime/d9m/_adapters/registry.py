"""All adapters' patches, streams and kinds of generator. Importing this imports no framework."""

from d9m._adapters import attention, jax, numpy, polars, python, refusals, triton
from d9m._adapters.cuda import patches as audit
from d9m._adapters.keras import streams as keras
from d9m._adapters.tf import patches as tf_patches
from d9m._adapters.tf import streams as tf
from d9m._adapters.torch import origins
from d9m._adapters.torch import patches as torch_patches
from d9m._adapters.torch import streams as torch
from d9m._core import generators, report, streams

STREAMS = [python.STREAM, *numpy.STREAMS, torch.STREAM, tf.STREAM, *keras.STREAMS]

PATCHES = [
    *refusals.PATCHES,
    *torch_patches.PATCHES,
    *tf_patches.PATCHES,
    *keras.PATCHES,
    *jax.PATCHES,
    *audit.PATCHES,
    *triton.PATCHES,
    *attention.PATCHES,
    *python.PATCHES,
    *numpy.PATCHES,
    *polars.PATCHES,
]


# Importing these draws from Python's and NumPy's streams, by way of dependencies such as rich.
streams.register(STREAMS, dict.fromkeys(["keras", "tensorflow", "tf_keras"], (python.STREAM.module, "numpy.random")))
generators.KINDS.update({**python.KINDS, **numpy.KINDS, **torch.KINDS, **tf.KINDS, **keras.KINDS})
report.locators.append(origins.complete)
