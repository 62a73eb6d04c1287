"""Analysing projects without doing any work twice, and on several cores. docs/architecture.md describes it."""
