"""Made-up rows, and training on them. Nothing here knows of secure aggregation."""

import numpy as np

COLUMNS = 20


def rows_of(partition):
    random = np.random.default_rng(partition)
    x = random.normal(partition / 10, 1, (200 * (partition + 1), COLUMNS))
    return x, x @ np.linspace(-1, 1, COLUMNS) + 0.5 + random.normal(0, 0.1, len(x))


def first_model():
    return [np.zeros(COLUMNS), np.zeros(1)]


def train(model, x, y):
    weights, bias = model
    for _ in range(5):
        errors = x @ weights + bias - y
        weights, bias = weights - 0.1 * x.T @ errors / len(x), bias - 0.1 * errors.mean()
    return [weights, bias]


def loss(model, x, y):
    return float(np.mean((x @ model[0] + model[1] - y) ** 2))
