"""Rows that `python -m tools.derive` found by inspecting and running each library."""
