"""TensorFlow's deterministic ops, one file per family."""
