"""A site's table, in the order in which `statistics` sums it."""

import math

import numpy as np

from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.statistics.variables import Variables
from secure_fed.data.rows import ArrayRows
from secure_fed.privacy.bounding import Products


class Columns:
    """Rows split into numbers, categories and groups. A missing number is NaN."""

    def __init__(self, of: Variables, rows: ArrayRows) -> None:
        y = rows.y.astype(np.float64).reshape(len(rows), len(of.data.label_columns))
        columns = dict(zip(sorted(of.data.columns), rows.x.T, strict=True))
        columns |= dict(zip(of.data.label_columns, y.T, strict=True))
        self.numbers = (
            np.array([columns[name] for name in of.numbers]).reshape(len(of.numbers), len(rows)).T
        )
        levels = [np.equal.outer(range(len(c)), columns[n]) for n, c in of.categories.items()]
        self.counted = np.concatenate([np.ones((1, len(rows)), bool), *levels]).T
        self.groups = np.equal.outer(range(len(of.groups)), y[:, -1]).T | (len(of.groups) == 1)

    def by_group(self, *parts: Floats) -> Products:
        """Return each row's parts side by side, in the line of its group."""
        flat = [part.reshape(len(part), math.prod(part.shape[1:])) for part in parts]
        return Products(self.groups, np.concatenate(flat, 1))
