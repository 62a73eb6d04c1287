"""Launch kernels through Triton's and Inductor's own code. Only the device is pretended. `test_triton.py` runs this."""

import pickle
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
import triton_cases as cases
from triton.backends.compiler import GPUTarget

import d9m
from d9m._kernels import machine

launched = []


class Driver:
    get_current_device = staticmethod(lambda: 0)
    get_current_stream = staticmethod(lambda device: 0)
    get_current_target = staticmethod(lambda: GPUTarget("cuda", 90, 32))
    launcher_cls = staticmethod(lambda source, metadata: lambda *args: launched.append(metadata.name))
    utils = SimpleNamespace(
        load_binary=lambda *args: (1, 1, 32, 0, 1024),
        unload_module=lambda module: None,
        get_device_properties=lambda device: {"max_shared_mem": 1 << 17},
    )


def refuses(launch, name):
    launched.clear()
    with pytest.raises(d9m.NondeterminismError, match=f"^`{name}` adds floats atomically") as error:
        launch()
    assert not launched
    return str(error.value)


def passes(launch):
    launched.clear()
    launch()
    assert len(launched) == 1


def users_kernels():
    launch_metadata = triton.compiler.CompiledKernel.launch_metadata
    early = cases.total[(4,)](floats, floats)
    with d9m.guard():
        message = refuses(lambda: cases.total[(4,)](floats, floats), "total")
        assert "triton_launches.py:" in message and "cases.total[(4,)](floats, floats)" in message
        refuses(lambda: early[4, 1, 1](floats, floats), "total")
        cases.total.device_caches.clear()  # So it comes from the disk.
        refuses(lambda: cases.total[(4,)](floats, floats), "total")
        refuses(lambda: cases.total[(4,)](floats.bfloat16(), floats.bfloat16()), "total")
        refuses(lambda: cases.swapped[(4,)](floats, integers), "swapped")
        refuses(lambda: cases.tiled[(1,)](floats, floats), "tiled")
        passes(lambda: cases.tiled[(1,)](integers, integers))
        passes(lambda: cases.total[(4,)](integers, integers))
        passes(lambda: cases.largest[(4,)](floats, floats))
        passes(lambda: cases.locked[(4,)](floats, integers))
        with d9m.guard(allow=["kernel:tot*"]):
            passes(lambda: cases.total[(4,)](floats, floats))
            refuses(lambda: cases.swapped[(4,)](floats, integers), "swapped")
    with d9m.guard(mode="warn"), pytest.warns(d9m.NondeterminismWarning, match="`total`") as record:
        for _ in range(2):
            passes(lambda: cases.total[(4,)](floats, floats))
    assert len(record) == 1
    passes(lambda: cases.total[(4,)](floats, floats))

    with d9m.guard(allow=["kernel:*"]):
        assert triton.compiler.CompiledKernel.launch_metadata is launch_metadata

    unreadable = cases.total.warmup(floats.half(), floats.half(), grid=(1,))
    unreadable.asm = {"hsaco": b""}
    with d9m.guard(), pytest.warns(d9m.NondeterminismWarning, match="does not check every Triton.*AMD") as record:
        for _ in range(2):
            passes(lambda: unreadable[1, 1, 1](floats, floats))
    assert len(record) == 1


def our_kernels():
    from d9m._ops.torch.triton import sums

    launched.clear()
    with d9m.guard():
        sums.scatter_sum(torch.ones(1, 4, 1), 1, torch.zeros(1, 4, 1, dtype=torch.int64), [1, 2, 1])
    assert "_scatter" in launched


def after_a_graph_break():
    """Dynamo then tries every function that runs, and must leave ours alone."""
    tried = []
    compiled = cases.total[(4,)](floats, floats)

    @torch.compiler.disable(recursive=False)
    def step():
        compiled.launch_metadata(None, 0, floats)

    torch._dynamo.convert_frame.register_bytecode_hook(lambda code, _: tried.append(code.co_filename))
    with d9m.guard():
        refuses(torch.compile(lambda: step(), backend="eager"), "total")
    assert set(tried) <= {__file__}


def inductors_kernels():
    from torch._inductor import config
    from torch._inductor.codecache import CppWrapperCodeCache
    from torch._inductor.runtime import hints, runtime_utils, triton_helpers, triton_heuristics

    triton_helpers.set_driver_to_gpu = lambda: None
    triton_heuristics.CachingAutotuner.get_device_interface = lambda self: SimpleNamespace(
        exchange_device=int, maybe_exchange_device=int, current_device=int, synchronize=lambda device: None
    )
    torch._C._StaticCudaLauncher = SimpleNamespace(
        _load_kernel=lambda *args: (1, 1, 32, 0), _launch_kernel=lambda *args: launched.append("static")
    )

    def tuner(kind, static, warps=(4,), load=True):
        device = hints.DeviceProperties("cuda", 0, 132, 90, warp_size=32)
        meta = {"signature": {"values": kind, "cell": kind}, "device": device, "constants": {}, "configs": [{}]}
        grid = {"grid_type": "FixedGrid", "fixed_grid": [4, 1, 1], "extra_launcher_args": []}
        grid["use_fast_triton_launcher"] = False  # A CUDA build has one, which goes straight to the driver.
        configs = [triton.Config({}, num_warps=each) for each in warps]
        made = triton_heuristics.CachingAutotuner(
            cases.total, meta, configs, None, [], False, hints.HeuristicType.FIXED, inductor_meta=grid
        )
        with config.patch(use_static_triton_launcher=static):
            made.precompile(warm_cache_only=not load)
        assert made.is_statically_launchable() == static
        return made

    def launch(made):
        return lambda: made.run(floats, floats, stream=0)

    run = triton_heuristics.CachingAutotuner.run
    for static in True, False:
        early = tuner("*fp32", static)
        passes(launch(early))  # From now on it takes the fast path.
        with d9m.guard():
            refuses(launch(early), "total")
            passes(launch(tuner("*i32", static)))
        with d9m.guard(mode="warn"), pytest.warns(d9m.NondeterminismWarning, match="`total`"):
            passes(launch(early))
            assert sum(d9m._core.scopes.current().offences.values()) == 1
    assert triton_heuristics.CachingAutotuner.run is run

    old = tuner("*fp32", False)
    del old.compile_results  # As up to PyTorch 2.6.
    with d9m.guard():
        refuses(launch(old), "total")

    # This is how the graph cache keeps a kernel. Triton's cache may then have only the cubin, or nothing.
    saved = tuner("*fp32", True, warps=[4, 2], load=False)
    cases.total.device_caches.clear()
    saved.prepare_for_pickle()
    saved.prepare_for_caching()
    first, second, third = (pickle.loads(pickle.dumps(saved)) for _ in range(3))
    for each in first, second, third:
        each._make_launchers()
    with d9m.guard():
        assert "`atom.global" in refuses(launch(first), "total")
        for file in Path(triton.knobs.cache.dir).glob("*/*.ptx"):
            file.unlink()
        loser = runtime_utils.triton_hash_to_path_key(saved.compile_results[0].kernel.hash)
        shutil.rmtree(Path(triton.knobs.cache.dir, loser))
        assert "ADD.F32" in refuses(launch(second), "total")
        shutil.rmtree(triton.knobs.cache.dir)
        with pytest.warns(d9m.NondeterminismWarning, match="no longer in Triton's cache"):
            third.launchers.pop()
            passes(launch(third))
        with pytest.raises(d9m.NondeterminismWarning, match="cpp_wrapper"):
            CppWrapperCodeCache.load_pybinding(argtypes=[], main_code="", device_type="cuda")
    assert "load_pybinding_async" not in vars(CppWrapperCodeCache)


if __name__ == "__main__":
    warnings.simplefilter("error", d9m.NondeterminismWarning)
    floats, integers = torch.ones(4), torch.ones(4, dtype=torch.int32)
    machine.has_nvidia_gpu = lambda: True
    triton.runtime.driver.set_active(Driver)
    users_kernels()
    our_kernels()
    after_a_graph_break()
    inductors_kernels()
