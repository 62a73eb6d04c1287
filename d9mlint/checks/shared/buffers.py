"""Whether a new buffer is read before it is filled. Any use that is not known only to read it may fill it."""

import ast
import re
from collections.abc import Iterator, Sequence
from enum import Enum, auto

from d9mlint.analysis.effects import Call, Mark
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.modules import statements
from d9mlint.analysis.names import dotted
from d9mlint.analysis.program import Run
from d9mlint.analysis.values import FunctionNode
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.relevance import uses_of
from d9mlint.source.files import Site

_LOOKS = {
    *("shape", "size", "dtype", "device", "ndim", "dim", "numel", "nelement", "element_size", "stride", "nbytes"),
    *("len", "isinstance", "is_tensor", "is_cuda", "is_floating_point", "requires_grad", "grad"),
}
_VIEWS = {"Parameter", "Variable", "from_numpy", "reshape", "transpose", "T", "data", "requires_grad_"}
_READS = {
    *("sum", "mean", "std", "max", "min", "argmax", "argmin", "argsort", "norm", "item", "tolist", "dot", "print"),
    *("matmul", "mm", "bmm", "spmm", "addmm", "einsum", "linear", "conv1d", "conv2d", "conv3d", "embedding", "mul"),
    *("softmax", "sigmoid", "tanh", "exp", "normalize", "layer_norm", "save", "savetxt", "add_", "addmm_"),
    *("index_add_", "scatter_add_", "index_add", "scatter_add", "mul_"),
}
_COMPUTES = re.compile(r"(F|torch|(torch\.)?nn\.functional)\.[a-z]\w*(?<!_)")
_FILLS_ALL = re.compile(r"\.(named_)?(parameters|buffers)\(")


class _Use(Enum):
    IGNORES = auto()
    READS = auto()
    MAY_FILL = auto()


def first_read(facts: Facts, run: Run, visit: Visit[Mark]) -> Site | None:
    site = visit.effect.site
    keywords = site.node.keywords if isinstance(site.node, ast.Call) else []
    mask = next((site.at(keyword.value).text for keyword in keywords if keyword.arg == "where"), "")
    callers = [frame.site for frame in visit.context.stack if isinstance(frame, Call)]
    use, where = _Follower(facts, run, mask).follow(site, callers)
    return where if use is _Use.READS else None


class _Follower:
    """With a `mask`, the cells under it are written, and only a use of the others counts."""

    def __init__(self, facts: Facts, run: Run, mask: str) -> None:
        self._facts, self._run, self._mask = facts, run, mask
        self._seen: set[ast.AST] = set()
        self._is_kept = False  # In an attribute, and so no placeholder that a later step cuts off.

    def follow(self, site: Site, callers: Sequence[Site] = ()) -> tuple[_Use, Site]:
        node, parent = site.node, site.parent
        if node in self._seen:
            return _Use.IGNORES, site
        self._seen.add(node)
        unknown = _Use.READS if self._mask else _Use.MAY_FILL  # Nobody hands on such a result to be filled.
        match parent:
            case ast.Attribute(_, name):
                outer = site.file.parent(parent)
                whole = outer if isinstance(outer, ast.Call) and outer.func is parent else parent
                if whole is outer and not (name in _LOOKS | _READS or name.endswith("_") or name.startswith("new")):
                    return self.follow(site.at(whole), callers)  # It may give a view.
                return self._by_name(name, site.at(whole), callers, unknown)
            case ast.Call(callee, arguments):
                name = dotted(callee).rpartition(".")[2]
                if self._mask and name == "where" and len(arguments) == 3:
                    return _Use.IGNORES, site
                if name in ("register_buffer", "register_parameter") and isinstance(arguments[0], ast.Constant):
                    return self._attribute(site, str(arguments[0].value))
                is_read = dotted(callee).endswith("add.at") or (self._is_kept and _COMPUTES.fullmatch(dotted(callee)))
                return self._by_name(name, site.at(parent), callers, _Use.READS if is_read else unknown)
            case ast.keyword(keyword) if self._is_kept and keyword != "out":
                if _COMPUTES.fullmatch(dotted(getattr(site.file.parent(parent), "func", parent))):
                    return _Use.READS, site
            case ast.List() | ast.Tuple() if self._is_kept and isinstance(site.file.parent(parent), ast.Call):
                return self.follow(site.at(parent), callers)
            case ast.Subscript(value, key, context) if value is node:
                if isinstance(context, ast.Store):
                    is_update = isinstance(site.file.parent(parent), ast.AugAssign)
                    return (_Use.READS if is_update else _Use.MAY_FILL), site
                is_masked = site.at(key).text == self._mask
                return (_Use.IGNORES, site) if is_masked else self.follow(site.at(parent), callers)
            case ast.Compare(_, [ast.Is() | ast.IsNot()]) | ast.Assert() | ast.Delete():
                return _Use.IGNORES, site
            case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.AugAssign() | ast.FormattedValue():
                return _Use.READS, site
            case ast.IfExp():
                return self.follow(site.at(parent), callers)
            case ast.Assign([target], value) | ast.AnnAssign(target, _, value) if value is node:
                if isinstance(target, ast.Name):
                    return self._variable(site, target, callers)
                if isinstance(target, ast.Attribute) and dotted(target.value) == "self":
                    return self._attribute(site, target.attr)
            case ast.Return() if callers and isinstance(callers[-1].node, ast.Call):
                return self.follow(callers[-1], callers[:-1])
        return unknown, site

    def _by_name(self, name: str, whole: Site, callers: Sequence[Site], unknown: _Use) -> tuple[_Use, Site]:
        if name in _LOOKS or name.endswith("_like") or name.startswith("new_"):
            return _Use.IGNORES, whole
        if name in _VIEWS and not isinstance(getattr(whole.node, "ctx", None), ast.Store):
            return self.follow(whole, callers)
        return (_Use.READS if name in _READS else unknown), whole

    def _variable(self, site: Site, target: ast.Name, callers: Sequence[Site]) -> tuple[_Use, Site]:
        """The uses that follow, in the order of the text, up to the next assignment."""
        file = site.file
        scope = _scope_of(site)
        end = (site.statement.node.end_lineno or 0, site.statement.node.end_col_offset or 0)
        names = [n for n in ast.walk(scope) if isinstance(n, ast.Name) and n.id == target.id and n is not target]
        inner = [use for use in uses_of(file, target) if _scope_of(site.at(use)) is not scope]
        if any(self.follow(site.at(use))[0] is _Use.MAY_FILL for use in inner):
            return _Use.MAY_FILL, site  # A function that shares the variable may run at any time.
        found = _Use.IGNORES, site
        later = (name for name in names if (name.lineno, name.col_offset) >= end and name not in inner)
        for name in sorted(later, key=lambda name: (site.at(name).statement.node.lineno, _is_bound(site.at(name)))):
            if _is_bound(site.at(name)):
                break
            use, where = self.follow(site.at(name), callers)
            if use is _Use.MAY_FILL:
                # A loop's first pass may skip a read, as of the previous row, that comes before the write.
                return use, where
            if use is _Use.READS and found[0] is _Use.IGNORES:
                found = use, where
            if found[0] is _Use.READS and not _is_guarded_in_loop(where, site):
                break
        return found

    def _attribute(self, site: Site, name: str) -> tuple[_Use, Site]:
        """Methods run in any order, so nothing in the project may fill it."""
        facts, trace = self._facts, self._run.trace
        owner = next((node for node in site.file.ancestors(site.node) if isinstance(node, ast.ClassDef)), None)
        loads = trace.marks("loads-weights") or (trace.marks("reads-checkpoint") and not trace.marks("gradient"))
        if owner is None or loads or self._run.entry is None or facts.once(_fills_all_weights, None):
            return _Use.MAY_FILL, site
        found, self._is_kept = (_Use.IGNORES, site), True
        for use in _mentions(facts, owner, name):
            if use.statement.node is site.statement.node:
                continue
            if not isinstance(getattr(use.node, "ctx", None), ast.Load):
                if isinstance(use.parent, ast.AugAssign):
                    found = _Use.READS, use
                elif not _is_alternative(use, site):
                    return _Use.MAY_FILL, use
                continue
            verdict, where = self.follow(use)
            if verdict is _Use.MAY_FILL and not _is_never_called(facts, use):
                return verdict, where
            if verdict is _Use.READS and found[0] is _Use.IGNORES and not _is_never_called(facts, use):
                found = verdict, where
        return found


def _scope_of(site: Site) -> ast.AST:
    return next(node for node in site.file.ancestors(site.node) if isinstance(node, FunctionNode | ast.Module))


def _is_bound(name: Site) -> bool:
    return isinstance(getattr(name.node, "ctx", None), ast.Store) and not isinstance(name.parent, ast.AugAssign)


def _is_guarded_in_loop(read: Site, made: Site) -> bool:
    outside = set(made.file.ancestors(made.node))
    around = [node for node in read.file.ancestors(read.node) if node not in outside]
    return any(isinstance(n, ast.If | ast.IfExp) for n in around) and any(isinstance(n, ast.For) for n in around)


def _is_alternative(store: Site, made: Site) -> bool:
    """As in `else: self.bias = None`."""
    value = getattr(store.parent, "value", None)
    return isinstance(value, ast.Constant) and value.value is None and _scope_of(store) is _scope_of(made)


def _mentions(facts: Facts, owner: ast.ClassDef, name: str) -> Iterator[Site]:
    """Each place that may mean this attribute, by name or in a string, but for `self.name` in an unrelated class."""
    for file in facts.program.modules.matching(re.compile(rf"""[."']{re.escape(name)}\b""")):
        for node in file.nodes:
            if isinstance(node, ast.Attribute) and node.attr == name:
                cls = next((outer for outer in file.ancestors(node) if isinstance(outer, ast.ClassDef)), owner)
                if dotted(node.value) != "self" or cls is owner or _may_be_related(cls, owner):
                    yield Site(file, node)
            elif isinstance(node, ast.Call) and dotted(node.func) in ("getattr", "setattr"):
                yield from (Site(file, node) for part in node.args if getattr(part, "value", None) == name)


def _may_be_related(one: ast.ClassDef, other: ast.ClassDef) -> bool:
    bases = [{dotted(base).rpartition(".")[2] for base in cls.bases} - {"Module", "object"} for cls in (one, other)]
    return other.name in bases[0] or one.name in bases[1] or all(bases)


def _is_never_called(facts: Facts, site: Site) -> bool:
    """As a `reset_parameters` that the constructor forgets."""
    function = _scope_of(site)
    if not isinstance(function, ast.FunctionDef) or function.name != "reset_parameters":
        return False
    return not facts.mentions(re.compile(r"""[."']reset_parameters\b"""))


def _fills_all_weights(facts: Facts, _: None) -> bool:
    """Whether the project has a loop that may initialise whatever parameters a model has."""
    for file in facts.program.modules.matching(_FILLS_ALL):
        for loop in statements(file.tree.body):
            if isinstance(loop, ast.For) and _FILLS_ALL.search(Site(file, loop.iter).text):
                callees = (dotted(node.func) for node in ast.walk(loop) if isinstance(node, ast.Call))
                if any(map(_initialises, callees)) or any(map(_replaces_data, ast.walk(loop))):
                    return True
    return False


def _initialises(callee: str) -> bool:
    updates = ("add_", "sub_", "mul_", "div_", "clamp_", "requires_grad_", "grad.zero_", "grad.data.zero_")
    return "init" in callee or "glorot" in callee or (callee.endswith("_") and not callee.endswith(updates))


def _replaces_data(node: ast.AST) -> bool:
    return isinstance(node, ast.Assign) and ".data" in ast.unparse(node.targets[0])
