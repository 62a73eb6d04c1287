import random


def make_points(count):
    rng = random.Random()
    xs = [rng.uniform(-2, 2) for _ in range(count)]
    return [(x, 3 * x + 1 + rng.gauss(0, 0.5)) for x in xs]


def batches(points, size):
    shuffled = random.sample(points, len(points))
    for start in range(0, len(shuffled), size):
        yield shuffled[start : start + size]
