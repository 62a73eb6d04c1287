"""The gradient of fake quantization with a trainable range."""

from typing import Any

import tensorflow as tf

from d9m._ops.tf.kernel import Call, Function, Gradient


def _gradient(op: str, name: str) -> Gradient:
    quantize: Function = getattr(tf.raw_ops, op)

    def backward(call: Call, gradient: Any) -> list[Any]:
        inputs, low, high = call.inputs
        # The op shifts its range so that zero is a level. Quantizing the extremes gives the shifted ends exactly.
        extremes = tf.stack([tf.fill(tf.shape(low), end) for end in (tf.float32.min, tf.float32.max)])
        options = {option: call.attribute(option) for option in ("num_bits", "narrow_range")}
        ends = quantize(inputs=extremes, min=tf.stop_gradient(low), max=tf.stop_gradient(high), **options)
        start, stop = tf.unstack(ends, 2)
        unset = tf.equal(low, 0) & tf.equal(high, 0)  # Such a range passes the whole gradient to the inputs.
        axes = tf.range(tf.rank(inputs) - tf.rank(low))

        def beyond(outside: Any) -> Any:
            return tf.where(unset, 0.0, tf.reduce_sum(gradient * tf.cast(outside, tf.float32), axes))

        within = unset | ((inputs >= start) & (inputs <= stop))
        return [gradient * tf.cast(within, tf.float32), beyond(inputs < start), beyond(inputs > stop)]

    return Gradient(op, name, [tf.quantization], backward)


PER_TENSOR = _gradient("FakeQuantWithMinMaxVars", "fake_quant_with_min_max_vars")
PER_CHANNEL = _gradient("FakeQuantWithMinMaxVarsPerChannel", "fake_quant_with_min_max_vars_per_channel")
