"""What takes the place of `hash()`, with its range and its rate of collisions."""

import ast

from d9mlint.analysis.names import dotted
from d9mlint.checks.finding import code
from d9mlint.source.files import Site

_MOST_BUCKETS = 2**20  # Up to here, 32 bits fill the buckets evenly to within one part in 4,000.
_WIDE = 'int.from_bytes({hashlib.sha256}({data}).digest()[:8], "big", signed=True)'


def stable_hash(site: Site, *, is_text: bool) -> str | None:
    """Code for a call of `hash()` that gives the same number in every process."""
    match site.node:
        case ast.Call(ast.Name("hash"), [argument], []):
            text = site.at(argument).text
        case _:
            return None
    if not (is_text and isinstance(argument, ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.JoinedStr)):
        text = text if isinstance(argument, ast.Constant) else f"({text})" if is_text else f"str({text})"
    # File names may hold lone surrogates, which `hash()` takes and plain UTF-8 does not.
    data = f"{text}.encode()" if isinstance(argument, ast.Constant) else f'{text}.encode(errors="surrogatepass")'
    return code("{zlib.crc32}({data})" if _keeps_few_bits(site) else _WIDE, data=data)


def _keeps_few_bits(site: Site) -> bool:
    parent = site.parent
    if isinstance(parent, ast.Call) and dotted(parent.func) == "abs":
        return _keeps_few_bits(site.at(parent))
    if not (isinstance(parent, ast.BinOp) and parent.left is site.node):
        return False
    match parent.op, parent.right:
        case ast.Mod(), ast.Constant(int(count)):
            return count <= _MOST_BUCKETS or 2**32 % count == 0
        case ast.Mod(), ast.BinOp(ast.Constant(2), ast.Pow(), ast.Constant(int(bits))):
            return bits <= 32
        case ast.BitAnd(), ast.Constant(int(mask)):
            return mask < 2**32
    return False
