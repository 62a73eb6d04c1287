"""XLA's flag for JAX. It is read once in a process, so what depends on a fresh one shares a child."""

import os
from contextlib import ExitStack

import pytest

from d9m._adapters import jax as switches

FLAG = "--xla_gpu_deterministic_ops=true"


def test_xla_reads_the_flag_and_a_running_gpu_backend_without_it_gets_one_warning(run, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    run(
        f"""
        import os, pathlib, warnings
        import d9m

        warnings.simplefilter("error", d9m.NondeterminismWarning)
        with d9m.guard():
            assert "XLA_FLAGS" not in os.environ
            import jax
            assert os.environ["XLA_FLAGS"] == "{FLAG}"
        assert "XLA_FLAGS" not in os.environ

        with d9m.guard():
            os.environ["XLA_FLAGS"] = "--xla_dump_to=dump --xla_gpu_deterministic_ops=false"
            jax.jit(lambda x: x + 1)(1)
        assert "XLA_FLAGS" not in os.environ
        options = "".join(path.read_text() for path in pathlib.Path("dump").glob("*debug_options*"))
        assert "xla_gpu_deterministic_ops: true" in options, options

        running = jax._src.xla_bridge._backends
        running["cuda"] = running["cpu"]  # Only the name is read.
        with d9m.guard():
            pass

        d9m._adapters.jax._started_with_flag = False
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with d9m.guard(), d9m.guard():
                assert "XLA_FLAGS" not in os.environ
        assert ["does not check JAX's GPU kernels" in str(each.message) for each in caught] == [True]

        del running["cuda"]
        with d9m.guard():
            pass
        """,
        JAX_PLATFORMS="cpu",
    )


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", FLAG),
        ("--xla_dump_to=x", f"--xla_dump_to=x {FLAG}"),
        ("--xla_gpu_deterministic_ops", "--xla_gpu_deterministic_ops"),
        ("--xla_gpu_exclude_nondeterministic_ops=true", "--xla_gpu_exclude_nondeterministic_ops=true"),
        ("flags.txt", f"--xla_dump_to=y {FLAG}"),
        ("missing.txt", "missing.txt"),
    ],
)
def test_the_users_flags_are_kept(given, expected, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flags.txt").write_text("--xla_dump_to=y\n")
    monkeypatch.setenv("XLA_FLAGS", given)
    with ExitStack() as undo:
        switches._set_flag(undo)
        assert os.environ["XLA_FLAGS"] == expected
    assert os.environ["XLA_FLAGS"] == given
