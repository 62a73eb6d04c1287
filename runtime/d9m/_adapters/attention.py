"""Turn on the deterministic backward passes of attention libraries."""

import functools
import inspect
import mmap
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from d9m._core import report
from d9m._core.errors import NondeterminismError, Offence
from d9m._core.patches import Patch, set_attribute, set_variable, wrap

_BACKWARDS = ("bwd", "varlen_bwd")
_WHAT = "flash-attn's backward pass"

# Under these names, FlashAttention-3's extension took the flag and ignored it, until commit 5c1627a7 of September 2025.
# Its version stayed the same. That commit also made this class a template, which shows in the kernels' symbols.
_EXTENSIONS_3 = ("flash_attn_3._C", "flash_attn_3_cuda")
_HEEDS_FLAG = b"25SingleTileBwdLPTSchedulerI"


class _Extension:
    """Stands in for flash-attn's compiled extension, with some of its functions replaced."""

    def __init__(self, extension: object, replaced: dict[str, Callable[..., Any]]) -> None:
        vars(self).update(replaced)
        self._extension = extension

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_extension"), name)


def _order_transformers(module: ModuleType, undo: ExitStack) -> None:
    """This also reaches the builds of flash-attn that transformers loads under other names."""
    set_variable("FLASH_ATTENTION_DETERMINISTIC", "1", undo)


def _order_transformer_engine(module: ModuleType, undo: ExitStack) -> None:
    set_variable("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0", undo)


def _order_flash_attention(
    interface: ModuleType, undo: ExitStack, around: Callable[[Any], Callable[..., Any]] = lambda backward: backward
) -> None:
    """Set the flag where it enters the extension, which is below names imported earlier, and below `torch.compile`."""
    found = _flag_positions(interface)
    if not found:
        _unknown(interface)
    for name, positions in found.items():
        extension = getattr(interface, name)
        replaced = {
            function: around(_with_position(getattr(extension, function), position))
            for function, position in positions.items()
            if hasattr(extension, function)
        }
        set_attribute(interface, name, _Extension(extension, replaced), undo)


def _order_flash_attention_3(interface: ModuleType, undo: ExitStack) -> None:
    """The module in the package is either a copy of the top-level one, or only imports from it."""
    if _flag_positions(interface) or sys.modules.get("flash_attn_interface", interface) is interface:
        _order_flash_attention(interface, undo, _warning_if_ignored)


def _order_flash_attention_4(interface: ModuleType, undo: ExitStack) -> None:
    """It has no extension: its backward passes are Python functions that compile their kernels."""
    backwards = [
        name
        for name, value in vars(interface).items()
        if name.startswith("_flash_attn_bwd")
        and inspect.isfunction(value)
        and "deterministic" in inspect.signature(value).parameters
    ]
    if not backwards:
        _unknown(interface)
    for name in backwards:
        wrap(interface, name, _with_keyword, undo)


@functools.cache
def _flag_positions(interface: ModuleType) -> dict[str, dict[str, int]]:
    """For each of the module's names for its extension, which argument of each backward function is the flag.

    The extension's parameters have no names and move between releases, so this reads the calls in the source.
    """
    import ast

    try:
        tree = ast.parse(inspect.getsource(interface))
    except (OSError, TypeError, SyntaxError):
        return {}
    found: dict[str, dict[str, int]] = {}
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(ast.Name(name), function), arguments) if function in _BACKWARDS:
                texts = [ast.unparse(argument) for argument in arguments]
                is_plain = not any(isinstance(argument, ast.Starred) for argument in arguments)
                if "deterministic" in texts and is_plain and hasattr(interface, name):
                    found.setdefault(name, {})[function] = texts.index("deterministic")
    return found


def _with_position(backward: Callable[..., Any], position: int) -> Callable[..., Any]:
    def ordered(*args: Any, **kwargs: Any) -> Any:
        return _in_order(lambda flag: backward(*args[:position], flag, *args[position + 1 :], **kwargs))

    return ordered


def _with_keyword(backward: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(backward)

    def ordered(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)

        def run(flag: bool) -> Any:
            call.arguments["deterministic"] = flag
            return backward(*call.args, **call.kwargs)

        return _in_order(run)

    return ordered


def _warning_if_ignored(backward: Callable[..., Any]) -> Callable[..., Any]:
    def checked(gradient: Any, *args: Any, **kwargs: Any) -> Any:
        result = backward(gradient, *args, **kwargs)
        if gradient.is_cuda and sys.modules["torch"].cuda.get_device_capability(gradient.device) < (9, 0):
            report.unchecked(_WHAT, "FlashAttention-3 ignores `deterministic=True` on GPUs older than Hopper")
        elif any(_ignores_flag(sys.modules[name]) for name in _EXTENSIONS_3 if sys.modules.get(name)):
            why = "this FlashAttention-3 seems to be from before 18 September 2025, and to ignore `deterministic=True`"
            report.unchecked(_WHAT, why)
        return result

    return checked


@functools.cache
def _ignores_flag(extension: ModuleType) -> bool:
    try:
        with open(extension.__file__ or "", "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return data.find(_HEEDS_FLAG) < 0
    except (OSError, ValueError):
        return False


def _in_order(backward: Callable[[bool], Any]) -> Any:
    """FlashAttention-3 and 4 refuse the flag for some heads, masks and GPUs, before they write a gradient."""
    try:
        return backward(True)
    except (AssertionError, RuntimeError, ValueError) as error:
        if isinstance(error, NondeterminismError) or "determinis" not in str(error).lower():
            raise
        offence = Offence(
            "flash_attn",
            "has no deterministic backward pass for these inputs",
            f"Its blocks add into the gradients in no fixed order, and it says: {str(error).splitlines()[0]}",
            "Use FlashAttention-2, or `torch.nn.functional.scaled_dot_product_attention`.",
            ("kernel:flash_attn",),
        )
        report.offend(offence, cause=error)
    return backward(False)


def _unknown(interface: ModuleType) -> None:
    why = f"the guard finds no `deterministic` option in `{interface.__name__}`. flash-attn has one from 2.4.1"
    report.unchecked(_WHAT, why)


PATCHES = [
    Patch(
        "flash_attn.flash_attn_interface",
        _order_flash_attention,
        _WHAT,
        wanted=lambda _: (
            hasattr(sys.modules["flash_attn"], "__version__") or "flash_attn.flash_attn_interface" in sys.modules
        ),
    ),
    Patch("flash_attn_interface", _order_flash_attention_3, _WHAT),
    Patch("flash_attn_3.flash_attn_interface", _order_flash_attention_3, _WHAT, optional=True),
    Patch("flash_attn.cute.interface", _order_flash_attention_4, _WHAT, optional=True),
    Patch("transformers", _order_transformers, _WHAT),
    # With its variable set, it raises errors of its own, which neither `allow` nor warning mode could get past.
    Patch(
        "transformer_engine", _order_transformer_engine, "Transformer Engine", wanted=lambda policy: not policy.lenient
    ),
]
