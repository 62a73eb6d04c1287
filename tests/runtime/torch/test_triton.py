"""What the interpreter cannot show about the Triton kernels, and what happens without them."""

import torch
import torch.nn.functional as F
from runtime.torch.running import assert_same, needs_triton, our_code, outcome

import d9m.torch.nn.functional as D


@needs_triton
def test_every_kernel_compiles_for_a_gpu_and_has_no_float_atomics(run, tmp_path):
    """The launches of a few calls are recorded and compiled for an H100, which takes no GPU."""
    source = """
        import re, torch, triton, d9m
        from triton.backends.compiler import GPUTarget
        from triton.runtime.jit import JITFunction, mangle_type
        from d9m._ops.torch import routes as routing
        import d9m.torch.nn.functional as D

        def compile_only(self, *args, grid, warmup, **options):
            warps = options.pop("num_warps", 4)
            values = dict(zip(self.arg_names, args), **options)
            fixed = {p.name: values[p.name] for p in self.params if p.is_constexpr or values[p.name] is int(1)}
            types = {name: "constexpr" if name in fixed else mangle_type(values[name]) for name in self.arg_names}
            source = triton.compiler.ASTSource(self, types, fixed)
            code = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps}).asm["ptx"]
            print(self.__name__, *set(re.findall(r"\\b(?:atom|red)\\.[\\w.]+", code)))

        JITFunction.run = compile_only
        routing.DEVICES.add("cpu")
        for dtype, n in [(torch.float32, 3), (torch.bfloat16, 1)]:
            def x(*shape):
                return torch.randn(shape, dtype=dtype, requires_grad=True)

            outputs = [
                D.adaptive_avg_pool2d(x(2, n, 5, n), 3),
                D.max_pool3d(x(2, n, 4, 4, 4), 2),
                D.interpolate(x(2, n, 2, n), 30, mode="bicubic"),
                D.grid_sample(x(2, n, 4, n), x(2, n, n, 2), "bicubic", "reflection", False),
                D.grid_sample(x(2, n, n, n, n), x(2, n, n, n, 3), "bilinear", "border" if n == 1 else "zeros", True),
                D.grid_sample(x(2, n, 4, n), x(2, n, n, 2), "nearest", "zeros", False),
                d9m.torch.take(x(5), torch.zeros(n, dtype=torch.int64)),
                d9m.torch.put(x(n), torch.zeros(n, dtype=torch.int64), x(n)),
                d9m.torch.mm(x(n, 4).detach().to_sparse(), x(4, n)),
            ]
            sum(each.sum() for each in outputs).backward()
    """
    lines = run(source, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)).stdout.splitlines()
    kernels = {line.split()[0] for line in lines}
    assert kernels == {
        "_add_one",
        "_measure",
        "_scatter",
        "_slopes",
        "_splat",
        "_spread",
        "_sum_row",
        "_withdraw",
        "_write",
    }
    atomics = {word for line in lines for word in line.split()[1:]}
    assert {word.rpartition(".")[2] for word in atomics} <= {"b64", "s32", "u64"}
    assert atomics


@needs_triton
def test_a_large_grid_sample_is_summed_in_parts(monkeypatch):
    monkeypatch.setattr("d9m._ops.torch.triton.grid._SCRATCH", 1)
    x, grid = torch.randn(2, 5, 4, 4, requires_grad=True), torch.randn(2, 20, 20, 2, requires_grad=True)
    arguments = (x, grid), {"align_corners": False}
    with our_code(triton=True):
        ours = outcome(D.grid_sample, arguments, torch.float32)
    assert_same(ours, outcome(F.grid_sample, arguments, torch.float32), 1e-4)


@needs_triton
def test_a_fixed_point_sum_is_the_same_in_any_order_where_a_float_sum_is_not():
    generator = torch.Generator().manual_seed(0)
    x, grid = torch.zeros(1, 1, 2, 2, requires_grad=True), torch.rand(1, 1, 600, 2, generator=generator)
    seeds = torch.randn(1, 1, 1, 600, generator=generator)

    def gradients(function):
        for _ in range(4):
            order = torch.randperm(600, generator=generator)
            arguments = (x, grid[:, :, order]), {"align_corners": True}
            spoil = lambda grad, order=order: seeds[..., order].to(grad)  # noqa: E731
            yield tuple(outcome(function, arguments, torch.float32, spoil=spoil)[1].flatten().tolist())

    assert len(set(gradients(F.grid_sample))) > 1
    with our_code(triton=True):
        assert len(set(gradients(D.grid_sample))) == 1


def test_without_triton_the_ops_warn_once_and_take_the_portable_path(run):
    result = run(
        """
        import sys, torch, d9m
        sys.modules["triton"] = None
        from d9m._ops.torch import routes as routing
        routing.DEVICES.add("cpu")
        x = torch.ones(1, 1, 2, requires_grad=True)
        d9m.torch.nn.functional.adaptive_avg_pool1d(x, 4).sum().backward()
        print(x.grad.tolist(), d9m.torch.bincount(torch.tensor([0, 0]), torch.ones(2)).tolist())
        """
    )
    assert result.stdout == "[[[2.0, 2.0]]] [2.0]\n"
    assert result.stderr.count("cannot use Triton") == 1
