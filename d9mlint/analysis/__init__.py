"""Names, values, calls, and what is seeded where. docs/architecture.md is the guide."""
