"""The adapter for TensorFlow and Keras. Its private modules are handed the framework and never import it."""
