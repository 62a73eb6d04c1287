"""A real extension, in a process of its own since a library cannot be unloaded."""

import os
import re
import textwrap

import pytest
from runtime.audit import building
from runtime.audit.building import CUPTI_HEADERS, HERE, needs_cupti_headers, needs_no_gpu, needs_triton, nvcc

from d9m._adapters.cuda import cupti

pytestmark = [needs_cupti_headers, needs_triton]

PRELUDE = """
import contextlib, ctypes, os, sys, warnings
import d9m
from d9m._kernels import machine

PATH = os.path.join(os.environ["FOLDER"], "extension.so")
sys.path.append(os.environ["FOLDER"])
machine.has_amd_gpu = lambda: False
machine.has_nvidia_gpu = lambda: os.environ["GPU"] == "1"
said = []
warnings.simplefilter("always")
warnings.showwarning = lambda message, kind, *_: kind is d9m.NondeterminismWarning and said.append(str(message))

def heard():
    told, said[:] = said[:], []
    return told

@contextlib.contextmanager
def raises(kind=d9m.NondeterminismError):
    caught = []
    try:
        yield caught
    except kind as error:
        assert type(error) is kind
        caught.append(str(error))
    assert caught
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension")
    options = "-shared", "-Xcompiler=-fPIC", "-cudart=none", f"-I{CUPTI_HEADERS}"
    stand_in = nvcc(*options, HERE / "cupti_stand_in.cpp", output=folder / "libcupti_stand_in.so")
    building.extension(folder, "-DSTAND_IN", "-gencode=arch=compute_80,code=sm_80", stand_in)
    return folder


@pytest.fixture
def check(run, folder):
    def check(source, gpu=True, cache="cache", **options):
        variables = {"FOLDER": str(folder), "GPU": str(int(gpu)), "D9M_CACHE_DIR": str(folder / cache)}
        result = run(PRELUDE + textwrap.dedent(source), **variables, **options)
        assert "Exception ignored" not in result.stderr
        return result

    return check


def test_the_callback_numbers_are_those_of_the_header():
    text = (CUPTI_HEADERS / "cupti_driver_cbid.h").read_text()
    numbers = re.findall(r"CBID_(cuLaunch(?:Cooperative)?Kernel(?:Ex)?(?:_ptsz)?) +=\s*(\d+)", text)
    assert {name: int(number) for name, number in numbers} == cupti.LAUNCHES


@pytest.mark.parametrize(
    ("before", "inside"),
    [
        ("import extension", "pass"),
        ("pass", "import extension"),
        ("pass", "extension = ctypes.CDLL(PATH)"),
    ],
)
def test_a_launch_raises_at_its_line_however_the_library_came(check, before, inside):
    check(f"""
        from importlib.machinery import ExtensionFileLoader
        def state():
            return ctypes.CDLL.__init__, ExtensionFileLoader.exec_module, sys.unraisablehook
        start = state()
        {before}
        with d9m.guard():
            {inside}
            extension.sum(False)
            for _ in range(3):
                with raises() as caught:
                    extension.sum(True); os._exit(1)
            extension.sum(False)
        assert caught[0].startswith("`demo::total` adds floats atomically, with `RED.E.ADD.F32"), caught
        assert "train.py:" in caught[0] and "extension.sum(True)" in caught[0] and '"kernel:demo::total"' in caught[0]
        extension.sum(True)
        assert state() == start and not ctypes.CDLL(PATH).subscribed() and not heard()
    """)


def test_a_forked_child_leaves_cupti_alone(check):
    check("""
        library = ctypes.CDLL(PATH)
        with d9m.guard():
            child = os.fork()
        if not child:
            os._exit(not library.subscribed())
        assert os.waitpid(child, 0)[1] == 0 and not library.subscribed()
    """)


def test_allow_and_warn(check):
    result = check("""
        library = ctypes.CDLL(PATH)
        for name in "demo::total", "total", "demo::total<float>", "demo::*", "_ZN4demo5totalIfEEvPT_":
            with d9m.guard(allow=[f"kernel:{name}"]):
                library.sum(1)
                assert not library.subscribed()  # So the torchvision kernel beside it is not watched for either.
                with raises(), d9m.guard(allow=["kernel:other"]):
                    library.sum(1)
                assert not library.subscribed()
        assert not heard()
        import logging
        logging.basicConfig(level=logging.INFO)
        with d9m.guard(mode="warn"):
            for _ in range(3):
                library.sum(1)
            assert len(heard()) == 1
            warnings.simplefilter("error")
            with raises(d9m.NondeterminismWarning):
                library.sum(1)
    """)
    assert "`demo::total`, 3 calls" in result.stderr
    assert result.stderr.count("watching every launch, for: kernel:demo::total\n") == 1


def test_no_error_is_lost(check):
    check("""
        import threading
        library = ctypes.CDLL(PATH)

        @d9m.guard()
        def last_thing():
            with d9m.guard():
                return library.sum(1)

        with raises():
            last_thing()
        assert not library.subscribed()

        with raises(), d9m.guard():
            library.sum_in_a_thread()
            assert "demo::total" in heard()[0]

        with d9m.guard():
            library.sum_in_a_thread()
            with raises():
                library.sum(0)
            with raises(KeyboardInterrupt):
                library.sum_after_ctrl_c()

            def work():
                for _ in range(50):
                    with raises():
                        library.sum(1)
                done.append(True)

            done = []
            worker = threading.Thread(target=work)
            worker.start()
            while worker.is_alive():
                library.sum(0)
            assert done
    """)


def test_with_pytorch(check):
    check("""
        import torch
        from d9m._adapters.cuda import cupti, deferred
        from d9m.torch import _checks

        # A CUDA build would bring the real CUPTI, and make the audit wait as it does further down.
        cupti._library = lambda: ctypes.CDLL(os.path.join(os.environ["FOLDER"], "libcupti_stand_in.so"))
        vars(torch._C).pop("_cuda_init", None)
        with d9m.guard():
            torch.ops.load_library(PATH)
            library = ctypes.CDLL(PATH)

            class Sum(torch.autograd.Function):
                forward = staticmethod(lambda context, x: x + 1)
                backward = staticmethod(lambda context, grad: (library.sum(1), grad)[1])

            x = torch.ones(1, requires_grad=True)
            with raises():
                Sum.apply(x).backward()

            # A C++ node on autograd's GPU thread has no Python frame above it.
            x.register_hook(lambda grad: deferred.hold(d9m.NondeterminismError("held"), under_python=False))
            with raises() as caught:
                (x * 2).backward()
            assert caught == ["held"] and not heard()

            _checks._state.excused = True
            library.sum(1)
            _checks._state.excused = False

            for _ in range(2):
                with torch.profiler.profile() as profile:
                    assert not library.subscribed()
                    x + 1
            assert profile.events()
            (warning,) = heard()
            assert "`demo::total`" in warning and "torch.profiler" in warning

        torch._C._cuda_init, torch.cuda._initialized = lambda: None, False
        torch.cuda._queued_calls.clear()
        with d9m.guard():
            pass
        assert not torch.cuda._queued_calls
        with d9m.guard():
            assert not library.subscribed()  # Until CUDA starts.
            torch._C._cuda_getDeviceCount, torch.cuda._cudart = None, object()
            torch.cuda._lazy_init()
            assert library.subscribed()
            with raises():
                library.sum(1)
        assert not torch.cuda._queued_calls
    """)


def test_where_it_cannot_run_one_warning_says_why(check):
    check(
        """
        from d9m._adapters.cuda import cupti; from d9m._kernels import tools
        library = ctypes.CDLL(PATH)

        def warning():
            with d9m.guard():
                library.sum(1)
                ctypes.CDLL(PATH)
                with d9m.guard():
                    library.sum(1)
            (only,) = heard()
            return only

        tools._copies, copies = lambda name: [], tools._copies
        assert "could not read `extension.so`, as `cuobjdump` was not found" in warning()
        tools._copies = copies

        other = cupti.Subscription(lambda *_: None)
        assert "(`demo::total`): a profiler or a debugger holds CUPTI" in warning()
        other.close()

        cupti._library = lambda: 1 / 0
        assert "the audit failed with ZeroDivisionError" in warning()
        """,
        cache="empty",
    )


@needs_no_gpu
def test_the_real_cupti_refuses_without_a_driver(run):
    result = run("from d9m._adapters.cuda import cupti\ncupti.Subscription(print)", status=1)
    assert "Unreadable: CUPTI refused to subscribe, with status" in result.stderr


def test_with_no_nvidia_gpu_cuda_code_is_not_read(check):
    check(
        """
        with d9m.guard():
            import extension
            extension.sum(True)
            assert "d9m._kernels.images" not in sys.modules
        with d9m.guard(preview=True):
            extension.sum(True)
        machine.has_amd_gpu = lambda: True  # As on a laptop with AMD's graphics.
        with d9m.guard():
            extension.sum(True)
        assert not heard() and not os.path.exists(os.environ["D9M_CACHE_DIR"])
        """,
        gpu=False,
        cache="unused",
    )


def test_a_warm_cache_runs_no_tool_until_the_library_changes(check, folder):
    source = """
        ran = []
        sys.addaudithook(lambda event, details: event == "subprocess.Popen" and ran.append(details))
        with raises(), d9m.guard():
            ctypes.CDLL(PATH).sum(1)
        print(len(ran))
    """
    os.utime(folder / "extension.so")
    assert int(check(source).stdout) > 0
    assert int(check(source).stdout) == 0
