"""Whether a random value reaches a result, as against an id, a scratch name or a pause."""

import ast
import re
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from d9mlint.analysis.names import LOGGING, dotted
from d9mlint.source.files import Located, Site, SourceFile

_INCIDENTAL_NAME = re.compile(
    r"(run|job|session|request|trace|exp|experiment)_?(id|name|tag)s?\b|(\b|_)(port|nonce|secret|password|uid|uuid)\b"
    r"|(tmp|temp|scratch)_?(dir|name|path|file)|(\b|_)id_?(gen|counter)",
    re.IGNORECASE,
)
_STEPS = 100
_PAUSE_NAME = re.compile(r"backoff|retry|wait|sleep|timeout")
_PAUSES = re.compile(r"(^|\.)(sleep|wait|call_later|Timer|bind)$")
_NAMING = re.compile(r"(^|\.)(makedirs|mkdir|mkdtemp|remove|unlink|rmtree|open|save\w*|write_\w+|to_csv|exists)$")
_PASSES_ON = re.compile(r"(^|\.)(int|float|str|hex|abs|min|max|round|join|format|Path|timedelta|zfill|lower|count)$")
_INCIDENTAL_KEYWORDS = {
    "timeout",
    "delay",
    "countdown",
    "port",
    "name",
    "id",
    "suffix",
    "prefix",
    "dir",
    "log_dir",
    "win",
}
_TRANSPARENT = (ast.BinOp, ast.UnaryOp, ast.Attribute, ast.ListComp, ast.GeneratorExp, ast.Starred, ast.FormattedValue)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)
_READS: WeakKeyDictionary[ast.AST, dict[str, list[ast.Name]]] = WeakKeyDictionary()


def is_incidental(site: Site, callers: Sequence[Site], *, is_hash: bool = False) -> bool:
    """Follow a call's value through the statements that use it. A use that is not known to be harmless is a result.

    So is a log, where that is all that becomes of a draw. A hash is also harmless where it only stands for its
    argument's identity, as in a lookup or an equality test.
    """
    tracer = _Tracer()
    is_harmless = not isinstance(site.parent, ast.Expr) and tracer.follow(site, tuple(callers), False, is_hash)
    return is_harmless and (is_hash or tracer.has_purpose or not tracer.is_logged)


def is_in_retry(site: Site) -> bool:
    """Whether code runs only after a passing fault: in a handler that pauses, for its loop to try again."""
    around = list(site.file.ancestors(site.node))
    handler = next((node for node in around if isinstance(node, ast.ExceptHandler)), None)
    if handler is None or not any(isinstance(node, ast.For | ast.While) for node in around):
        return False
    return any(isinstance(node, ast.Call) and dotted(node.func).endswith("sleep") for node in ast.walk(handler))


class _Tracer:
    def __init__(self) -> None:
        self._seen: set[tuple[ast.AST, int]] = set()
        self.is_logged = self.has_purpose = False

    def _ends(self, is_purpose: object, callee: str = "") -> bool:
        """Whether the value ends here: as an id, a name or a pause, or else in a log."""
        is_log = bool(callee and LOGGING.search(callee))
        self.has_purpose |= bool(is_purpose)
        self.is_logged |= is_log
        return bool(is_purpose) or is_log

    def follow(self, site: Site, callers: tuple[Site, ...], is_text: bool, is_identity: bool) -> bool:
        node, parent = site.node, site.parent
        step = (node, len(callers))
        if step in self._seen or len(self._seen) > _STEPS:
            return step in self._seen
        self._seen.add(step)

        def onward(next_node: Located, text: bool = is_text) -> bool:
            return self.follow(site.at(next_node), callers, text, False)

        if isinstance(parent, ast.JoinedStr):
            return onward(parent, True)
        if isinstance(parent, _TRANSPARENT) or (isinstance(parent, ast.IfExp) and node is not parent.test):
            is_format = isinstance(parent, ast.BinOp) and isinstance(getattr(parent.left, "value", None), str)
            return onward(parent, is_text or is_format)
        if isinstance(parent, ast.keyword):
            call = site.file.parent(parent)
            callee = dotted(getattr(call, "func", parent))
            flags = " ".join(site.at(flag).text for flag in getattr(call, "args", ()) if parent.arg == "default")
            is_id = callee.endswith("UUID") or _INCIDENTAL_NAME.search(flags.replace("-", "_"))
            return self._ends(is_id or parent.arg in _INCIDENTAL_KEYWORDS, callee)
        if isinstance(parent, ast.Call):
            callee = dotted(parent.func)
            is_name = is_text and bool(_NAMING.search(callee))
            to_stderr = any(keyword.arg == "file" and "stderr" in dotted(keyword.value) for keyword in parent.keywords)
            if self._ends(is_name or to_stderr or _is_discarded(site, parent) or _PAUSES.search(callee), callee):
                return True
            if node is parent.func or _PASSES_ON.search(callee):
                return onward(parent, is_text or callee.endswith(("str", "hex", "format")) or callee == ".join")
            return is_identity and callee.endswith((".add", ".get", ".setdefault", ".discard"))
        if isinstance(parent, ast.Assign | ast.AugAssign | ast.AnnAssign):
            target = parent.targets[0] if isinstance(parent, ast.Assign) else parent.target
            if self._ends(_INCIDENTAL_NAME.search(site.at(target).text)):
                return True
            uses: Sequence[ast.expr] = uses_of(site.file, target) if isinstance(target, ast.Name) else []
            if isinstance(target, ast.Attribute) and target.attr.endswith("_id"):  # Other files seldom read one.
                reads = (n for n in site.file.nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Load))
                uses = [read for read in reads if read.attr == target.attr]
            return bool(uses) and all(self.follow(site.at(use), callers, is_text, is_identity) for use in uses)
        if isinstance(parent, ast.arguments):
            names = [parameter.arg for parameter in (*parent.posonlyargs, *parent.args)]
            pairs = zip(reversed(names), reversed(parent.defaults), strict=False)
            return self._ends(any(default is node and _PAUSE_NAME.search(name) for name, default in pairs))
        if isinstance(parent, ast.Return | ast.Lambda) and callers:
            function = next(n for n in (parent, *site.file.ancestors(parent)) if isinstance(n, (ast.Lambda, *_SCOPES)))
            if self._ends(_INCIDENTAL_NAME.search(getattr(function, "name", ""))):
                return True
            caller = callers[-1]
            if is_identity and isinstance(caller.node, ast.FunctionDef):
                return True  # A library hands the hash to a caller that we cannot see.
            is_its_caller = isinstance(caller.node, ast.Call) and not isinstance(parent, ast.Lambda)
            return is_its_caller and self.follow(caller, callers[:-1], is_text, is_identity)
        if isinstance(parent, ast.Compare):
            return is_identity and isinstance(parent.ops[0], ast.Eq | ast.NotEq | ast.In | ast.NotIn)
        if isinstance(parent, ast.Subscript):
            return is_identity if node is parent.slice else onward(parent)
        return is_identity and isinstance(parent, ast.SetComp | ast.DictComp | ast.Expr)


def _is_discarded(site: Site, call: ast.Call) -> bool:
    """Whether a call writes to the null device."""
    items = (item for node in site.file.ancestors(call) if isinstance(node, ast.With) for item in node.items)
    sinks = (item.optional_vars for item in items if "devnull" in site.at(item.context_expr).text)
    return any(sink and dotted(call.func) == f"{dotted(sink)}.write" for sink in sinks)


def uses_of(file: SourceFile, target: ast.Name) -> Sequence[ast.Name]:
    """The reads of a name in its scope, in the order of the text."""
    scope = next(node for node in file.ancestors(target) if isinstance(node, _SCOPES))
    if scope not in _READS:
        reads = _READS[scope] = {}
        names = (node for node in ast.walk(scope) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
        for name in sorted(names, key=lambda name: (name.lineno, name.col_offset)):
            reads.setdefault(name.id, []).append(name)
    return _READS[scope].get(target.id, ())
