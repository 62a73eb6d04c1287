"""Find floating-point atomics in PTX."""

import re

from d9m._kernels import flow
from d9m._kernels.flow import Kind, Step
from d9m._kernels.machine import Unreadable

_NAME = r"[A-Za-z_$%][\w$]*"
_NOISE = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/|^[ \t]*\.(?:loc|file)\b[^\n]*', re.DOTALL | re.MULTILINE)
_HEADER = re.compile(rf"\.(entry|func)\b\s*(?:\.attribute\s*\(.*?\)\)\s*)?(?:\([^()]*\)\s*)?({_NAME})[^{{;]*([{{;])")
_ATOMIC = re.compile(r"(?<![\w.$%])(?:atom|red|multimem\.red|cp\.reduce\.async\.bulk)\.[\w.:]+")
_FLOAT = re.compile(r"\.(?:b?f16|f32|f64)(?:x2)?\b")
_STATEMENT = re.compile(rf"[\s{{}}]*((?:{_NAME}\s*:(?!:)[\s{{}}]*)*)(@!?{_NAME}\s+)?([\w.:]*)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
_REGISTER = re.compile(rf"(?<![\w.]){_NAME}")
_INDIRECT = re.compile(r"\.call(?:prototype|targets)\b")


def kernels(text: str) -> list[str]:
    return re.findall(rf"\.entry\s+({_NAME})", text)


def suspects(text: str, float_tensor_maps: bool = True) -> dict[str, str]:
    """The kernels that add floats atomically, each with the instruction that does it.

    A tensor reduction does not show its type, so it counts unless the caller knows that none is of floats.
    """
    if not _ATOMIC.search(text):
        return {}
    text = _NOISE.sub(" ", text)
    bodies, entries = _functions(text)
    found = {name: evidence for name, body in bodies.items() if (evidence := _evidence(body, float_tensor_maps))}
    if not found:
        return {}
    functions = bodies.keys() - entries
    calls = {name: functions.intersection(re.findall(_NAME, body)) for name, body in bodies.items()}
    addresses = " ".join(re.findall(r"=[^;]*;|\bmov\.[ub]64[^;]*;", text))
    pointed_at = functions.intersection(re.findall(_NAME, addresses))
    for name, body in bodies.items():
        if _INDIRECT.search(body):
            calls[name] |= pointed_at
    return flow.reached(entries, calls, found)


def _functions(text: str) -> tuple[dict[str, str], list[str]]:
    bodies, entries = {}, []
    braces = re.compile(r"[{}]")
    position = 0
    while header := _HEADER.search(text, position):
        position = header.end()
        if header[3] == ";":
            continue
        depth = 1
        while depth:
            if (brace := braces.search(text, position)) is None:
                raise Unreadable(f"the PTX of `{header[2]}` is cut short")
            depth += 1 if brace[0] == "{" else -1
            position = brace.end()
        bodies[header[2]] = text[header.end() : position - 1]
        if header[1] == "entry":
            entries.append(header[2])
    return bodies, entries


def _evidence(body: str, float_tensor_maps: bool) -> str | None:
    swaps = False
    for opcode in _ATOMIC.findall(body):
        parts = opcode.split(".")
        if "add" in parts and (_FLOAT.search(opcode) or ("tensor" in parts and float_tensor_maps)):
            return f"`{opcode}`"
        swaps |= "cas" in parts
    return flow.EMULATED if swaps and flow.accumulates_by_swapping(_steps(body)) else None


def _steps(body: str) -> list[Step]:
    statements = [match.groups() for each in body.split(";") if (match := _STATEMENT.match(each))]
    labels: dict[str, list[int]] = {}  # Inline assembly repeats a label, each time in a scope of its own.
    for index, (names, *_) in enumerate(statements):
        for name in re.findall(_NAME, names):
            labels.setdefault(name, []).append(index)

    steps = []
    for index, (_, predicate, opcode, rest) in enumerate(statements):
        parts = opcode.split(".")
        operands = [_REGISTER.findall(each) for each in _OPERAND.findall(rest)] or [[]]
        conditional = bool(predicate)
        reads = [register for operand in operands[1:] for register in operand]
        if parts[0] in ("bra", "ret", "exit"):
            target = min(labels.get(rest.strip(), [-1]), key=lambda at: abs(at - index))
            step = Step(Kind.BRANCH, conditional=conditional, target=target)
        elif parts[0] == "atom" and "cas" in parts:
            step = Step(Kind.SWAP, operands[0], operands[3], conditional, expects=operands[2])
        elif parts[0] == "atom" or (parts[0] == "ld" and {"param", "const"}.isdisjoint(parts)):
            step = Step(Kind.LOAD, operands[0], (), conditional)
        elif parts[0] in ("", "setp", "red") or (rest.startswith("[") and "param" not in parts):
            step = Step(Kind.OTHER)
        elif parts[0] in ("add", "sub", "mul", "fma", "mad") and _FLOAT.search(opcode):
            step = Step(Kind.ROUND, operands[0], reads, conditional)
        else:
            step = Step(Kind.OTHER, operands[0], reads, conditional)
        steps.append(step)
    return steps
