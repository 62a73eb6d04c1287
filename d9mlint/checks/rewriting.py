"""The fix that puts an op's equivalent in its place, where that cannot break the program."""

import ast
import re
from collections.abc import Iterator

from d9mlint.analysis.effects import Op
from d9mlint.analysis.equivalents import METHODS
from d9mlint.analysis.modules import targets
from d9mlint.analysis.names import dotted
from d9mlint.checks.availability import can_import_d9m, is_supported, with_reminder
from d9mlint.checks.facts import Facts
from d9mlint.checks.finding import Edit, Fix, Replace, Unbind, code
from d9mlint.source.files import Site, SourceFile

_ROUNDING = "An equivalent gives its op's values up to rounding, and saved weights load as before."
# TorchScript and `torch.fx` follow a method call, but not a call of the same method through its class.
_SCRIPTS = re.compile(
    r"\bjit\.script|\bjit import\b|\bScriptModule\b|\bto_torchscript\b|\bsymbolic_trace\b|\btorch\.fx\b"
    r"|\bprepare_(qat_)?fx\b|\bcreate_feature_extractor\b"
)
# The tables follow these paths to the current API, whose arguments and base classes they do not share.
_LEGACY_PATH = re.compile(r"\bcompat\.v1\b|\btensorflow\.python\b|\btf_keras\b")
_LEGACY_KERAS = "TF_USE_LEGACY_KERAS"
_OTHER_BACKEND = re.compile(r"""KERAS_BACKEND["'](?!\W*tensorflow)""")


def rewrite(facts: Facts, op: Op) -> Fix | None:
    equivalent = op.row.equivalent_of(op.name)
    is_ours = equivalent.startswith("d9m.")
    if not equivalent or (
        is_ours and not (is_supported(facts, op.row) and can_import_d9m(facts, op.row.library.framework))
    ):
        return None
    callee, unsafe = code(f"{{{equivalent}}}"), False
    edit: Edit
    if op.name.startswith("?."):
        operands = facts.program.operands_of(op.site.node)
        if not operands or "other" in operands or (equivalent.startswith(METHODS) and facts.mentions(_SCRIPTS)):
            return None
        edit, unsafe = Unbind(op.site, callee), "unknown" in operands and not _only_tensors_have(facts, op.name[2:])
    elif op.written and _names_the_op(facts, op.written, op) and not _is_told_apart(facts, op.written, op):
        edit = Replace(op.written, callee)
    else:
        return None
    return Fix(f"Use `{equivalent}`", (edit,), with_reminder(facts, _ROUNDING) if is_ours else _ROUNDING, unsafe)


def _only_tensors_have(facts: Facts, method: str) -> bool:
    """NumPy, pandas and xarray have `take` and `median` too, but nothing spelled like `put_` or `index_reduce`."""
    return "_" in method and not method.startswith("_") and not facts.mentions(re.compile(rf"\bdef {method}\b"))


def _names_the_op(facts: Facts, written: Site, op: Op) -> bool:
    """Whether an expression is sure to mean the op: it starts from an import, and not from a variable."""
    root, dot, rest = dotted(written.node).partition(".")
    if not root or "#" in written.text or any(_binds(node, root) for node in _scopes_around(written)):
        return False
    imported = set(_imported_as(facts, written.file, root))
    if len(imported) > 1:
        return False
    if op.row.library.framework != "tensorflow" or _LEGACY_PATH.search(op.row.equivalent_of(op.name)):
        return True
    if op.name.startswith("keras.") and (facts.mentions(re.compile(_LEGACY_KERAS)) or facts.mentions(_OTHER_BACKEND)):
        return False
    path = f"{imported.pop()}{dot}{rest}" if imported else ""
    return not (_LEGACY_PATH.search(path) if facts.tables.library_of(path) else facts.mentions(_LEGACY_PATH))


def _scopes_around(site: Site) -> Iterator[ast.AST]:
    """The nodes of each scope that holds the site."""
    scopes = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.Module)
    for scope in site.file.ancestors(site.node):
        pending = list(ast.iter_child_nodes(scope)) if isinstance(scope, scopes) else []
        while pending:
            yield (node := pending.pop())
            pending += () if isinstance(node, scopes) else ast.iter_child_nodes(node)


def _binds(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Name):
        return node.id == name and not isinstance(node.ctx, ast.Load)
    return isinstance(node, ast.arg) and node.arg == name


def _imported_as(facts: Facts, file: SourceFile, local: str) -> Iterator[str]:
    for node in facts.program.modules.outline(file).imports:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            if (alias.asname or top) == local:
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield prefix + (alias.name if alias.asname else top)


def _is_told_apart(facts: Facts, written: Site, op: Op) -> bool:
    """Whether the project may notice that it has another object, as in `type(layer) == nn.Upsample`."""
    name = op.name.rpartition(".")[2]
    is_called = getattr(written.parent, "func", None) is written.node
    if is_called and not name[0].isupper():
        return False
    if op.name not in facts.told_apart:
        files = (file for file in facts.program.project.files.values() if name in file.text)
        facts.told_apart[op.name] = any(_tests_identity(site) for file in files for site in _mentions(file, name))
    return facts.told_apart[op.name] or (not is_called and _is_tested_for(facts, written))


def _mentions(file: SourceFile, name: str) -> Iterator[Site]:
    names = {name, *(node.asname for node in file.nodes if isinstance(node, ast.alias) and node.name == name)}
    for node in file.nodes:
        if (isinstance(node, ast.Name) and node.id in names) or (isinstance(node, ast.Attribute) and node.attr == name):
            yield Site(file, node)


def _tests_identity(site: Site) -> bool:
    """It is compared, a key, patched, or in a collection that may be searched. `isinstance` accepts a subclass."""
    node, parent = site.node, site.parent
    if isinstance(parent, ast.Tuple | ast.List | ast.Set):
        holder = site.file.parent(parent)
        return not (_is_instance_test(holder) or isinstance(holder, ast.Subscript))
    if isinstance(parent, ast.Dict):
        return node in parent.keys
    if isinstance(parent, ast.Subscript):
        return isinstance(parent.ctx, ast.Store) and parent.slice is node
    is_patched = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and dotted(node.value) != "self"
    return is_patched or isinstance(parent, ast.Compare | ast.MatchValue)


def _is_tested_for(facts: Facts, written: Site) -> bool:
    """As in `Pool = nn.AdaptiveAvgPool2d`, where `isinstance(layer, Pool)` would no longer match torch's own layer."""
    parent = written.parent
    if isinstance(parent, ast.Assign | ast.AnnAssign):
        names = [dotted(target).rpartition(".")[2] for target in targets(parent)]
    elif isinstance(parent, ast.arguments):
        names = [parameter.arg for parameter in (*parent.posonlyargs, *parent.args, *parent.kwonlyargs)]
    else:
        names = [parent.arg or ""] if isinstance(parent, ast.keyword) else []
    patterns = (rf"\bis(instance|subclass)\([^\n]*,[^\n]*\b{name}\b" for name in names if name)
    return any(facts.mentions(re.compile(pattern)) for pattern in patterns)


def _is_instance_test(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Call) and dotted(node.func) in ("isinstance", "issubclass")
