"""Deterministic equivalents for `tf.math`."""

from d9m._ops.tf.functions import bincount, segment_mean, segment_sum, unsorted_segment_mean, unsorted_segment_sum

__all__ = ["bincount", "segment_mean", "segment_sum", "unsorted_segment_mean", "unsorted_segment_sum"]
