"""In a replay, record what each of the user's statements reads, writes and draws.

Two such records, side by side, show where a difference comes from and how it travels.
"""

import atexit
import contextlib
import functools
import itertools
import linecache
import os
import random
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from d9m._core import digests
from d9m._core.patches import intercept
from d9m._core.recorder import Recorder
from d9m._record import values
from d9m._record.statements import Statement, by_line

_ALWAYS = 8  # So many passes over a statement are recorded, then every pass while the allowance lasts, then ever fewer.
_ALLOWANCE = 2.0  # Seconds: for all the steps before the replayed ones, and again for each of those.
_MOST_RESULTS = 32
_INLINE = {"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}
_LOADING = {"__getitem__", "__getitems__", "fetch", "generator_py_func"}
_SEED_PARAMETERS = ("seed", "random_state", "rng", "random_seed")
_DRAWS = re.compile(r"rand|shuffle|choice|sample|perm|normal|uniform|gauss|beta|gamma|dropout|seed|nomial|poisson|expo")


@dataclass
class _Frame:
    statement: Statement | None = None
    line: int = 0
    record: dict[str, Any] | None = None  # None where this pass is left out.
    generators: dict[int, tuple[str, str]] = field(default_factory=dict)  # Those in libraries' objects, before it.
    above: int = 0  # The rows of a notebook above its cell.


@dataclass
class _Thread:
    stack: list[tuple[FrameType, _Frame]] = field(default_factory=list)
    states: dict[str, str] = field(default_factory=dict)
    passes: Counter[Any] = field(default_factory=Counter)
    switches: int = 0

    @property
    def top(self) -> _Frame | None:
        return self.stack[-1][1] if self.stack else None


class Tracer:
    def __init__(self, recorder: Recorder, output: str | None) -> None:
        """`output` is the folder of the file that takes standard output."""
        self._recorder = recorder
        self._stdout = output and os.path.join(output, "stdout")
        self._local = threading.local()
        self._spent: Counter[int] = Counter()  # In nanoseconds.
        self._switches = 0
        self._entropy: set[object] = set()
        self._running: _Thread | None = None
        self._advance = recorder.log.careful(self._advance_carelessly)

    def start(self) -> None:
        self._recorder.before_stop.append(self._finish)
        atexit.register(self._finish)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: vars(self._local).clear())
        self._recorder.watch("sys", self._watch_python, "threads, and Python's generators that take entropy")
        needs = ".bit_generator.randbits"
        self._recorder.watch("numpy.random", self._watch_numpy, "NumPy's generators that take entropy", needs)
        sys.addaudithook(self._on_audit)
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    def _watch_python(self, recorder: Recorder, undo: contextlib.ExitStack) -> None:
        intercept(os, "_exit", self._exit, undo)
        intercept(random.Random, "seed", self._seed, undo)
        intercept(threading.Thread, "start", functools.partial(self._starting, "threads"), undo)

    def _watch_numpy(self, recorder: Recorder, undo: contextlib.ExitStack) -> None:
        """NumPy imports its generators at their first use, so the statement that imports them may also draw."""
        thread = self._thread()
        thread.states = digests.stream_states() | thread.states
        intercept(sys.modules["numpy.random.bit_generator"], "randbits", self._take_entropy, undo)

    def _seed(self, original: Callable[..., None], generator: Any, a: Any = None, *args: Any, **kwargs: Any) -> None:
        (original if a is not None else functools.partial(self._take_entropy, original))(generator, a, *args, **kwargs)

    def _take_entropy(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._recorder.log.careful(self._note_entropy)(sys._getframe(1))
        return original(*args, **kwargs)

    def _note_entropy(self, frame: FrameType) -> None:
        """Say which library's class or function makes a generator with no seed, and on which of the user's lines."""
        log = self._recorder.log
        inside = list(itertools.takewhile(lambda each: not log.source(each.f_code.co_filename), _stack(frame)))
        packages = [each.f_globals.get("__name__", "").partition(".")[0] for each in inside]
        makers = [at for at, package in enumerate(packages) if package not in ("d9m", "numpy", "random")]
        if not makers or packages[makers[0]] in sys.stdlib_module_names or (site := log.place(frame)) is None:
            return
        first = inside[makers[0]]
        # `RandomState(0)` takes entropy too, and then throws it away.
        is_seeded = re.search(r"RandomState\((?!\)|None)", linecache.getline(first.f_code.co_filename, first.f_lineno))
        if is_seeded or any(each.f_code.co_name == "<module>" for each in inside):
            return
        package = packages[makers[0]]
        own = [inside[at] for at in reversed(makers) if packages[at] == package]
        keyword = _unset_seed(own[0]) if own[0] is inside[-1] else ""
        named = own[0] if keyword else next((each for each in own if "self" in each.f_locals), own[0])
        name = type(named.f_locals["self"]).__name__ if "self" in named.f_locals else named.f_code.co_name
        if (event := (site, f"{package}.{name}", keyword)) not in self._entropy:
            self._entropy.add(event)
            log.write("entropy", site=site, library=event[1], keyword=keyword)

    def _on_audit(self, event: str, arguments: Any) -> None:
        if event in ("os.fork", "subprocess.Popen"):
            self._starting("workers", lambda: None)

    def _starting(self, what: str, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        top = self._thread().top
        if top is not None and top.record is not None and top.record.get("starts") != "workers":
            top.record["starts"] = what
        original(*args, **kwargs)

    def _on_call(self, frame: FrameType, event: str, result: Any) -> Any:
        code = frame.f_code
        if not self._recorder.log.source(code.co_filename) or code.co_name in _INLINE or _is_compiling():
            return None
        thread = self._thread()
        if not self._is_sampled(thread, code):
            return None
        self._advance(thread, frame, event, result)
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, result: Any) -> Any:
        thread = self._thread()
        if event != "exception" and thread.stack and thread.stack[-1][0] is frame:
            self._advance(thread, frame, event, result)
        return self._on_event

    def _advance_carelessly(self, thread: _Thread, frame: FrameType, event: str, result: Any) -> None:
        began = time.perf_counter_ns()
        top = thread.top
        is_fresh = top is not None and top.record is not None
        if is_fresh:
            self._settle(thread, top)
        if event == "call" or top is None:
            thread.stack.append(
                (frame, _Frame(above=(self._recorder.log.source(frame.f_code.co_filename) or ("", 0))[1]))
            )
        elif event == "return":
            digest = values.of_value(result) if result is not None and top.record is not None else None
            self._close(frame, top, digest)
            thread.stack.pop()
            if (caller := thread.top) is not None and caller.record is not None:
                if digest and len(reads := caller.record["reads"]) < _MOST_RESULTS:
                    reads[f"{frame.f_code.co_name}() {len(reads)}"] = digest
                if not is_fresh:
                    self._settle(thread, None)
        else:
            statement = by_line(frame.f_code.co_filename).get(frame.f_lineno)
            if statement is not top.statement:
                if top.record is not None and "if" in top.record["calls"]:
                    top.record["then"] = frame.f_lineno
                self._close(frame, top, None)
                top.statement = statement
                if statement and self._is_sampled(thread, key := (frame.f_code, statement.first)):
                    top.record = self._open(frame, statement, thread.passes[key, self._period])
                    top.generators = values.inner_generators(frame, statement.loaded) if statement.calls else {}
                    if not is_fresh:
                        self._settle(thread, None)
            top.line = top.above + frame.f_lineno
        self._spent[self._period] += time.perf_counter_ns() - began

    def _open(self, frame: FrameType, statement: Statement, number: int) -> dict[str, Any]:
        thread = threading.current_thread()
        file, above = self._recorder.log.source(frame.f_code.co_filename) or ("", 0)
        return {
            "site": (file, above + statement.first),
            "last": above + statement.last,
            "function": frame.f_code.co_name,
            "thread": "" if thread is threading.main_thread() else thread.name,
            "period": self._period,
            "pass": number,
            "step": self._recorder.step,
            "calls": statement.calls,
            "loading": _is_loading(frame),
            "reads": _digests(frame, statement.loaded),
            "draws": {},
            "printed": self._printed(0)[0] if "print" in statement.calls else None,
        }

    def _close(self, frame: FrameType, state: _Frame, result: str | None) -> None:
        record, state.record = state.record, None
        if record is None or state.statement is None:
            return
        reads = record["reads"]
        writes = {name: now for name, now in _digests(frame, state.statement.loaded).items() if now != reads.get(name)}
        if frame.f_code.co_name != "<lambda>":  # Its line is that of the statement which made it.
            writes |= _digests(frame, state.statement.stored)
        if result:
            writes["return"] = result
        after = values.inner_generators(frame, state.statement.loaded) if record["calls"] else {}
        record["moved"] = [each for key, each in after.items() if state.generators.get(key) != each]
        if record["printed"] is not None:
            record["printed"] = self._printed(record["printed"])[1]
        if reads or writes or record["draws"] or record["calls"]:
            self._recorder.log.write("statement", **record, writes=writes)

    def _printed(self, since: int) -> tuple[int, str]:
        """The size of standard output, and a digest of the start of what follows `since`."""
        with contextlib.suppress(AttributeError, OSError, ValueError), open(self._stdout or os.devnull, "rb") as file:
            sys.stdout.flush()
            file.seek(since)
            return os.fstat(file.fileno()).st_size, digests.checksum(file.read(1 << 14))
        return 0, ""

    def _settle(self, thread: _Thread, drawer: _Frame | None) -> None:
        """Put down to `drawer` whatever has happened to the generators since this thread last looked."""
        if self._running is not thread:
            self._running = thread
            self._switches += 1
        before, thread.states = thread.states, digests.stream_states()
        is_alone, thread.switches = thread.switches == self._switches, self._switches
        if drawer is None or drawer.record is None:
            return
        calls = drawer.record["calls"]
        if is_alone or any(map(_DRAWS.search, calls)):  # Else another thread may have drawn.
            for stream, now in thread.states.items():
                if now != before.get(stream, None if any("seed" in each for each in calls) else now):
                    draw = drawer.record["draws"].setdefault(stream, {"line": drawer.line, "from": before.get(stream)})
                    draw["to"] = now

    def _is_sampled(self, thread: _Thread, key: Any) -> bool:
        period = self._period
        number = thread.passes[key, period] = thread.passes[key, period] + 1
        return number <= _ALWAYS or self._spent[period] < _ALLOWANCE * 1e9 or not number & (number - 1)

    @property
    def _period(self) -> int:
        step = self._recorder.step
        return step if step + 1 >= (self._recorder.replay or 0) else 0

    def _thread(self) -> _Thread:
        if not hasattr(self._local, "thread"):
            self._local.thread = _Thread()
        thread: _Thread = self._local.thread
        return thread

    def _exit(self, original: Callable[[int], None], status: int) -> None:
        self._finish()
        original(status)

    def _finish(self) -> None:
        sys.settrace(None)
        thread = self._thread()
        while thread.stack:
            self._advance(thread, thread.stack[-1][0], "return", None)
            if self._recorder.log.has_failed:
                break


def _digests(frame: FrameType, names: tuple[tuple[str, ...], ...]) -> dict[str, str]:
    variables = frame.f_locals
    return {".".join(name): digest for name in names if (digest := values.of_name(frame, variables, name))}


def _unset_seed(frame: FrameType) -> str:
    parameters = frame.f_code.co_varnames[: frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount]
    return next((each for each in _SEED_PARAMETERS if each in parameters and frame.f_locals.get(each) is None), "")


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_loading(frame: FrameType) -> bool:
    return any(each.f_code.co_name in _LOADING for each in _stack(frame))


def _is_compiling() -> bool:
    return bool(getattr(sys.modules.get("torch.compiler"), "_is_compiling_flag", False))
