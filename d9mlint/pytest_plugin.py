"""Run tests under the guard: `@pytest.mark.deterministic` and `pytest --d9m`.

pytest loads this in every project where d9mlint is installed, so it imports `d9m` only when a test asks for it.
"""

from __future__ import annotations

import os
import random
import warnings
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytest

_MARKER = "deterministic"
_KEYWORDS = ("seed", "mode", "allow", "substitute", "preview", "enabled")

_heard: dict[pytest.Item, list[str]] = {}  # Each guarded test's warnings that are yet to be reported.
_entropy = [random.getstate()]  # pytest loads its plugins before any code of the project's could seed.


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("d9m", "determinism").addoption
    add("--d9m", action="store_true", help="run every test under d9m's guard, and fail those that it warns of")
    add("--d9m-seed", type=int, metavar="N", help="seed every global stream before each guarded test")
    add("--d9m-mode", choices=("raise", "warn"), default="raise", help="stop a test at its first offender, or list all")
    add("--d9m-allow", action="append", default=[], metavar="NAME,..", help="ops or kernels to accept")
    add("--d9m-no-substitute", action="store_true", help="keep the framework's own kernels")
    add("--d9m-preview", action="store_true", help="judge ops on the CPU as if they ran on a GPU")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_MARKER}(seed=None, *, mode='raise', allow=(), substitute=True, preview=False, enabled=True): "
        "run the test under d9m's guard, and fail it if the guard warns.",
    )
    options = _flags(config)
    if options["enabled"] or options["allow"] or options["seed"] is not None:
        try:
            _checked(options)
        except ValueError as error:
            raise pytest.UsageError(f"d9m: {error}") from None


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(request: pytest.FixtureRequest) -> None:
    """A fixture with a wider scope stays outside, or its numbers would depend on which test came first."""
    if request.scope == "function":
        _open_guard(request.node)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    _open_guard(item)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    if item in _heard:
        _judge(item, call)
        if call.when == "teardown":
            del _heard[item]
    yield


def _flags(config: pytest.Config) -> dict[str, Any]:
    given = config.option
    return {
        "seed": given.d9m_seed,
        "mode": given.d9m_mode,
        "allow": [name.strip() for names in given.d9m_allow for name in names.split(",") if name.strip()],
        "substitute": not given.d9m_no_substitute,
        "preview": given.d9m_preview,
        "enabled": given.d9m,
    }


def _options(item: pytest.Item) -> dict[str, Any]:
    """A nearer marker's options win over a farther one's, and those over the flags. `allow` adds up."""
    options = _flags(item.config)
    for marker in reversed(list(item.iter_markers(_MARKER))):
        from d9m import _host

        unknown = [name for name in marker.kwargs if name not in _KEYWORDS]
        if unknown or len(marker.args) + ("seed" in marker.kwargs) > 1:
            raise TypeError(f"it takes one seed and the keywords {', '.join(_KEYWORDS[1:])}")
        allow = [*options["allow"], *_host.checked_allow(marker.kwargs.get("allow", ()))]
        options |= {"enabled": True, **dict(zip(["seed"], marker.args, strict=False)), **marker.kwargs, "allow": allow}
    return options


def _checked(options: dict[str, Any]) -> tuple[int | None, Any]:
    from d9m import _host

    seed = None if options["seed"] is None else _host.checked_seed(options["seed"])
    return seed, _host.checked_policy(options["mode"], options["allow"], options["substitute"], options["preview"])


def _open_guard(item: pytest.Item) -> None:
    if item in _heard:
        return
    try:
        options = _options(item)
        if not options["enabled"]:
            return
        seed, policy = _checked(options)
    except (TypeError, ValueError) as error:
        raise pytest.fail.Exception(f"`@pytest.mark.{_MARKER}`: {error}", pytrace=False) from None

    from d9m import _host

    if _entropy:
        _host.note_entropy(_entropy.pop())
    _heard[item] = []
    stack = ExitStack()
    item.addfinalizer(stack.close)  # It runs after those of the fixtures that follow.
    stack.enter_context(_listening(_heard[item]))
    stack.callback(_host.close_scope, _host.open_scope(seed, policy, imposing=True))


@contextmanager
def _listening(heard: list[str]) -> Iterator[None]:
    """Collect the guard's warnings. Only a filter that names their class or their text can hide them."""
    from d9m import NondeterminismWarning

    process, show_others = os.getpid(), warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if not issubclass(category, NondeterminismWarning):
            show_others(message, category, *args, **kwargs)
        elif os.getpid() != process:  # A forked child has no other way to the report.
            raise category(str(message))
        else:
            heard.append(str(message))

    with warnings.catch_warnings():
        earlier: list[Any] = list(warnings.filters)
        warnings.simplefilter("always", NondeterminismWarning)
        for action, text, kind, module, line in reversed(earlier):
            pattern = getattr(text, "pattern", "")
            if kind is NondeterminismWarning or (pattern and issubclass(NondeterminismWarning, kind)):
                where = getattr(module, "pattern", module or "")
                warnings.filterwarnings(action, pattern, NondeterminismWarning, where, line)
        warnings.showwarning = show
        yield


def _judge(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """Change a phase's outcome before pytest reads it, so that `xfail` and `--pdb` work as for any failure."""
    from d9m._host import translate

    text = "\n\n".join(f"d9m.NondeterminismWarning: {each}" for each in _heard[item])
    if call.excinfo is not None:
        if (error := translate(call.excinfo.value)) is not call.excinfo.value:
            call.excinfo = pytest.ExceptionInfo.from_exc_info((type(error), error, call.excinfo.tb))
        item.add_report_section(call.when, "d9m", text)
    elif call.when == "setup":  # What its fixtures did fails the test itself.
        return
    elif text:
        call.excinfo = pytest.CallInfo.from_call(lambda: pytest.fail(text, pytrace=False), call.when).excinfo
    _heard[item].clear()
