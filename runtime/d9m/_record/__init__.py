"""What runs inside the command that `d9mlint verify` watches.

Every run records digests at each optimizer step. A replay also follows the user's statements, and the ops of a few
steps. Neither draws from the program's generators, and neither imports a framework that the program has not.
"""

import atexit
import functools
import itertools
import os
import re
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any

from d9m._adapters import hydra, registry
from d9m._core import digests
from d9m._core.imports import release
from d9m._core.log import Log
from d9m._core.recorder import Recorder
from d9m._core.streams import Stream
from d9m._record import clocks, surroundings

_OLDEST = {"torch": (2, 3), "tensorflow": (2, 12), "keras": (), "tf_keras": (), "datasets": ()}
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_SEED = re.compile(r"(?i)(?!D9M)[\w.+-]*(seed|_rank|_procid|tf_config)(=|$)")  # Or a rank, which gets its own.
_LIBRARIES = (
    *("accelerate", "jax", "jaxlib", "keras", "lightning", "numpy", "pandas", "pytorch_lightning", "scipy", "sklearn"),
    *("tensorflow", "tf_keras", "torch", "torchvision", "transformers", "triton"),
)
_VARIABLES = (
    *("CUBLAS_WORKSPACE_CONFIG", "MKL_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("TF_ENABLE_ONEDNN_OPTS", "TF_NUM_INTEROP_THREADS", "TF_NUM_INTRAOP_THREADS", "XLA_FLAGS"),
)


def start(settings: Mapping[str, Any]) -> None:
    """Record this process.

    `folder` takes the logs, and paths are written relative to `root`. The run stops after `steps`, if that is set.
    `replay` is the first step to follow op by op. A file written between the two times in `earlier` is the work of an
    earlier run. `output` holds the files that take the command's output, and `caches` is empty when a run starts. With
    `resuming`, each step also records what a checkpoint would have to hold. `cells` are those of a notebook.
    `began` is when the run did, by the clock of files. With `pace`, the clocks move on by that at each reading.
    """
    log = Log(settings["folder"], settings["root"], settings.get("cells", ()))
    recorder = Recorder(log, settings.get("steps"), settings.get("replay"), settings.get("resuming", False))
    recorder.caches = settings.get("caches")
    folder = ""
    with suppress(OSError):  # It may have been removed.
        folder = os.getcwd()
    recorder.describers.append(functools.partial(_describe, recorder, folder))
    atexit.register(log.careful(recorder.describe))
    files = surroundings.Files(recorder, settings.get("began", 0), settings.get("earlier"))
    files.start()
    recorder.wrote = log.careful(files.wrote)
    recorder.before_stop.append(_flush)
    if settings.get("output"):
        surroundings.separate_output(recorder, settings["output"])
    recorder.watch("uuid", surroundings.watch_uuids, "the UUIDs that the program makes")
    recorder.watch(hydra.SWEEPERS, hydra.watch_sweeps, "the jobs of a Hydra sweep")
    for stream in (each for each in registry.STREAMS if each.checksums):
        recorder.watch(stream.module, functools.partial(_follow, stream), f"{stream.title}'s global stream")
    for name in _OLDEST:
        recorder.watch(name, functools.partial(_attach, name), f"what `{name}` does", decides=True)
    if settings.get("pace"):
        clocks.set_pace(log, settings["pace"])
    if recorder.replay:
        from d9m._record.tracer import Tracer

        Tracer(recorder, settings.get("output")).start()
    recorder.patcher.start()


def _flush() -> None:
    with suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()


def _follow(stream: Stream, recorder: Recorder, undo: ExitStack) -> None:
    assert stream.checksums is not None
    read = functools.partial(stream.checksums, sys.modules[stream.module])
    read()  # A release that it does not fit fails here, and not in a step.
    digests.stream_readers[stream.name] = read


def _attach(name: str, recorder: Recorder, undo: ExitStack) -> None:
    """The adapters import their frameworks, and so are imported after them."""
    module = sys.modules[name]
    if release(module) < _OLDEST[name]:
        why = "that needs {}.{} or later, and this is {}.{}".format(*_OLDEST[name], *release(module))
        recorder.lose(f"what `{name}` does", why)
    elif name == "torch":
        from d9m._adapters.torch import steps as torch_steps

        torch_steps.attach(recorder)
    elif name == "tensorflow":
        from d9m._adapters.tf import steps as tf_steps

        tf_steps.attach(recorder)
    elif name == "datasets":
        from d9m._adapters import datasets

        datasets.attach(module, recorder)
    else:
        from d9m._adapters.keras import steps as keras_steps

        keras_steps.attach(module, recorder)
    if recorder.replay and name in ("torch", "tensorflow") and release(module) >= _OLDEST[name]:
        recorder.watch(name, _replay_torch if name == "torch" else _replay_tensorflow, f"the ops of `{name}`")


def _replay_torch(recorder: Recorder, undo: ExitStack) -> None:
    from d9m._adapters.torch import replay

    replay.attach(recorder)


def _replay_tensorflow(recorder: Recorder, undo: ExitStack) -> None:
    from d9m._adapters.tf import replay

    replay.attach(recorder)


def _describe(recorder: Recorder, folder: str, facts: dict[str, Any]) -> None:
    """`folder` is the one that the process started in."""
    log = recorder.log
    facts["python"] = sys.version.split()[0]
    for name in _LIBRARIES:
        if (module := sys.modules.get(name)) is not None:
            facts[name] = vars(module).get("__version__")
    facts |= {name: os.environ.get(name) for name in _VARIABLES}
    facts["cores"] = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    script = os.path.join(folder, getattr(sys.modules.get("__main__"), "__file__", None) or next(iter(sys.argv), ""))
    if script.endswith(".py") and log.source(script):
        # The recorder brings its own `d9m`, which the program would not have without it.
        has_d9m = any(finder.find_spec("d9m", None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
        for job, arguments in enumerate(recorder.jobs or [sys.argv[1:]]):
            given = (*itertools.pairwise([*arguments, ""]), *sorted(os.environ.items()))
            seeds = [name if "=" in name else f"{name}={value}" for name, value in given if _SEED.match(name)]
            log.write("script", path=os.path.abspath(script), has_d9m=has_d9m, seeds=" ".join(seeds), job=job)
    modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
    files = (str(vars(each).get("__file__")) for each in modules)
    own = (each for each in files if "-packages" not in each and not each.startswith(_STANDARD_LIBRARY))
    log.write("modules", paths=[os.path.abspath(each) for each in own if each.endswith(".py") and log.source(each)])
