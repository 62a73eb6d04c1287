"""Notebooks for tests, laid out as Jupyter saves them."""

import json

OUTPUT = {"output_type": "stream", "name": "stdout", "text": ['"source": ["0.5 é"]\n']}


def notebook(*sources, as_lines=True, language="python", **layout):
    """A source that starts with `## ` makes a Markdown cell."""
    cells = []
    for number, source in enumerate(sources, 1):
        is_code = not source.startswith("## ")
        cell = {"cell_type": "code" if is_code else "markdown", "id": f"c{number}", "metadata": {"source": "kept"}}
        cell |= {"execution_count": number, "outputs": [OUTPUT]} if is_code else {}
        cells.append(cell | {"source": source.splitlines(keepends=True) if as_lines else source})
    metadata = {"kernelspec": {"display_name": language, "language": language, "name": language}}
    document = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(document, **{"indent": 1, "ensure_ascii": False, **layout}) + "\n"


def sources_of(data):
    return ["".join(cell["source"]) for cell in json.loads(data)["cells"]]
