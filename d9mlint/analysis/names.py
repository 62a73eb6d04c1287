"""What names say about the author's intent, for the places where values are not known."""

import ast
import re

from d9mlint.source.search import DETERMINISM as DETERMINISM
from d9mlint.source.search import SEED as SEED
from d9mlint.source.search import SEEDING as SEEDING

A_SEED = re.compile(
    r"(seeds?|random_?state)\d*_?$|seed_?(val|num|id|all|everything)", re.IGNORECASE
)  # Not `seed_steps`.
RANDOMNESS = re.compile(f"{SEEDING.pattern}|rng|generator", re.IGNORECASE)
NEGATED = re.compile(r"(^|_)(no|non|not|disable|un)_?(determin|reproduc)", re.IGNORECASE)
# A test for an optional library, as in `if is_torch_available():`. One for a GPU is a real second path.
OPTIONAL = re.compile(r"available|AVAILABLE|sys\.modules|find_spec|hasattr|has_|HAS_|have_|HAVE_|version|benchmark")
DEVICE = re.compile(r"cuda|gpu|mps|xpu|accel", re.IGNORECASE)
# A line that sets what a library reads as it loads.
CONFIGURES = re.compile(r"environ(\[.*\] *=[^=]|\.setdefault|\.update)|putenv\(|load_dotenv\(")
LOGGING = re.compile(
    r"(^|\.)_?(log|logger|logging|warnings)\.\w+$|(^|\.)(tqdm\.write|set_description|set_postfix)$", re.I
)


def dotted(node: ast.AST) -> str:
    """`a.b.c` for a name or an attribute. A part that is no name is left empty."""
    if type(node) is ast.Attribute:
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if type(node) is ast.Name else ""
