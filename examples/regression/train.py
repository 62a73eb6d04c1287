"""Fit a line to noisy points. Each run prints other weights until `d9mlint --fix` has been over it."""

from data import batches, make_points

points = make_points(200)
slope = intercept = 0.0
for _ in range(5):
    for batch in batches(points, 20):
        errors = [(slope * x + intercept - y, x) for x, y in batch]
        slope -= 0.1 * sum(error * x for error, x in errors) / len(batch)
        intercept -= 0.1 * sum(error for error, _ in errors) / len(batch)
print(f"slope={slope!r} intercept={intercept!r}")
