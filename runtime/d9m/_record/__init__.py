"""What runs inside the command that `d9mlint verify` watches.

Every run records digests at each optimizer step. A replay also follows the user's statements, and the ops of a few
steps. Neither draws from the program's generators, and neither imports a framework that the program has not.
"""

import atexit
import functools
import os
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from d9m._core import digests
from d9m._core.imports import ImportWatcher, release
from d9m._core.log import Log
from d9m._core.recorder import Recorder
from d9m._record import surroundings

_OLDEST = {"torch": (2, 3), "tensorflow": (2, 12), "keras": (), "tf_keras": (), "datasets": ()}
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
    """
    log = Log(settings["folder"], settings["root"], settings.get("cells", ()))
    recorder = Recorder(log, settings.get("steps"), settings.get("replay"), settings.get("resuming", False))
    recorder.caches = settings.get("caches")
    recorder.describers.append(functools.partial(_describe, log))
    atexit.register(log.careful(recorder.describe))
    digests.stream_readers.update(random=_python_state, numpy=_numpy_state)
    files = surroundings.Files(recorder, settings.get("earlier"))
    files.start()
    recorder.wrote = log.careful(files.wrote)
    if settings.get("output"):
        surroundings.separate_output(recorder, settings["output"])
    attached: set[str] = set()

    def attach(name: str, module: ModuleType) -> None:
        if name in attached:
            return
        attached.add(name)
        if name == "pathlib":
            files.watch_paths(module)
        elif name == "uuid":
            surroundings.watch_uuids(module, recorder)
        elif "__version__" in vars(module):  # Without one it is a namesake of the user's.
            _attach(name, module, recorder)

    ImportWatcher([*_OLDEST, "pathlib", "uuid"], log.careful(attach)).start()
    if recorder.replay:
        from d9m._record.tracer import Tracer

        Tracer(recorder, settings.get("output")).start()


def _attach(name: str, module: ModuleType, recorder: Recorder) -> None:
    if release(module) < _OLDEST[name]:
        shown = {"release": "{}.{}".format(*release(module)), "oldest": "{}.{}".format(*_OLDEST[name])}
        recorder.log.write("uncovered", library=name, **shown)
    elif name == "torch":
        from d9m._adapters.torch import steps as torch_steps

        torch_steps.attach(recorder)
        if recorder.replay:
            from d9m._adapters.torch import replay as torch_replay

            torch_replay.attach(recorder)
    elif name == "tensorflow":
        from d9m._adapters.tf import steps as tf_steps

        tf_steps.attach(recorder)
        if recorder.replay:
            from d9m._adapters.tf import replay as tf_replay

            tf_replay.attach(recorder)
    elif name == "datasets":
        from d9m._adapters import datasets

        datasets.attach(module, recorder)
    else:
        from d9m._adapters.keras import steps as keras_steps

        keras_steps.attach(module, recorder)


def _describe(log: Log, facts: dict[str, Any]) -> None:
    facts["python"] = sys.version.split()[0]
    for name in _LIBRARIES:
        if (module := sys.modules.get(name)) is not None:
            facts[name] = vars(module).get("__version__")
    facts |= {name: os.environ.get(name) for name in _VARIABLES}
    facts["cores"] = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    script = getattr(sys.modules.get("__main__"), "__file__", None) or next(iter(sys.argv), "")
    if script.endswith(".py") and log.source(script):
        # The recorder brings its own `d9m`, which the program would not have without it.
        has_d9m = any(finder.find_spec("d9m", None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
        log.write("script", path=os.path.abspath(script), has_d9m=has_d9m)


def _python_state() -> str | None:
    generator = getattr(sys.modules.get("random"), "_inst", None)
    return None if generator is None else digests.python_state(generator)


def _numpy_state() -> str | None:
    generator = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    return None if generator is None else digests.numpy_state(generator._bit_generator)
