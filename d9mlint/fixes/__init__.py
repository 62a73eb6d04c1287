"""Intents to edits. The only place that imports libcst, which is given just the code that a fix touches."""
