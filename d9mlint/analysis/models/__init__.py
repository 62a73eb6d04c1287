"""Behaviour that a table cannot describe. A model is registered under a qualified name, or under a row's `does`."""
