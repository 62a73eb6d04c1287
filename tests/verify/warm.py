"""Import the named frameworks once, then fork a run for each line of input. A cold start costs ten times a run."""

import atexit
import gc
import importlib
import json
import os
import runpy
import sys
import traceback
import types
from pathlib import Path

import pytest

sys.path.append(os.path.dirname(os.path.dirname(__file__)))
renames = importlib.import_module("renames")


def become(request):
    """Do what a new Python would: take the command's surroundings, start the recorder, and run the program."""
    os.setsid()
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    for number, path in enumerate([os.devnull, request["stdout"], request["stderr"]]):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), number)
    sys.modules["numpy"].random.seed()
    if "torch" in sys.modules:
        sys.modules["torch"].seed()
    with pytest.MonkeyPatch.context() as change:
        if "RENAMED" in os.environ:  # The library itself needs it back.
            renames.remove(os.environ["RENAMED"], change)
        importlib.import_module("d9m._record").start(json.loads(os.environ["D9M_STARTUP"])["d9m._record:start"])
    sys.path[0] = request["folder"]
    sys.argv = request["command"][1:]
    if sys.argv[0] == "-m":
        del sys.modules["__main__"].__file__
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:  # `run_path` would put this module back before the exit handlers, which ask what the script is.
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        main.__file__ = os.path.abspath(sys.argv[0])
        exec(compile(Path(main.__file__).read_text(), main.__file__, "exec"), vars(main))


for name in sys.argv[1:]:
    importlib.import_module(name)
gc.freeze()
for line in sys.stdin:
    if pid := os.fork():
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
        continue
    status = 0
    atexit._clear()
    try:
        become(json.loads(line))
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)
