"""The deterministic ops, one file per family. Each has a portable path, and most have one in Triton.

* Backward of average pooling and `interpolate`: a table per axis lists the outputs that each input feeds, and
  `embedding_bag` sums them; in Triton each input cell walks them. Tables are kept between calls on the default CUDA
  stream only. Elsewhere, as in a CUDA graph, each call builds them: in one launch with Triton, and dozens without.
* Backward of max pooling and padding: `index_put_`, which sorts, and folding the borders in; in Triton the same walk.
* `take`, `put`, `bincount`, means, and backward of `grid_sample`, `embedding_bag` and `deform_conv2d`: a sort; in
  Triton, fixed point, which keeps 40 bits of a cell's largest term where a million terms may meet.
* Backward of the ops on boxes: a sort of the cells that each bin reads, or matrix products over whole rows if the box
  sets their number; in Triton each tile walks its boxes.
* Sparse products: `embedding_bag` over pieces of rows; in Triton a program for each.
* `median` and products: a stable sort; in Triton, `median` searches for the value a bit at a time.
* `histc`: each value's bin, counted as integers.
"""

import torch

if not hasattr(getattr(torch, "library", None), "get_kernel"):
    raise ImportError(f"the ops in `d9m.torch` need PyTorch 2.9 or later, and this is {torch.__version__}")
