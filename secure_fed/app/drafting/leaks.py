"""Columns that give the label away, such as a treatment that follows the diagnosis."""

from collections import Counter, defaultdict
from itertools import groupby

from secure_fed.data import cells
from secure_fed.schema.spelling import normalise

_LEAST_ROWS = 50
_ERRORS_LEFT = 0.02  # of those that guessing the commonest class makes


def gives_label_away(pairs: Counter[tuple[str, str]]) -> bool:
    """`pairs` counts (cell, label). True if a few values, or a few ranges, settle the label."""
    by_value: dict[float | str, Counter[str]] = defaultdict(Counter)
    for (cell, label), count in pairs.items():
        number = cells.number(cell)
        value = "" if cells.is_missing(cell) else normalise(cell) if number is None else number
        by_value[value][normalise(label)] += count
    classes: Counter[str] = Counter()
    for labels in by_value.values():
        classes.update(labels)
    if classes.total() < _LEAST_ROWS:
        return False
    errors = sum(labels.total() - max(labels.values()) for labels in by_value.values())
    # With a value for each row, any column would do. Neighbours that agree count as one rule.
    numbers = sorted(value for value in by_value if isinstance(value, float))
    ranges = sum(1 for _ in groupby(by_value[value].most_common(1)[0][0] for value in numbers))
    rules = ranges + len(by_value) - len(numbers)
    baseline = classes.total() - max(classes.values())
    return errors <= _ERRORS_LEFT * baseline and rules <= len(classes) + baseline / 10
