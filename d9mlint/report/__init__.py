"""Findings as text, JSON, SARIF or GitHub annotations, and as a baseline."""
