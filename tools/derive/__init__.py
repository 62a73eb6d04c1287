"""Deriving rows of the library tables by inspecting and running each library."""
