"""Triton kernels, for the ops whose portable path is slow. None of them adds floats with atomics."""
