"""The guard's options, that its switches stay on, that it reaches the whole job, and that it leaves nothing behind."""

import multiprocessing
import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import d9m

cudnn = torch.backends.cudnn


def switches():
    return torch.get_deterministic_debug_mode(), cudnn.deterministic, cudnn.benchmark


@pytest.mark.parametrize("call", [d9m.guard, d9m.enable])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mode": "warning"}, ValueError, '`mode` must be "raise" or "warn"'),
        ({"preview": 1}, TypeError, "`preview` must be True or False"),
        ({"allow": "put_"}, TypeError, r"write `allow=\['put_'\]`"),
        ({"allow": None}, TypeError, "a list of names"),
        ({"allow": [torch.median]}, TypeError, "as strings"),
        ({"allow": ["adaptive_avg_pol2d"]}, ValueError, "Did you mean 'adaptive_avg_pool2d'"),
        ({"allow": ["torch.nn.functional.grid_sampel"]}, ValueError, "Did you mean 'grid_sample'"),
        ({"allow": ["aten::cumsum.out"]}, ValueError, "write 'aten::cumsum'"),
        ({"allow": ["kernel:"]}, ValueError, "no op that the guard knows"),
        ({"allow": [""]}, ValueError, "no op that the guard knows"),
    ],
)
def test_a_bad_option_is_refused_before_anything_changes(call, options, error, message):
    with pytest.raises(error, match=message):
        call(**options)
    assert not torch.are_deterministic_algorithms_enabled()


def test_allow_takes_any_iterable_of_either_frameworks_ops_and_of_kernels():
    names = iter(["tf.image.crop_and_resize", "sparse.mm", "kernel:my_*", "scatter_kernel", "median"])

    @d9m.guard(allow=names, substitute=False, preview=True)
    def middle():
        return torch.ones(3).median(0).values

    assert middle() == middle() == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda: torch.use_deterministic_algorithms(False),
        lambda: torch.use_deterministic_algorithms(True, warn_only=True),
        lambda: torch.set_deterministic_debug_mode("default"),
        lambda: setattr(cudnn, "benchmark", True),
        lambda: setattr(cudnn, "deterministic", False),
        lambda: cudnn.set_flags(_benchmark=True),
    ],
    ids=["off", "warn_only", "debug mode", "benchmark", "cudnn", "set_flags"],
)
def test_a_switch_stays_on_and_its_line_gets_one_warning(change):
    before = switches()
    with pytest.warns(d9m.NondeterminismWarning, match="the guard has kept the switch") as found, d9m.guard():
        change(), change()
        assert switches() == (2, True, False)
    assert [(each.filename, each.lineno) for each in found] == [(__file__, change.__code__.co_firstlineno)]
    assert switches() == before
    copy = pickle.loads(pickle.dumps(found[0].message))
    assert (type(copy), str(copy)) == (d9m.NondeterminismWarning, str(found[0].message))


def test_settings_that_agree_with_the_guard_are_quiet():
    with warnings.catch_warnings(), d9m.guard():
        warnings.simplefilter("error", d9m.NondeterminismWarning)
        torch.use_deterministic_algorithms(True)
        cudnn.benchmark, cudnn.deterministic = False, True
        with cudnn.flags(enabled=False), d9m.guard():
            assert switches() == (2, True, False)
        with pytest.raises(TypeError):
            torch.use_deterministic_algorithms("yes")


def test_inductors_switch_holds_in_every_thread():
    from torch._inductor import config

    with ThreadPoolExecutor(1) as other:
        with d9m.guard(), config.patch(deterministic=False):
            assert config.deterministic
            assert other.submit(lambda: config.deterministic).result()
        assert not config.deterministic
        assert not other.submit(lambda: config.deterministic).result()

        last = d9m.guard()
        with d9m.guard():
            other.submit(last.__enter__).result()
        other.submit(last.__exit__, None, None, None).result()
        assert not config.deterministic


@pytest.mark.parametrize("deterministic", [False, "warn"])
def test_lightnings_trainer_cannot_turn_the_mode_off(deterministic):
    from lightning import Trainer

    with pytest.warns(d9m.NondeterminismWarning) as found, d9m.guard(0):
        Trainer(deterministic=deterministic, benchmark=not deterministic, logger=False)
        assert switches() == (2, True, False)
    (ours,) = [each for each in found if each.category is d9m.NondeterminismWarning]
    assert "    Trainer(deterministic=deterministic" in str(ours.message)


def test_a_release_that_lacks_a_private_name_gets_one_warning_and_the_rest_of_the_guard(monkeypatch):
    monkeypatch.delattr(torch._prims_common, "alert_not_deterministic")
    with (
        pytest.warns(d9m.NondeterminismWarning, match="this release of `torch`.*alert_not_deterministic") as found,
        d9m.guard(0, substitute=False, preview=True),
        pytest.raises(d9m.NondeterminismError),
    ):
        torch.ones(3).median(0)
    assert len(found) == 1
    assert not torch.are_deterministic_algorithms_enabled()


def test_an_import_that_is_under_way_as_the_last_guard_ends_asks_every_finder(monkeypatch):
    guard, asked = d9m.guard(), []
    first = SimpleNamespace(find_spec=lambda name, *_: guard.__exit__(None, None, None) if name == "absent" else None)
    second = SimpleNamespace(find_spec=lambda name, *_: asked.append(name))
    monkeypatch.setattr(sys, "meta_path", [first, second, *sys.meta_path])
    guard.__enter__()
    with pytest.raises(ModuleNotFoundError):
        __import__("absent")
    assert "absent" in asked


def test_children_get_the_options_and_seeds_of_their_own(run):
    source = """
        import multiprocessing, random, sys, d9m
        from d9m._core import scopes as _scopes

        def report(pipe):
            scope = _scopes.current()
            pipe.send((scope and scope.policy.mode, random.random()))

        def child(method):
            mine, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context(method).Process(target=report, args=[theirs])
            process.start()
            process.join()
            return mine.recv()

        if __name__ == "__main__":
            for method in sys.argv[1:]:
                with d9m.guard(1, mode="warn"):
                    first = child(method), child(method)
                with d9m.guard(1, mode="warn"):
                    assert (child(method), child(method)) == first
                assert first[0][0] == first[1][0] == "warn" and first[0][1] != first[1][1]
                one, other = child(method), child(method)
                assert one[0] is None and one not in first and one != other
                print(first)
    """
    methods = multiprocessing.get_all_start_methods()
    assert run(source, *methods).stdout == run(source, *methods).stdout


def test_a_spawned_loader_worker_and_each_rank_are_guarded(run, tmp_path):
    (tmp_path / "rank.py").write_text(
        "import os, d9m, torch, torch.distributed as dist\n"
        "with d9m.guard(3, substitute=False, preview=True):\n"
        "    dist.init_process_group('gloo')\n"
        "    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(1, 1, 1))\n"
        "    try:\n"
        "        torch.nn.functional.adaptive_avg_pool2d(model(torch.ones(1, 1, 5, 5)), 3).sum().backward()\n"
        "    except d9m.NondeterminismError:\n"
        "        open(f'rank{dist.get_rank()}.txt', 'w').write(str(torch.rand(1).item()))\n"
        "    dist.barrier()\n"
        "    dist.destroy_process_group()\n"
    )
    run("""
        import torch, d9m
        from torch.distributed.run import main
        from torch.utils.data import DataLoader

        def mode(items):
            return torch.get_deterministic_debug_mode()

        if __name__ == "__main__":
            with d9m.guard(0):
                loader = DataLoader([0], num_workers=1, collate_fn=mode, multiprocessing_context="spawn")
                assert list(loader) == [2]
            loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
            main(["--nproc-per-node=2", *loopback, "rank.py"])
    """)
    assert (tmp_path / "rank0.txt").read_text() == (tmp_path / "rank1.txt").read_text()


def test_the_summary_of_enable_comes_once_as_the_program_ends(run):
    result = run("""
        import d9m
        from d9m._core import errors as _errors, report as _report

        for _ in range(2):
            d9m.enable(mode="warn")
            _report.offend(_errors.Offence("op", "varies", "It does.", "Stop."))
    """)
    assert result.stderr.count("NondeterminismWarning: `op` varies") == 1
    assert result.stderr.endswith("d9m summary: 1 nondeterministic op ran\n  train.py:6  `op`, 2 calls\n")


def test_any_exit_leaves_every_flag_variable_hook_and_kernel_as_it_was(run):
    run("""
        import contextlib, inspect, multiprocessing.spawn, os, sys, warnings
        import numpy, torch, torch._inductor.lowering, d9m

        ROOTS = "builtins importlib multiprocessing numpy os random sys threading torch triton warnings".split()
        ALL = {"mode": "warn", "allow": ["aten::relu"], "preview": True}

        def state():
            found = {("environment", name): value for name, value in os.environ.items()}
            for name, module in list(sys.modules.items()):
                if name.partition(".")[0] in ROOTS:
                    for key, value in list(vars(module).items()):
                        if type(value) is type or inspect.isclass(type(value)) and issubclass(type(value), type):
                            found |= {(name, key, part): id(each) for part, each in vars(value).items()}
                        if callable(value):
                            found[name, key] = id(value)
            for op in torch._C._dispatch_get_all_op_names():
                found[op] = torch._C._dispatch_dump(op)
            cudnn, inductor = torch.backends.cudnn, torch._inductor
            found["flags"] = torch.get_deterministic_debug_mode(), cudnn.benchmark, cudnn.deterministic
            found["fill"] = torch.utils.deterministic.fill_uninitialized_memory
            found["setters"] = [vars(type(cudnn))[name].setter for name in ("benchmark", "deterministic")]
            found["inductor"] = inductor.config.get_config_copy(), dict(inductor.lowering.lowerings)
            return found | {"hooks": (list(sys.meta_path), list(warnings.filters), sys.getprofile(), sys.gettrace())}

        def work():
            torch.zeros(3).put_(torch.tensor([0]), torch.ones(1))
            torch.nn.functional.adaptive_avg_pool2d(torch.nn.Conv2d(1, 1, 1)(torch.rand(1, 5, 5)), 3).sum().backward()
            torch.backends.cudnn.benchmark = True

        def leave(error):
            with contextlib.suppress(BaseException), d9m.guard(0, **ALL), d9m.guard(substitute=False, **ALL):
                work()
                seen.append(state() if not seen else None)
                if error:
                    raise error

        seen = []
        leave(None)  # Our ops are defined, and some modules are imported, on first use.
        before = state()
        assert sum(seen[0].get(key) != value for key, value in before.items()) > 50
        for error in None, KeyboardInterrupt(), SystemExit(1):
            leave(error)
        after = state()
        assert len(seen) == 4
        assert [key for key in {*before, *after} if before.get(key) != after.get(key)] == []
        assert not [op for op, table in after.items() if str(op).startswith("aten::") and "d9m" in table]
    """)


def test_a_projects_own_table_names_and_explains_a_refusal(run, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.d9mlint]\nextend-libraries = ["acme.toml"]\n')
    (tmp_path / "acme.toml").write_text(
        'library = "acme"\nmodules = ["acme"]\n[[call]]\nnames = ["acme.splat"]\nop = "splat"\n'
        'refusal = ["splat_cuda"]\nwhy = "Its threads race."\nremedy = "Call `acme.gather`."\n'
    )
    source = """
        import d9m
        d9m.guard(allow=["splat"])
        with d9m.guard():
            raise RuntimeError("splat_cuda does not have a deterministic implementation, but you set the mode")
    """
    error = run(source, status=1).stderr.partition("d9m.NondeterminismError: ")[2]
    assert error.startswith("`splat` has no deterministic")
    assert "Call `acme.gather`" in error
