"""The adapter for PyTorch. Its private modules are handed `torch` and never import it."""
