"""Measure which ops vary on this machine. Only the worker process imports a framework."""
