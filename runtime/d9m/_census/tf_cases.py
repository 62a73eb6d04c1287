"""The cases for TensorFlow and Keras. None has been measured on a GPU."""

from d9m._core.cases import Case, Name, Scaled, data, floats, group, ints, sparse

tf, keras = Name("tensorflow"), Name("keras")
v1, layers = tf.compat.v1, keras.layers
ours = Name("d9m._adapters.tf.census")

BATCH, CELLS, UPDATES = Scaled(32), Scaled(640, 8), Scaled(640_000, 40)
IMAGE, INDEX = floats(BATCH, 48, 48, 16), ints(CELLS, UPDATES, dtype="int32")
TABLE, ROWS = floats(CELLS, 8), floats(UPDATES, 8)
COUNTED = Scaled(8_000_000, 40)
TOKENS = ints(64, Scaled(4000), 32, dtype="int32")
FRAMES, TEXT = floats(8, Scaled(320, 24), 30), ints(29, 8, 10, low=1, dtype="int32")
LIMITS = floats(low=-0.6, high=-0.5), floats(low=0.5, high=0.6)
WINDOW = {"ksize": [1, 3, 3, 1], "strides": [1, 1, 1, 1], "padding": "SAME"}
RATIO = [1.0, 1.4, 1.4, 1.0]

CASES: list[Case] = [
    *group(
        tf.matmul(floats(48, UPDATES), floats(UPDATES, 48)),
        tf.reduce_sum(ROWS, 0),
        tf.nn.conv2d(IMAGE, floats(3, 3, 16, 16), 1, "SAME"),
        v1.layers.conv2d(IMAGE, 16, 3, kernel_initializer="ones"),
        tf.nn.depthwise_conv2d(IMAGE, floats(3, 3, 16, 1), [1, 1, 1, 1], "SAME"),
        tf.nn.max_pool2d(IMAGE, 3, 1, "SAME"),
        tf.nn.max_pool_with_argmax(IMAGE, 3, 1, "SAME"),
        tf.nn.fractional_max_pool(IMAGE, RATIO),
        tf.nn.fractional_avg_pool(IMAGE, RATIO),
        tf.nn.fractional_avg_pool(IMAGE, RATIO, seed=1),
        tf.nn.dilation2d(IMAGE, floats(3, 3, 16), [1, 1, 1, 1], "SAME", "NHWC", [1, 1, 1, 1]),
        tf.nn.bias_add(IMAGE, floats(16)),
        v1.nn.fused_batch_norm(IMAGE, floats(16), floats(16), data(16), data(16, low=0.5), is_training=False),
        tf.nn.ctc_loss(TEXT, FRAMES, tf.fill([8], 10), tf.fill([8], 24), logits_time_major=False),
        tf.nn.softmax_cross_entropy_with_logits(data(UPDATES, 8, low=0), ROWS),
        tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=ROWS, labels=data(UPDATES, 8, low=0)),
        tf.math.unsorted_segment_sum(ROWS, INDEX, CELLS),
        tf.gather(TABLE, INDEX),
        tf.nn.embedding_lookup(TABLE, INDEX),
        tf.scatter_nd(ints(CELLS, UPDATES, 1, dtype="int32"), ROWS, [CELLS, 8]),
        tf.math.bincount(INDEX),
        tf.math.bincount(ints(64, COUNTED, dtype="int32"), data(COUNTED)),
        tf.sparse.sparse_dense_matmul(sparse(Scaled(256, 8), Scaled(40_000, 64)), floats(Scaled(40_000, 64), 24)),
        tf.image.resize(IMAGE, [110, 110]),
        tf.image.resize(IMAGE, [110, 110], method="nearest"),
        v1.image.resize_bilinear(IMAGE, [110, 110]),
        v1.image.resize_nearest_neighbor(IMAGE, [110, 110]),
        tf.image.adjust_contrast(data(BATCH, 192, 192, 3), 1.5),
        tf.image.crop_and_resize(IMAGE, floats(Scaled(2048), 4, low=0), ints(2, Scaled(2048), dtype="int32"), [14, 14]),
        tf.image.sample_distorted_bounding_box([480, 480, 3], [[[0.3, 0.3, 0.6, 0.6]]]),
        tf.quantization.fake_quant_with_min_max_vars(IMAGE, *LIMITS),
        tf.raw_ops.Svd(input=data(Scaled(2000, 4), 1)),
        tf.raw_ops.DebugNumericSummaryV2(input=data(UPDATES), tensor_debug_mode=3),
        tf.timestamp(),
        layers.Conv2D(16, 3)(IMAGE),
        layers.DepthwiseConv2D(3)(IMAGE),
        layers.MaxPooling2D(3, 1)(IMAGE),
        layers.Dense(8)(ROWS),
        layers.Embedding(CELLS, 8)(INDEX),
        layers.UpSampling2D()(IMAGE),
        layers.UpSampling2D(interpolation="bilinear")(IMAGE),
        layers.Resizing(110, 110, interpolation="nearest")(IMAGE),
        layers.BatchNormalization(trainable=False)(IMAGE),
        layers.RandomContrast(0.5)(data(BATCH, 192, 192, 3, low=0), training=True),
        layers.CategoryEncoding(64, output_mode="count")(TOKENS),
        layers.IntegerLookup(vocabulary=list(range(64)), output_mode="count")(TOKENS),
        keras.backend.ctc_batch_cost(
            TEXT, floats(8, 24, 30, low=0.01, high=0.05), tf.fill([8, 1], 24), tf.fill([8, 1], 10)
        ),
        keras.losses.ctc(TEXT, FRAMES),
        keras.ops.bincount(INDEX),
        keras.quantizers.fake_quant_with_min_max_vars(IMAGE, *LIMITS),
    ),
    Case(tf.raw_ops.ScatterAdd(ref=data(CELLS), indices=INDEX, updates=data(UPDATES)), through=ours.in_session()),
    Case(
        tf.raw_ops.MaxPoolGrad(
            orig_input=data(BATCH, 48, 48, 16),
            orig_output=data(BATCH, 48, 48, 16),
            grad=data(BATCH, 48, 48, 16),
            **WINDOW,
        ),
        through=ours.under_xla(),
    ),
]
