"""Analysing projects without doing any work twice, and on several cores. docs/architecture.md describes it.

A run that the cache answers imports neither the interpreter nor the tables.
"""
