"""The adapter for Keras."""
