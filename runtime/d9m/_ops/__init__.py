"""The deterministic ops, by framework."""
