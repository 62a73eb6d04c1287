"""The fix that puts an op's equivalent in its place, where that cannot break the program."""

import ast
import re
from collections.abc import Iterator

from d9mlint.analysis.effects import Op
from d9mlint.analysis.modules import targets
from d9mlint.analysis.names import dotted
from d9mlint.checks.finding import Edit, Fix, Replace, Unbind, code
from d9mlint.checks.shared.availability import can_import_d9m, is_supported, with_reminder
from d9mlint.checks.shared.facts import Facts
from d9mlint.source.files import Site, SourceFile
from d9mlint.tables.equivalents import METHODS

_ROUNDING = "A replacement gives its op's values up to rounding, and saved weights load as before."
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.Module)
# `torch.fx` keeps torch's own layers as nodes of its graph, and dissolves any other, such as an equivalent.
_FX = re.compile(r"\bsymbolic_trace\b|\btorch\.fx\b|\bprepare_(qat_)?fx\b|\bcreate_feature_extractor\b")
# TorchScript and `torch.fx` follow a method call, but not a call of the same method through its class.
_SCRIPTS = re.compile(rf"\bjit\.script|\bjit import\b|\bScriptModule\b|\bto_torchscript\b|{_FX.pattern}")
# The tables follow these paths to the current API, whose arguments and base classes they do not share.
_LEGACY_PATH = re.compile(r"\bcompat\.v1\b|\btensorflow\.python\b|\btf_keras\b")
# The equivalents build on this Keras. The environment decides whether `import keras` gives the same one, and whether
# that runs on TensorFlow at all.
_TF_KERAS = re.compile(r"tensorflow\.(compat\.v2\.)?keras\.")


def rewrite(facts: Facts, op: Op) -> Fix | None:
    equivalent = op.row.equivalent_of(op.name)
    is_ours = equivalent.startswith("d9m.")
    if not equivalent or (
        is_ours and not (is_supported(facts, op.row) and can_import_d9m(facts, op.row.library.framework))
    ):
        return None
    if facts.once(_is_patched, op.short_name):
        return None
    callee, risk = code(f"{{{equivalent}}}"), ""
    edit: Edit
    if op.name.startswith("?."):
        operands = facts.program.operands_of(op.site.node)
        if not operands or "other" in operands or (equivalent.startswith(METHODS) and facts.mentions(_SCRIPTS)):
            return None
        edit = Unbind(op.site, callee)
        if "unknown" in operands and not _only_tensors_have(facts, op.name[2:]):
            risk = "the operand is not known to be a tensor"
    elif op.written and _can_replace(facts, op.written, op):
        edit = Replace(op.written, callee)
    else:
        return None
    return Fix(f"Use `{equivalent}`", (edit,), with_reminder(facts, _ROUNDING) if is_ours else _ROUNDING, risk)


def _only_tensors_have(facts: Facts, method: str) -> bool:
    """NumPy, pandas and xarray have `take` and `median` too, but nothing spelled like `put_` or `index_reduce`."""
    return "_" in method and not method.startswith("_") and not facts.mentions(re.compile(rf"\bdef {method}\b"))


def _can_replace(facts: Facts, written: Site, op: Op) -> bool:
    if op.row.library.framework == "tensorflow" and _may_be_saved_as_code(facts, written):
        return False
    if _becomes_a_method(written, op) or (op.name.startswith("torch.") and _is_class(op) and facts.mentions(_FX)):
        return False
    return _names_the_op(facts, written, op) and not _is_told_apart(facts, written, op)


def _may_be_saved_as_code(facts: Facts, written: Site) -> bool:
    """Keras saves a lambda, and the function of a `Lambda` layer, as bytecode. What loads it must supply its names."""
    around = list(written.file.ancestors(written.node))
    names = (node.name for node in around if isinstance(node, ast.FunctionDef))
    patterns = (rf"\bLambda\(\s*(function\s*=\s*)?[\w.]*\b{name}\b" for name in names)
    return any(isinstance(node, ast.Lambda) for node in around) or any(facts.mentions(re.compile(p)) for p in patterns)


def _becomes_a_method(written: Site, op: Op) -> bool:
    """As an attribute of a class, a function written in Python is given `self`, and one written in C is not."""
    parent = written.parent
    if not isinstance(parent, ast.Assign | ast.AnnAssign) or _is_class(op):
        return False
    scopes = (node for node in written.file.ancestors(parent) if isinstance(node, _SCOPES))
    return isinstance(next(scopes, None), ast.ClassDef)


def _is_class(op: Op) -> bool:
    return op.short_name[0].isupper()


def _is_patched(facts: Facts, name: str) -> bool:
    """Whether the project puts something in the op's place, which a call of the equivalent would pass by."""
    # Only a file in which the name is assigned to, quoted or patched is worth walking.
    assigned = rf"{name}[\w.]*[\s)\]]*([-+*/|&]?=(?!=)|:|,[\w., ]*=(?!=))"
    pattern = rf"{assigned}|{name}[\w.]*[\"']|setattr\([\w.]*{name}|patch\.\w+\([\w.]*{name}"
    files = facts.program.modules.matching(re.compile(pattern))
    paths = ((file, path.split(".")) for file in files for path in _assigned_paths(file, name))
    return any(
        name in parts and (facts.tables.library_of(parts[0]) or any(_imported_as(facts, file, parts[0])))
        for file, parts in paths
    )


def _assigned_paths(file: SourceFile, name: str) -> Iterator[str]:
    """The dotted names that are set by assignment, by `setattr`, or by a test's `patch`."""
    for node in file.nodes_near(name):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield dotted(node)
        elif isinstance(node, ast.Call) and {"setattr", "patch"} & set(dotted(node.func).split(".")):
            match node.args:
                case [ast.Constant(str(path)), *_]:
                    yield path
                case [owner, ast.Constant(str(attribute)), *_]:
                    yield f"{dotted(owner)}.{attribute}"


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
    path = f"{imported.pop()}{dot}{rest}" if imported else ""
    if op.name.startswith("keras."):
        return bool(_TF_KERAS.match(path))
    return not (_LEGACY_PATH.search(path) if facts.tables.library_of(path) else facts.mentions(_LEGACY_PATH))


def _scopes_around(site: Site) -> Iterator[ast.AST]:
    """The nodes of each scope that holds the site."""
    for scope in site.file.ancestors(site.node):
        pending = list(ast.iter_child_nodes(scope)) if isinstance(scope, _SCOPES) else []
        while pending:
            yield (node := pending.pop())
            pending += () if isinstance(node, _SCOPES) else ast.iter_child_nodes(node)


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
    is_called = getattr(written.parent, "func", None) is written.node
    if is_called and not _is_class(op):
        return False
    return facts.once(_is_compared, op.short_name) or (not is_called and _is_tested_for(facts, written))


def _is_compared(facts: Facts, name: str) -> bool:
    files = facts.program.modules.matching(re.compile(re.escape(name)))
    return any(_tests_identity(site) for file in files for site in _mentions(file, name))


def _mentions(file: SourceFile, name: str) -> Iterator[Site]:
    aliases = (node.asname for node in file.nodes_near(name) if isinstance(node, ast.alias) and node.name == name)
    names = {name, *filter(None, aliases)}
    for node in file.nodes_near(*sorted(names)):
        if (isinstance(node, ast.Name) and node.id in names) or (isinstance(node, ast.Attribute) and node.attr == name):
            yield Site(file, node)


def _tests_identity(site: Site) -> bool:
    """It is compared, a key, or in a collection that may be searched. `isinstance` accepts a subclass."""
    node, parent = site.node, site.parent
    if isinstance(parent, ast.Tuple | ast.List | ast.Set):
        holder = site.file.parent(parent)
        return not (_is_instance_test(holder) or isinstance(holder, ast.Subscript))
    if isinstance(parent, ast.Dict):
        return node in parent.keys
    if isinstance(parent, ast.Subscript):
        return isinstance(parent.ctx, ast.Store) and parent.slice is node
    return isinstance(parent, ast.Compare | ast.MatchValue)


def _is_tested_for(facts: Facts, written: Site) -> bool:
    """As in `Pool = nn.AdaptiveAvgPool2d`, where `isinstance(layer, Pool)` would no longer match torch's own layer."""
    parent = written.parent
    while isinstance(parent, ast.Dict | ast.IfExp):
        parent = written.file.parent(parent)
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
