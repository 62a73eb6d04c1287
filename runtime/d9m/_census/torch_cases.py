"""The cases for PyTorch and the libraries built on it."""

from collections.abc import Iterator
from functools import partial

from d9m._core.cases import Call, Case, Name, Outcome, Scaled, data, floats, group, ints, sparse

torch, vision, transformers = Name("torch"), Name("torchvision"), Name("transformers")
nn, F, Tensor = torch.nn, torch.nn.functional, torch.Tensor
ours = Name("d9m._adapters.torch.census")

stable = partial(group, on_cuda=Outcome.STABLE)
mended = partial(group, on_cuda=Outcome.STABLE, racy=True)
refused = partial(group, on_cuda=Outcome.RAISES)
silent = partial(group, on_cuda=Outcome.VARIES, racy=True)
unmeasured = group

BATCH, CHANNELS = Scaled(24), Scaled(48)
SIGNAL, IMAGE, VOLUME = floats(BATCH, 48, 90), floats(BATCH, CHANNELS, 45, 45), floats(4, CHANNELS, 13, 13, 13)

# Many updates meet in each of few cells.
CELLS, UPDATES = Scaled(640, 8), Scaled(640_000, 40)
INDEX, WIDE_INDEX = ints(CELLS, UPDATES), ints(CELLS, UPDATES, 8)
VECTOR, TABLE, VALUES, ROWS = floats(CELLS), floats(CELLS, 8), floats(UPDATES), floats(UPDATES, 8)
FACTORS = floats(UPDATES, low=0.99, high=1.01)
LONG = Scaled(3_000_000, 10_000)  # More than one block of threads scans.
TIES = ints(5, Scaled(192), Scaled(6000, 32), dtype="float32")
MATRIX_ROWS, MATRIX_COLUMNS = Scaled(256, 8), Scaled(40_000, 64)
COO, CSR = sparse(MATRIX_ROWS, MATRIX_COLUMNS), sparse(MATRIX_ROWS, MATRIX_COLUMNS, "csr")
DENSE = floats(MATRIX_COLUMNS, 24)
GRID = floats(BATCH, Scaled(112, 4), 112, 2)


def pooling() -> Iterator[Case]:
    yield from stable(
        F.adaptive_avg_pool1d(SIGNAL, 1),
        F.adaptive_avg_pool2d(IMAGE, 1),
        nn.AdaptiveAvgPool2d((1, 1))(IMAGE),
        F.adaptive_avg_pool3d(VOLUME, 1),
        F.avg_pool2d(IMAGE, 3, 2),
        F.max_pool2d(IMAGE, 3, 1),
    )
    yield from refused(
        F.adaptive_avg_pool1d(SIGNAL, 11),
        F.adaptive_avg_pool2d(IMAGE, 15),
        F.adaptive_avg_pool2d(IMAGE, 45),
        nn.AdaptiveAvgPool2d(7)(IMAGE),
        F.adaptive_max_pool1d(SIGNAL, 1),
        F.adaptive_max_pool2d(IMAGE, 1),
        nn.AvgPool3d(2)(VOLUME),
        nn.MaxPool3d(2)(VOLUME),
        F.local_response_norm(IMAGE, 3),
        nn.LocalResponseNorm(3)(IMAGE),
        F.max_unpool2d(floats(BATCH, 8, 16, 16), ints(1024, BATCH, 8, 16, 16), 2),
    )
    yield from refused(
        F.adaptive_avg_pool3d(VOLUME, 5),
        nn.AdaptiveAvgPool3d((4, 6, 6))(VOLUME),
        nn.AdaptiveMaxPool2d(29)(IMAGE),
        F.avg_pool3d(VOLUME, 3, 2),
        F.max_pool3d(VOLUME, 3, 1),
        F.lp_pool3d(VOLUME, 2, 3, 2),
        F.fractional_max_pool2d(IMAGE, 3, output_size=32),
        F.fractional_max_pool3d(VOLUME, 3, output_size=9),
        racy=True,
    )
    yield from silent(F.adaptive_max_pool3d(VOLUME, 8), nn.AdaptiveMaxPool3d(9)(VOLUME))
    yield from unmeasured(F.max_pool3d(VOLUME, 3, 1, return_indices=True))


def resampling() -> Iterator[Case]:
    yield from stable(
        F.interpolate(IMAGE, scale_factor=2),
        F.interpolate(IMAGE, scale_factor=2, mode="nearest-exact"),
        F.affine_grid(floats(4, 2, 3), [4, 3, Scaled(320, 4), 320], align_corners=False),
    )
    yield from mended(
        F.interpolate(IMAGE, scale_factor=2, mode="bilinear"),
        F.interpolate(IMAGE, size=Scaled(177, 50), mode="bilinear", align_corners=True),
        F.upsample(IMAGE, scale_factor=2, mode="bilinear"),
        nn.Upsample(scale_factor=2, mode="bilinear")(IMAGE),
        nn.UpsamplingBilinear2d(scale_factor=2)(IMAGE),
        F.interpolate(VOLUME, scale_factor=2, mode="trilinear"),
        nn.Upsample(scale_factor=2, mode="trilinear")(VOLUME),
    )
    for mode, x in ("linear", floats(BATCH, 48, Scaled(3000, 8))), ("bicubic", IMAGE), ("area", IMAGE):
        calls = F.interpolate(x, scale_factor=2, mode=mode), nn.Upsample(scale_factor=2, mode=mode)(x)
        yield from refused(*calls, racy=True)
    yield from refused(
        *(F.interpolate(IMAGE, size=19, mode=mode, antialias=True) for mode in ("bilinear", "bicubic")),
        *(F.grid_sample(IMAGE, GRID, mode, align_corners=False) for mode in ("bilinear", "nearest", "bicubic")),
        F.grid_sample(VOLUME, floats(4, Scaled(40), 40, 40, 3), align_corners=False),
        racy=True,
    )
    yield from refused(F.grid_sample(data(BATCH, CHANNELS, 45, 45), GRID, align_corners=False))
    yield from silent(F.grid_sample(IMAGE, GRID, align_corners=True))


def padding() -> Iterator[Case]:
    audio = floats(BATCH, Scaled(12_000, 512))
    yield from stable(
        F.pad(SIGNAL, (9, 9), "replicate"),
        *(F.pad(x, (9, 9) * rank, "circular") for rank, x in enumerate([SIGNAL, IMAGE, VOLUME], 1)),
        ours.fold_patches(IMAGE),
        Tensor.unfold(audio, 1, 48, 3),
    )
    yield from mended(
        F.pad(IMAGE, (9,) * 4, "reflect"),
        nn.ReflectionPad2d(4)(IMAGE),
        nn.Conv2d(CHANNELS, 8, 5, padding=2, padding_mode="reflect")(IMAGE),
        F.pad(IMAGE, (9,) * 4, "replicate"),
        nn.ReplicationPad2d(9)(IMAGE),
        nn.ReplicationPad3d(6)(VOLUME),
        torch.as_strided(floats(6000), (Scaled(5000), 400), (1, 1)),
    )
    yield from refused(
        F.pad(SIGNAL, (9, 9), "reflect"),
        nn.ReflectionPad1d(9)(SIGNAL),
        nn.Conv1d(48, 8, 5, padding=2, padding_mode="reflect")(SIGNAL),
    )
    yield from refused(
        F.pad(VOLUME, (8,) * 6, "reflect"),
        torch.stft(audio, 400, 100, return_complex=True),
        Tensor.stft(audio, 400, 100, return_complex=True),
        racy=True,
    )


def losses() -> Iterator[Case]:
    samples, side = Scaled(3000), Scaled(320, 4)
    scores, labels = floats(samples, 700), ints(700, samples)
    maps, masks = floats(6, 19, side, 192), ints(19, 6, side, 192)
    frames, text = floats(300, 24, 40, low=-5, high=-3), ints(40, 24, 60, low=1)
    yield from stable(
        F.cross_entropy(scores, labels),
        F.nll_loss(scores, labels),
        F.cross_entropy(maps, masks, reduction="none"),
        F.multi_margin_loss(scores, labels),
        ours.transducer_loss(floats(3, Scaled(80, 24), 21, 48), ints(46, 3, 20, dtype="int32")),
    )
    yield from refused(
        F.cross_entropy(maps, masks),
        F.cross_entropy(floats(BATCH, 90, Scaled(4000)), ints(90, BATCH, Scaled(4000))),
        nn.CrossEntropyLoss(reduction="sum")(maps, masks),
        F.nll_loss(maps, masks),
        nn.NLLLoss()(maps, masks),
        F.ctc_loss(frames, text, [300] * 24, [60] * 24),
        nn.CTCLoss()(frames, text, list(range(277, 301)), list(range(37, 61))),
        racy=True,
    )
    yield from stable(
        F.ctc_loss(frames, ints(40, 24 * 60, low=1, dtype="int32", host=True), [300] * 24, [60] * 24),
        beyond_tables="cuDNN takes it, for the type and the device of its targets",
    )


def indexing() -> Iterator[Case]:
    plain, updates, factors = data(CELLS), data(UPDATES), data(UPDATES, low=0.99, high=1.01)
    counts, bags, weights = ints(400, CELLS), ints(CELLS, Scaled(16_000), 24), floats(CELLS, 48)
    yield from stable(
        torch.scatter_reduce(VECTOR, 0, INDEX, VALUES, "amax"),
        torch.index_put(VECTOR, (INDEX,), VALUES, accumulate=True),
        Tensor.index_put(VECTOR, (INDEX,), VALUES, accumulate=True),
        Call("torch.Tensor.__getitem__", (TABLE, INDEX)),
        torch.repeat_interleave(TABLE, 48, 0),
        F.embedding(INDEX, weights),
        nn.Embedding(12, 512)(ints(12, Scaled(1500))),
        F.embedding_bag(bags, weights, mode="sum"),
        F.embedding_bag(bags, weights, mode="mean"),
        torch.segment_reduce(floats(400, Scaled(1000)), "sum", lengths=torch.full((8,), 50)),
    )
    yield from mended(
        torch.scatter_add(TABLE, 0, WIDE_INDEX, ROWS),
        torch.scatter(VECTOR, 0, INDEX, VALUES),
        Tensor.scatter(plain, 0, INDEX, updates, reduce="add"),
        torch.scatter_reduce(VECTOR, 0, INDEX, VALUES, "sum"),
        Tensor.scatter_reduce(VECTOR, 0, INDEX, VALUES, "mean"),
        torch.index_add(TABLE, 0, INDEX, ROWS),
        torch.index_copy(plain, 0, INDEX, updates),
        torch.index_put(VECTOR, (INDEX,), VALUES),
        Tensor.index_put(VECTOR, (INDEX,), VALUES),
        torch.index_select(TABLE, 0, INDEX),
        torch.gather(TABLE, 0, WIDE_INDEX),
        torch.take_along_dim(VECTOR, INDEX, 0),
        torch.repeat_interleave(TABLE, counts, 0),
        Tensor.repeat_interleave(TABLE, counts, 0),
        nn.Embedding(2, 512)(ints(2, Scaled(96), 384)),
    )
    yield from refused(torch.index_reduce(VECTOR, 0, INDEX, VALUES, "amax"))
    yield from refused(
        torch.scatter_reduce(VECTOR, 0, INDEX, FACTORS, "prod"),
        Tensor.scatter_reduce(VECTOR, 0, INDEX, FACTORS, "prod"),
        torch.scatter(plain, 0, INDEX, factors, reduce="multiply"),
        torch.index_reduce(VECTOR, 0, INDEX, VALUES, "mean"),
        torch.index_reduce(VECTOR, 0, INDEX, FACTORS, "prod"),
        torch.take(VECTOR, INDEX),
        Tensor.take(VECTOR, INDEX),
        *(put(plain, INDEX, updates, add) for put in (Tensor.put_, Tensor.put, torch.put) for add in (False, True)),
        F.embedding_bag(bags, weights, mode="max"),
        nn.EmbeddingBag(CELLS, 48, mode="max")(bags),
        torch.embedding_bag(weights, INDEX, torch.arange(0, UPDATES, 20), False, 2),
        racy=True,
    )


def statistics() -> Iterator[Case]:
    near_one, points = floats(LONG, low=0.999, high=1.001), floats(Scaled(400, 4), 48)
    yield from stable(
        torch.cumsum(floats(Scaled(192), 6000), 1),
        torch.median(floats(Scaled(192), 6000)),
        torch.kthvalue(TIES, Scaled(3000, 16), 1),
        torch.topk(TIES, Scaled(800, 8), 1),
        torch.topk(ints(5, LONG, dtype="float32"), Scaled(80_000, 8), sorted=False),
        torch.sort(TIES, 1),
        torch.mode(ints(5, Scaled(96), 1000, dtype="float32"), 1),
        torch.bincount(INDEX),
        torch.cdist(points, floats(Scaled(401, 5), 48), p=1),
        F.pdist(points),
    )
    yield from stable(torch.histc(INDEX, 64), gpu_only=True, beyond_tables="it counts integers")
    yield from mended(
        torch.cumsum(floats(LONG), 0),
        Tensor.cumsum(floats(LONG), 0),
        torch.cummax(floats(Scaled(96), 6000), 1),
        torch.multinomial(data(LONG, low=0), Scaled(150_000, 8), True),
    )
    yield from refused(torch.histc(data(UPDATES), 64, -1, 1))
    yield from refused(
        torch.median(TIES, 1),
        Tensor.nanmedian(TIES, dim=1),
        torch.bincount(INDEX, data(UPDATES)),
        Tensor.bincount(INDEX, data(UPDATES)),
        racy=True,
    )
    yield from silent(
        torch.cumprod(near_one, 0),
        Tensor.cumprod(near_one, 0),
        torch.logcumsumexp(data(LONG), 0),
        Tensor.logcumsumexp(data(LONG), 0),
    )


def layers() -> Iterator[Case]:
    inner, side, steps = Scaled(200_000, 16), Scaled(640, 8), floats(Scaled(80), 48, 96)
    yield from stable(
        torch.mm(floats(48, inner), floats(inner, 48)),
        nn.Conv1d(48, 48, 5)(floats(BATCH, 48, Scaled(3000, 8))),
        nn.Conv2d(CHANNELS, CHANNELS, 3)(IMAGE),
        nn.Conv2d(CHANNELS, CHANNELS, 3, groups=CHANNELS)(IMAGE),
        nn.Conv3d(CHANNELS, 8, 3)(VOLUME),
        nn.BatchNorm2d(CHANNELS)(IMAGE),
        nn.GroupNorm(1, CHANNELS)(IMAGE),
        nn.LayerNorm(512)(floats(Scaled(24_000), 512)),
        nn.LSTM(96, 128, 2, bidirectional=True)(steps),
        nn.GRU(96, 128, 2)(steps),
        torch.linalg.svdvals(floats(side, side)),
        torch.linalg.eigvalsh(floats(side, side)),
        torch.linalg.solve(floats(side, side), floats(side, 6)),
    )
    yield from mended(
        nn.Conv2d(3, 32, 3)(floats(BATCH, 3, Scaled(144, 8), 144)),
        nn.ConvTranspose2d(CHANNELS, 3, 4, 2)(IMAGE),
    )


def attention() -> Iterator[Case]:
    length = Scaled(2304, 16)
    half, single = (floats(2, 6, length, 64, dtype=dtype) for dtype in ("bfloat16", "float32"))
    call, tokens = F.scaled_dot_product_attention(half, half, half, is_causal=True), floats(length, 2, 128)
    forced = {"gpu_only": True, "beyond_tables": "the backend is forced"}
    yield from mended(call, F.scaled_dot_product_attention(single, single, single, is_causal=True))
    for name in "FLASH_ATTENTION", "EFFICIENT_ATTENTION":
        yield from mended(call, through=ours.on_backend(name), **forced)
    yield from group(call, on_cuda=Outcome.ERROR, racy=True, through=ours.on_backend("CUDNN_ATTENTION"), **forced)
    config = transformers.GPT2Config(vocab_size=128, n_positions=2304, n_embd=128, n_layer=1, n_head=2)
    yield from unmeasured(
        nn.TransformerEncoderLayer(128, 2, 128)(tokens),
        nn.MultiheadAttention(128, 2)(tokens, tokens, tokens, need_weights=False),
        transformers.GPT2LMHeadModel(config)(ints(128, 2, length)),
    )


def sparse_ops() -> Iterator[Case]:
    vector, start = data(MATRIX_COLUMNS), data(MATRIX_ROWS, 24)
    yield from stable(torch.sparse.sum(COO, 1), torch.sparse.softmax(COO, 1))
    yield from stable(torch.sparse.mm(COO, sparse(MATRIX_COLUMNS, MATRIX_ROWS)), beyond_tables="both sides are sparse")
    yield from mended(ours.densify(INDEX, data(UPDATES)), ours.add_sparse(data(CELLS, 8), INDEX, data(UPDATES, 8)))
    yield from silent(
        torch.sparse.mm(COO, DENSE),
        torch.sparse.mm(CSR, DENSE),
        torch.hspmm(COO, data(MATRIX_COLUMNS, 24)),
        torch.mv(COO, vector),
        Tensor.mv(CSR, vector),
        torch.addmm(start, COO, DENSE),
        Tensor.addmm(start, CSR, DENSE),
        Call("torch.Tensor.__matmul__", (COO, DENSE)),
    )


def compiled() -> Iterator[Case]:
    facts = {"through": ours.compiled(), "beyond_tables": "it is compiled"}
    heads = floats(2, 6, 1280, 64, dtype="bfloat16")
    yield from mended(
        torch.index_add(TABLE, 0, INDEX, ROWS),
        F.embedding(INDEX, TABLE),
        F.interpolate(IMAGE, scale_factor=2, mode="bicubic"),
        **facts,
    )
    yield from refused(F.adaptive_avg_pool2d(IMAGE, 7), **facts)
    yield from refused(F.grid_sample(IMAGE, GRID, align_corners=False), racy=True, **facts)
    yield from silent(torch.cumsum(data(LONG), 0), **facts)
    yield from stable(nn.attention.flex_attention.flex_attention(heads, heads, heads), gpu_only=True, **facts)


def other_libraries() -> Iterator[Case]:
    features, boxes = floats(2, 36, 56, 56), ours.boxes(data(Scaled(320), 2, low=0, high=28))
    photos, edges = data(Scaled(8), 3, 224, 224), ints(CELLS, 2, Scaled(160_000, 16))
    models, graph = vision.models, Name("torch_geometric")
    yield from unmeasured(
        vision.ops.roi_align(features, boxes, 6, sampling_ratio=2),
        vision.ops.roi_align(features, boxes, 6, aligned=True),
        vision.ops.RoIAlign(6, 0.5, 2)(features, boxes),
        vision.ops.MultiScaleRoIAlign(["0"], 6, 2)({"0": features}, [data(Scaled(320), 4, low=0, high=56)], [(56, 56)]),
        vision.ops.roi_pool(features, boxes, 6),
        vision.ops.ps_roi_align(features, boxes, 6),
        vision.ops.ps_roi_pool(features, boxes, 6),
        vision.ops.deform_conv2d(IMAGE, floats(BATCH, 18, 43, 43), floats(16, CHANNELS, 3, 3)),
        vision.ops.DeformConv2d(CHANNELS, 16, 3)(IMAGE, floats(BATCH, 18, 43, 43), floats(BATCH, 9, 43, 43)),
        vision.ops.Conv2dNormActivation(3, 16)(photos),
        models.resnet18()(photos),
        models.alexnet()(photos),
        models.googlenet(init_weights=False)(photos),
        models.vit_b_32()(photos),
        models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)(photos),
    )
    yield from mended(graph.nn.GCNConv(8, 24)(TABLE, edges), graph.nn.GATConv(8, 24)(TABLE, edges))
    yield from unmeasured(graph.nn.global_mean_pool(ROWS, INDEX), graph.utils.scatter(ROWS, INDEX))
    for bin_sums in Name("d9m._adapters.cuda.census").triton_bin_sums, ours.cupy_bin_sums:
        yield from silent(bin_sums(data(UPDATES), INDEX, CELLS), gpu_only=True)
        yield from unmeasured(bin_sums(ints(100, UPDATES, dtype="int32"), INDEX, CELLS), gpu_only=True)


FAMILIES = (
    pooling,
    resampling,
    padding,
    losses,
    indexing,
    statistics,
    layers,
    attention,
    sparse_ops,
    compiled,
    other_libraries,
)
CASES = [case for family in FAMILIES for case in family()]
