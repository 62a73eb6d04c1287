"""One TOML table per library. docs/libraries.md describes the format."""
