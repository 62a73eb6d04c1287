"""The adapter for the standard library."""
