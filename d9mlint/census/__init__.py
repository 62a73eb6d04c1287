"""Hold the tables and the guard to what `d9m._census` measures."""
