"""A real extension, in a process of its own since a library cannot be unloaded."""

import os
import re
import textwrap

import mock_cuda
import pytest
from mock_cuda.building import folders

from d9m._adapters.cuda import cupti

pytestmark = mock_cuda.needs_mock

PRELUDE = """
import contextlib, ctypes, os, sys, warnings
import d9m

PATH, LARGE = (os.path.join(os.environ["FOLDER"], name) for name in ("extension.so", "large.so"))
sys.path.append(os.environ["FOLDER"])
driver = ctypes.CDLL("libcuda.so.1")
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


@pytest.fixture
def check(run, extension):
    folder = extension.parent

    def check(source, *args, cache="cache"):
        variables = {"FOLDER": str(folder), "D9M_CACHE_DIR": str(folder / cache)}
        result = run(PRELUDE + textwrap.dedent(source), *args, **variables)
        assert "Exception ignored" not in result.stderr
        return result

    return check


def test_the_callback_numbers_are_those_of_the_header():
    text = next(folders("nvidia")[0].glob("*/include/cupti_driver_cbid.h")).read_text()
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
        assert caught[0].startswith("`demo::total` adds floats atomically, with `REDG.E.ADD.F32"), caught
        assert "in `extension.so`" in caught[0]
        assert "train.py:" in caught[0] and "extension.sum(True)" in caught[0] and '"kernel:demo::total"' in caught[0]
        extension.sum(True)
        assert state() == start and not driver.mock_is_subscribed() and not heard()
    """)


def test_a_forked_child_leaves_cupti_alone(check):
    check("""
        library = ctypes.CDLL(PATH)
        with d9m.guard():
            child = os.fork()
        if not child:
            os._exit(not driver.mock_is_subscribed())
        assert os.waitpid(child, 0)[1] == 0 and not driver.mock_is_subscribed()
    """)


def test_allow_and_warn(check):
    result = check("""
        library = ctypes.CDLL(PATH)
        for name in "demo::total", "total", "demo::total<float>", "demo::*", "_ZN4demo5totalIfEEvPT_":
            with d9m.guard(allow=[f"kernel:{name}"]):
                library.sum(1)
                assert not driver.mock_is_subscribed()  # So the torchvision kernel beside it is not watched for either.
                with raises(), d9m.guard(allow=["kernel:other"]):
                    library.sum(1)
                assert not driver.mock_is_subscribed()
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
    assert result.stderr.count("watching launches, for: kernel:demo::total, extension.so\n") == 1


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
        assert not driver.mock_is_subscribed()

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


def test_with_pytorch(check, autograd_function):
    check(f"""
        import torch
        queued = list(torch.cuda._queued_calls)
        with d9m.guard():
            pass
        assert torch.cuda._queued_calls == queued
        with d9m.guard():
            torch.ops.load_library(PATH)
            library = ctypes.CDLL(PATH)
            assert not driver.mock_is_subscribed()  # Until CUDA starts.
            x = torch.ones(1, device="cuda", requires_grad=True)

            class Sum(torch.autograd.Function):
                forward = staticmethod(lambda context, x: x + 1)
                backward = staticmethod(lambda context, grad: (library.sum(1), grad)[1])

            with raises():
                Sum.apply(x).backward()

            torch.ops.load_library({str(autograd_function)!r})
            total = torch.ops.demo.total(x)
            with raises() as caught:
                total.backward()
            for part in "`extension.so`", "CppNode<Total>", "total = torch.ops.demo.total(x)", "total.backward()":
                assert part in caught[0], caught[0]

            @torch.library.custom_op("demo::whole", mutates_args=())
            def whole(x: torch.Tensor) -> torch.Tensor:
                library.sum(1)
                return x.clone()

            with d9m.guard(allow=["demo::whole"]):
                whole(x)
            assert not heard()

            for _ in range(2):
                with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                    assert not driver.mock_is_subscribed()
                    x + 1
            assert profile.events()
            (warning,) = heard()
            assert "`demo::total`" in warning and "torch.profiler" in warning
    """)


def test_a_library_costs_nothing_until_it_launches(check):
    source = """
        import torch
        ran = []
        sys.addaudithook(lambda event, details: event == "subprocess.Popen" and ran.append(details))
        early = sys.argv[1] == "early" and ctypes.CDLL(LARGE)
        with d9m.guard():
            x = torch.ones(1, device="cuda")
            library = ctypes.CDLL(LARGE)
            x.sin()
            assert not ran and not driver.mock_reports_launches()
            with raises() as caught:
                library.sum(1)
            assert "in `large.so`" in caught[0] and not heard()
    """
    assert "reading the GPU code in" in check(source, "early", cache="early").stderr
    check(source, "late", cache="late")


def test_a_library_that_may_have_launched_before_the_guard_is_watched(check):
    check("""
        import torch
        library = ctypes.CDLL(LARGE)
        library.sum(1)
        for _ in range(2):
            with d9m.guard():
                torch.ones(1, device="cuda").sin()
                with raises():
                    library.sum(1)
    """)


def test_launches_are_watched_until_the_driver_is_seen_to_report_a_load(check):
    check("""
        from d9m._adapters.cuda import cupti
        cupti.MODULE_LOADED += 1
        with d9m.guard(), raises():
            ctypes.CDLL(LARGE).sum(1)
    """)


def test_where_it_cannot_run_one_warning_says_why(check):
    check(
        """
        from d9m._adapters.cuda import cupti; from d9m._kernels import machine as tools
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
        assert "(`demo::total`) in `extension.so`: a profiler or a debugger holds CUPTI" in warning()
        other.close()

        cupti._library = lambda: 1 / 0
        assert "the audit failed with ZeroDivisionError" in warning()
        """,
        cache="empty",
    )


def test_with_no_nvidia_gpu_cuda_code_is_not_read(check):
    check(
        """
        from d9m._kernels import machine
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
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
        cache="unused",
    )


def test_a_warm_cache_runs_no_tool_until_the_library_changes(check, extension):
    source = """
        ran = []
        sys.addaudithook(lambda event, details: event == "subprocess.Popen" and ran.append(details))
        with raises(), d9m.guard():
            ctypes.CDLL(PATH).sum(1)
        print(len(ran))
    """
    os.utime(extension)
    assert int(check(source).stdout) > 0
    assert int(check(source).stdout) == 0
