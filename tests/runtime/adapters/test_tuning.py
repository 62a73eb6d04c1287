"""Choices by timing, flash-attn's option and NCCL's algorithms."""

import importlib
import os
import sys
import warnings
from collections import defaultdict
from contextlib import contextmanager, nullcontext, suppress
from itertools import accumulate
from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import d9m
from d9m._guard import process

triton = pytest.importorskip("triton")
tl = triton.language

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    names = "NCCL_ALGO NCCL_CONF_FILE FLASH_ATTENTION_DETERMINISTIC NVTE_ALLOW_NONDETERMINISTIC_ALGO"
    for name in names.split():
        monkeypatch.delenv(name, raising=False)


# --- triton.autotune ---


@triton.jit
def add_total(values, out, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    partial = tl.zeros([BLOCK], tl.float32)
    for start in range(0, COUNT, BLOCK):
        partial += tl.load(values + start + tl.arange(0, BLOCK))
    tl.store(out, tl.load(out) + tl.sum(partial))


def clock(*times):
    """A benchmark with the given outcome, as noise might produce it."""
    remaining = iter(times)
    return lambda call, quantiles: [next(remaining)] * 3


def tuned(*blocks, kernel=add_total, **options):
    return triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], key=["COUNT"], **options)(kernel)


def total(kernel, start=0.0):
    values = (torch.randn(1024, generator=torch.Generator().manual_seed(0)) * 100).exp2().clamp(max=1e6).to(DEVICE)
    out = torch.full((1,), start, device=DEVICE)
    kernel[(1,)](values - values.mean(), out, 1024)
    return out.item()


def with_room_for(limit):
    """The kernel on a device that is too small for larger blocks."""

    def count(arguments):
        if arguments["BLOCK"] > limit:
            raise triton.OutOfResources(arguments["BLOCK"], limit, "shared memory")
        return 1024

    return triton.heuristics({"UNUSED": count})(add_total_with_spare)


@triton.jit
def add_total_with_spare(values, out, COUNT: tl.constexpr, BLOCK: tl.constexpr, UNUSED: tl.constexpr):
    add_total(values, out, COUNT, BLOCK)


def test_the_sum_no_longer_depends_on_which_config_was_faster():
    def totals():
        return {total(tuned(16, 512, do_bench=clock(*times))) for times in [(1, 2), (2, 1)]}

    assert len(totals()) == 2
    with d9m.guard():
        assert totals() == {total(tuned(16))}


def test_what_was_tuned_before_is_set_aside_and_comes_back():
    kernel = tuned(16, 512, do_bench=clock(2, 1))
    run, fastest = type(kernel).run, total(kernel)
    cache = dict(kernel.cache)
    with d9m.guard():
        assert total(kernel) != fastest
        assert kernel.best_config.kwargs == {"BLOCK": 16}
    assert type(kernel).run is run
    assert kernel.cache == cache
    assert total(kernel) == fastest


def test_a_choice_made_under_the_guard_is_kept_neither_in_memory_nor_on_disk(monkeypatch):
    kernel = tuned(16, 512, do_bench=clock(2, 1))
    with monkeypatch.context() as patch, d9m.guard():
        patch.setattr(kernel, "cache_results", True)
        patch.setattr(type(kernel), "check_disk_cache", lambda *args: pytest.fail("used the disk"))
        total(kernel)
    total(kernel)
    assert kernel.best_config.kwargs == {"BLOCK": 512}


def test_the_kernel_runs_once_and_reset_to_zero_holds():
    once = total(tuned(16), start=5.0)
    with d9m.guard():
        assert total(tuned(16, 512), start=5.0) == once
        assert total(tuned(16, 512, reset_to_zero=["out"]), start=5.0) == total(tuned(16)) != once


def test_configs_that_do_not_fit_are_passed_over_once():
    tried = []
    kernel = tuned(512, 256, 32, 16, kernel=with_room_for(32))
    for config in kernel.configs:
        config.pre_hook = lambda arguments: tried.append(arguments["BLOCK"])
    with d9m.guard():
        assert total(kernel) == total(kernel) == total(tuned(32))
        with pytest.raises(triton.OutOfResources):
            total(tuned(512, 256, kernel=with_room_for(32)))
    assert tried == [512, 256, 32, 32]


def test_pruning_applies_but_its_order_does_not():
    kernel = tuned(16, 32, 64, prune_configs_by={"early_config_prune": lambda configs, *_, **__: configs[:0:-1]})
    with d9m.guard():
        total(kernel)
    assert kernel.best_config.kwargs == {"BLOCK": 32}


def test_an_unknown_tuner_is_reported(monkeypatch):
    monkeypatch.delattr(triton.runtime.Autotuner, "_bench")
    with pytest.warns(d9m.NondeterminismWarning, match="does not check `triton.autotune`"), d9m.guard():
        pass


# --- Inductor ---


class Seen(Exception):
    pass


def timed_options():
    names = ["max_autotune", "coordinate_descent_tuning", "shape_padding", "dynamic_scale_rblock"]
    names += ["autotune_local_cache", "triton.multi_kernel"]
    return {name for name in names if attrgetter(name)(torch._inductor.config)}


def test_the_mode_given_to_compile_times_nothing():
    from torch._inductor import compile_fx, config

    seen = []

    def stop(graph):  # Generating code would take ten seconds.
        seen.append(timed_options())
        raise Seen

    compiled = torch.compile(lambda x: x.sum(), mode="max-autotune")
    original, before = compile_fx.compile_fx, timed_options()
    for mode in nullcontext(), d9m.guard():
        torch.compiler.reset()
        with config.patch(pre_grad_custom_pass=stop, force_disable_caches=True), mode, suppress(RuntimeError):
            compiled(torch.ones(3))
    assert {"max_autotune", "coordinate_descent_tuning", "shape_padding"} <= seen[0]
    assert seen[1:] == [set()]
    assert compile_fx.compile_fx is original
    assert timed_options() == before


def test_the_backward_graph_is_compiled_untimed_too():
    from torch._inductor import compile_fx, config

    if not hasattr(config, "deterministic"):
        pytest.skip("needs Inductor's deterministic mode")
    seen = []

    def record(graph, inputs, **options):
        seen.append((timed_options(), config.deterministic))
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    def backend(graph, inputs):
        return compile_fx.compile_fx(graph, inputs, record, {"triton.multi_kernel": 1, "deterministic": False})

    with config.patch(force_disable_caches=True), d9m.guard():
        torch.compile(lambda x: x.sin().sum(), backend=backend)(torch.ones(3, requires_grad=True)).backward()
    assert seen == [(set(), True)] * 2


@pytest.mark.parametrize(("is_users", "winner"), [(True, 0), (False, 1)])
def test_inductor_takes_the_first_launcher_but_for_its_own_that_spill(is_users, winner):
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    class Launcher:  # Making a real one takes a GPU.
        def __init__(self, spills):
            self.n_spills = spills

    tuner = object.__new__(CachingAutotuner)
    tuner.custom_kernel, tuner.reset_to_zero_arg_names = is_users, []
    tuner.launchers = [Launcher(100), Launcher(2), Launcher(0)]
    original = CachingAutotuner.benchmark_all_configs
    with d9m.guard():
        times = tuner.benchmark_all_configs()
    assert min(times, key=times.get) is tuner.launchers[winner]
    assert CachingAutotuner.benchmark_all_configs is original


def test_of_several_implementations_the_librarys_is_taken_untimed():
    from torch._inductor.select_algorithm import AlgorithmSelectorCache, ExternKernelCaller

    class Template:  # Making real choices takes a graph that is being compiled for a GPU.
        def __init__(self):
            pass

        def output_node(self):
            return self

    class Library(Template, ExternKernelCaller):
        pass

    library, selector = Library(), AlgorithmSelectorCache()
    selector.clear_preprocessing_fns(clear_defaults=True)
    with d9m.guard():
        chosen = selector("mm", [Template(), library, Template()], [], SimpleNamespace(device=torch.device("cuda")))
    assert chosen in (library, (library, library))  # Newer versions return the choice beside its node.


@needs_gpu
def test_compiled_code_on_a_gpu_reads_no_clock(monkeypatch):
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    kernel = tuned(16, 512)

    def function(values, matrix):
        out = values.new_zeros(1)
        kernel[(1,)](values, out, 1024)
        return out, (matrix @ matrix).softmax(1).sum(0)

    monkeypatch.setattr(CachingAutotuner, "bench", lambda *args, **kwargs: pytest.fail("timed a kernel"))
    inputs = torch.randn(1024, device=DEVICE), torch.randn(1023, 1023, device=DEVICE)
    with d9m.guard():
        assert torch.equal(torch.compile(function, mode="max-autotune-no-cudagraphs")(*inputs)[0], function(*inputs)[0])


# --- flash-attn ---

# The library cannot be built without CUDA. Like its interface, this hands a flag among other flags to an extension.
INTERFACE = """
import types
import torch

calls = []

def _bwd(grad, causal, deterministic, spare):
    if deterministic and len(grad) > 192:
        raise RuntimeError("Deterministic backward not supported for hdim 256.")
    calls.append((causal, deterministic, spare))
    return grad

kernels = types.SimpleNamespace(fwd=torch.clone, bwd=_bwd)

class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, deterministic):
        ctx.deterministic = deterministic
        return kernels.fwd(q)

    @staticmethod
    def backward(ctx, grad):
        deterministic = ctx.deterministic
        return kernels.bwd(grad, False, deterministic, False), None

def flash_attn_func(q, deterministic=False):
    return Attend.apply(q, deterministic)
"""


# Like FlashAttention-4, this keeps a cache on its function, and finds it through the function's name.
CUTE_INTERFACE = """
def _flash_attn_bwd(grad, causal=False, deterministic=False):
    assert len(grad) < 256 or deterministic is False, "deterministic backward not supported"
    assert len(grad), "no channels"
    _flash_attn_bwd.compile_cache[len(grad)] = deterministic

_flash_attn_bwd.compile_cache = {}
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name, source=""):
        parts = name.split(".")
        folder = tmp_path.joinpath("site-packages", *parts)
        folder.mkdir(parents=True)
        (folder / "__init__.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / "site-packages")
        for each in accumulate(parts, "{}.{}".format):
            tmp_path.joinpath("site-packages", *each.split("."), "__init__.py").touch()
            for registry in sys.modules, process.patcher._modules:  # Both forget it after the test.
                monkeypatch.setitem(registry, each, None)
                del registry[each]
        return importlib.import_module(name)

    return install


def attend(function, channels=8):
    function(torch.ones(channels, requires_grad=True)).sum().backward()


@pytest.mark.parametrize("package", ["flash_attn.", "", "flash_attn_3."])
def test_a_function_imported_before_the_guard_gets_the_flag(install, package):
    interface = install(f"{package}flash_attn_interface", INTERFACE)
    function, kernels = interface.flash_attn_func, interface.kernels
    with d9m.guard():
        attend(function)
    attend(function)
    assert interface.calls == [(False, True, False), (False, False, False)]
    assert interface.kernels is kernels


def test_heads_with_no_deterministic_backward_raise_warn_or_are_allowed(install):
    interface = install("flash_attn_interface", INTERFACE)
    with pytest.raises(d9m.NondeterminismError, match=r"(?s)`flash_attn` has no.*test_tuning.py.*hdim"), d9m.guard():
        attend(interface.flash_attn_func, 256)
    with pytest.warns(d9m.NondeterminismWarning, match="`flash_attn` has no"), d9m.guard(mode="warn"):
        attend(interface.flash_attn_func, 256)
    with d9m.guard(allow=["kernel:flash_attn"]):
        attend(interface.flash_attn_func, 256)
        attend(interface.flash_attn_func)
    assert [deterministic for _, deterministic, _ in interface.calls] == [False, False, True]


def test_a_release_without_the_flag_is_reported_and_left_alone(install):
    with pytest.warns(d9m.NondeterminismWarning, match="does not check flash-attn's backward"), d9m.guard():
        interface = install("flash_attn_interface", INTERFACE.replace("deterministic", "other"))
        attend(interface.flash_attn_func)
    assert interface.calls == [(False, False, False)]


def test_a_module_that_only_imports_the_interface_is_not_reported(install):
    interface = install("flash_attn_interface", INTERFACE)
    with notices() as found, d9m.guard():
        attend(install("flash_attn_3.flash_attn_interface", "from flash_attn_interface import *").flash_attn_func)
    assert (found, interface.calls) == ([], [(False, True, False)])


@pytest.mark.parametrize(
    ("extension", "symbol", "capability", "why"),
    [
        ("flash_attn_3._C", "25SingleTileBwdLPTSchedulerILb0E", (9, 0), None),
        ("flash_attn_3._C", "25SingleTileBwdLPTSchedulerILb0E", (8, 9), "older than Hopper"),
        ("flash_attn_3._C", "25SingleTileBwdLPTSchedulerE", (9, 0), "September 2025"),
        ("flash_attn_3_cuda", "19SingleTileSchedulerILb0E", (9, 0), "September 2025"),
    ],
)
def test_a_flash_attention_3_that_ignores_the_flag_is_reported(
    install, monkeypatch, extension, symbol, capability, why
):
    install(extension, f"# _ZN5flash{symbol}")
    interface = install("flash_attn_interface", INTERFACE)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    with notices() as found, d9m.guard():
        interface.kernels.fwd(torch.ones(8))
    assert found == []
    gradient = type("OnGpu", (list,), {"is_cuda": True, "device": 0})()
    with notices() as found, d9m.guard():
        for _ in range(2):
            interface.kernels.bwd(gradient, False, False, False)
    assert [why in text for text in found] == ([True] if why else [])


def test_flash_attention_4_gets_the_flag_where_it_takes_it(install):
    interface = install("flash_attn.cute.interface", CUTE_INTERFACE)
    original = interface._flash_attn_bwd
    with d9m.guard():
        interface._flash_attn_bwd([0] * 8, True, False)
        interface._flash_attn_bwd([0] * 16, deterministic=False)
        with pytest.raises(d9m.NondeterminismError, match="`flash_attn` has no"):
            interface._flash_attn_bwd([0] * 256)
        with pytest.raises(AssertionError, match="no channels"):
            interface._flash_attn_bwd([])
    with d9m.guard(allow=["kernel:flash_attn"]):
        interface._flash_attn_bwd([0] * 512)
    assert interface._flash_attn_bwd is original
    assert original.compile_cache == {8: True, 16: True, 512: False}


@needs_gpu
def test_flash_attention_repeats_on_a_gpu():
    function = pytest.importorskip("flash_attn").flash_attn_func
    q, k, v = (torch.randn(2, 4096, 4, 64, device=DEVICE, dtype=torch.float16, requires_grad=True) for _ in range(3))

    def gradients():
        return {torch.autograd.grad(function(q, k, v), q, v)[0].cpu().numpy().tobytes() for _ in range(20)}

    assert len(gradients()) > 1
    with d9m.guard():
        assert len(gradients()) == 1


def test_transformers_asks_for_the_deterministic_backward():
    utilities = pytest.importorskip("transformers.modeling_flash_attention_utils")

    def asks():
        supported = defaultdict(bool, deterministic=True)
        return utilities._process_flash_attention_kwargs(8, 8, True, supports_mapping=supported)["deterministic"]

    with d9m.guard():
        assert asks()
    assert not asks()


def test_transformer_engine_is_made_strict_unless_the_guard_is_lenient(install):
    install("transformer_engine")
    with d9m.guard():
        assert os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] == "0"
    with d9m.guard(mode="warn"):
        assert "NVTE_ALLOW_NONDETERMINISTIC_ALGO" not in os.environ


# --- NCCL ---


@pytest.fixture
def group():
    """Makes real process groups, on a backend that communicates with nobody and notes the algorithms that it got."""
    from torch.testing._internal.distributed import fake_pg

    @contextmanager
    def group(backend="nccl_alike", ranks=2):
        seen = []

        def create(*args):
            seen.append(os.environ.get("NCCL_ALGO"))
            return fake_pg._create_fake_pg(*args)

        dist.Backend.register_backend(backend, create, extended_api=True, devices=["cpu"])
        dist.init_process_group(backend, rank=0, world_size=ranks, store=dist.HashStore())
        try:
            yield seen
        finally:
            dist.destroy_process_group()

    return group


@contextmanager
def notices():
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(each.message) for each in caught if each.category is d9m.NondeterminismWarning]


def test_groups_get_the_algorithms_and_one_notice(group):
    with notices() as found, d9m.guard():
        assert "NCCL_ALGO" not in os.environ
        with group() as seen:
            dist.new_group([0, 1])
    assert seen == ["^NVLS,NVLSTree"] * 2
    assert ["does not check NCCL" in text and "your own" not in text for text in found] == [True]
    assert "NCCL_ALGO" not in os.environ


@pytest.mark.parametrize("in_file", [False, True])
def test_the_users_own_choice_wins(group, monkeypatch, tmp_path, in_file):
    (tmp_path / "nccl.conf").write_text("#NCCL_ALGO=Ring\nNCCL_ALGO=Tree\n")
    with notices() as found, d9m.guard():
        monkeypatch.setenv(*(("NCCL_CONF_FILE", str(tmp_path / "nccl.conf")) if in_file else ("NCCL_ALGO", "Tree")))
        with group() as seen:
            assert seen == ["Tree"]
    assert ["keeps your own `NCCL_ALGO=Tree`" in text for text in found] == [True]
    assert os.environ.get("NCCL_ALGO") == (None if in_file else "Tree")


def test_a_group_from_before_the_guard_is_reported(group):
    with group(), notices() as found, d9m.guard(), d9m.guard():
        assert os.environ["NCCL_ALGO"] == "^NVLS,NVLSTree"  # Its communicator may be yet to come.
    assert ["made before the guard" in text for text in found] == [True]
    assert "NCCL_ALGO" not in os.environ


@pytest.mark.parametrize("options", [{"backend": "other"}, {"ranks": 1}], ids=["another backend", "one rank"])
def test_nothing_is_said_where_nccl_adds_nothing(group, options):
    with notices() as found, d9m.guard(), group(**options):
        pass
    assert found == []
