"""Analysing projects without doing any work twice, and on several cores. docs/cache.md describes it."""
