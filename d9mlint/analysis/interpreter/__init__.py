"""An abstract interpreter for Python: it follows the program with `values` and writes down its `effects`.

The modules call each other as the language's constructs nest, so they import each other as modules, not by name.
"""
