"""What runs inside the command that `d9mlint verify` watches.

Every run records digests at each optimizer step. A replay also follows the user's statements, and the ops of a few
steps. Neither draws from the program's generators, and neither imports a framework that the program has not.
"""

import contextlib
import importlib
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from d9m._core.imports import ImportWatcher
from d9m._record import machine, surroundings
from d9m._record.log import Log
from d9m._record.recorder import Recorder

_RECORDING = {
    "torch": "torch_steps",
    "tensorflow": "tf_steps",
    "keras": "keras_steps",
    "tf_keras": "keras_steps",
    "datasets": "datasets_cache",
}
_OLDEST = {"torch": (2, 3), "tensorflow": (2, 12)}
_REPLAYING = {"torch": "torch_ops", "tensorflow": "tf_ops"}


def start(settings: Mapping[str, Any]) -> None:
    """Record this process.

    `folder` takes the logs, and paths are written relative to `root`. The run stops after `steps`, if that is set.
    `replay` is the first step to follow op by op. A file written between the two times in `earlier` is the work of an
    earlier run. `output` holds the files that take the command's output, and `caches` is empty when a run starts. With
    `resuming`, each step also records what a checkpoint would have to hold.
    """
    log = Log(settings["folder"], settings["root"])
    recorder = Recorder(log, settings.get("steps"), settings.get("replay"), settings.get("resuming", False))
    recorder.caches = settings.get("caches")
    machine.describe_at_exit(log)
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
            return files.watch_paths(module)
        if name == "uuid":
            return surroundings.watch_uuids(module, recorder)
        if "__version__" not in vars(module):  # Without one it is a namesake of the user's.
            return
        if (release := tuple(map(int, re.findall(r"\d+", module.__version__)[:2]))) < (oldest := _OLDEST.get(name, ())):
            log.write("uncovered", library=name, release="{}.{}".format(*release), oldest="{}.{}".format(*oldest))
            return
        for adapter in (_RECORDING[name], _REPLAYING.get(name) if recorder.replay else None):
            if adapter:
                log.careful(_attach)(adapter, module, recorder)

    ImportWatcher([*_RECORDING, "pathlib", "uuid"], attach, lambda name: contextlib.nullcontext()).start()
    if recorder.replay:
        from d9m._record.tracer import Tracer

        Tracer(recorder).start()


def _attach(adapter: str, module: ModuleType, recorder: Recorder) -> None:
    importlib.import_module(f"{__name__}.{adapter}").attach(module, recorder)
