"""Code that runs only on TensorFlow 1, whatever the project declares."""

import re

from d9mlint.source.files import SourceFile
from d9mlint.source.project import Project
from d9mlint.source.search import matches

_REMOVED = (
    "Session|InteractiveSession|ConfigProto|placeholder|placeholder_with_default|contrib|layers|app|flags|logging|gfile"
    "|get_variable|variable_scope|global_variables_initializer|initialize_all_variables|trainable_variables"
    "|get_default_graph|get_default_session|reset_default_graph|enable_eager_execution|set_random_seed"
    r"|random_normal|random_uniform|truncated_normal|train\.Saver|train\.\w+Optimizer"
)
_OLD_TENSORFLOW = re.compile(rf"\btf\.({_REMOVED})\b|\btensorflow\.contrib\b")
# Keras as a package of its own, from before it had a seed function. Calls for TensorFlow 1.15 run on all that follow.
_OLD_KERAS = re.compile(
    r"\.fit_generator\(|\bnb_epoch *=|\bborder_mode *=|\bModel\(input *=|\bkeras\.engine\b|\bnp_utils\b"
    r"|\bkeras\.layers\.(core|convolutional|normalization|recurrent|advanced_activations)\b"
)
_IMPORTS_KERAS = re.compile(r"^\s*(from|import) keras\b", re.MULTILINE)
_NEW = re.compile(
    r"\btf\.random\.set_seed\(|\btf\.GradientTape\(|@tf\.function\b|\btf\.data\.AUTOTUNE\b|\btensorflow\.compat\.v2\b"
    r"|\.enable_op_determinism\(|\butils\.set_random_seed\("
)
_PROSE = re.compile(r"""(\"\"\"|''')[\s\S]*?\1|"[^"\n]*"|'[^'\n]*'|#.*""")
_PLAIN = re.compile(r"^\s*(import (.*, *)?tensorflow as tf\b|(from|import) tensorflow\.contrib\b)", re.MULTILINE)
_ADAPTS = re.compile(r"\btf *= |(compat\.|import )v1 as tf\b|\btf\.(__version__|VERSION)(\.|\[|\)* *[<>=!])|attr\(tf\b")


class Vintage:
    """`searches` are for `Modules.searches`, through which the cache learns of them."""

    def __init__(self, project: Project) -> None:
        self.searches: dict[re.Pattern[str], list[SourceFile]] = {}
        self._project = project
        suspects = {*self._search(_OLD_TENSORFLOW), *self._search(_OLD_KERAS)}
        self.old_files = {file.path for file in suspects if _is_old(file)}

    def is_all_old(self) -> bool:
        """Whether some files need TensorFlow 1, and none needs a later one."""
        if not self.old_files:
            return False
        return not self._search(_NEW)

    def imports_keras(self) -> bool:
        return bool(self._search(_IMPORTS_KERAS))

    def _search(self, pattern: re.Pattern[str]) -> list[SourceFile]:
        self.searches[pattern] = [file for file in self._project.files.values() if matches(pattern, file)]
        return self.searches[pattern]


def _is_old(file: SourceFile) -> bool:
    text = _PROSE.sub("", file.text)
    if _OLD_KERAS.search(text) and _IMPORTS_KERAS.search(text):
        return True
    return bool(_OLD_TENSORFLOW.search(text) and _PLAIN.search(text)) and not _ADAPTS.search(text)
