"""Deterministic equivalents of TensorFlow's and Keras's ops, under the same paths.

Importing this package does not import TensorFlow. Using one of its public modules does.
"""

from d9m._core.imports import submodules

__getattr__ = submodules(__name__, "compat", "image", "keras", "linalg", "math", "nn", "quantization", "sparse")
