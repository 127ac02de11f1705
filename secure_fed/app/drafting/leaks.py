"""Detect label leakage: columns that give the label away, such as a treatment given afterwards."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import cache
from itertools import groupby

import numpy as np

from secure_fed.data import cells
from secure_fed.study.keys.spelling import normalise

_LEAST_ROWS = 30
_LEAST_BASELINE = 8  # rows outside the commonest class; fewer could be sorted out by chance
_ERRORS_LEFT = 0.02  # as a share of the errors made by always guessing the commonest class
_BY_CHANCE = 1e-9
_GAP = ""

ByValue = dict[float | str, Counter[str]]


def gives_label_away(
    pairs: Counter[tuple[str, str]], missing: Collection[str] = (), *, without_error: bool = False
) -> bool:
    """Return whether a few values or ranges determine the label, or only one class has a value.

    Args:
        pairs: The count of each (cell, label).
        missing: The column's own markers for a missing value.
        without_error: Whether the label must be determined in every row (complete separation).
    """
    gaps = {_value_of(marker) for marker in missing}
    by_value: ByValue = defaultdict(Counter)
    value_of, class_of = cache(_value_of), cache(normalise)
    for (cell, label), count in pairs.items():
        if class_of(label) not in cells.MISSING:
            value = value_of(cell)
            by_value[_GAP if value in gaps else value][class_of(label)] += count
    errors_left = 0 if without_error else _ERRORS_LEFT
    if _settles(by_value, errors_left):
        return True
    in_gaps = by_value.pop(_GAP, None)
    return in_gaps is not None and (
        _settles(by_value, errors_left) or _one_class_has_it(by_value, in_gaps)
    )


def copies_label(pairs: Counter[tuple[str, str]]) -> bool:
    """Return whether a column is the numeric label again, in any units."""
    both = np.array([[cells.exact(cell), cells.exact(label)] for cell, label in pairs], np.float64)
    both = both[~np.isnan(both).any(1)].clip(-1e100, 1e100)
    if len(both) < _LEAST_BASELINE or not both.std(0).all():
        return False
    return bool(abs(np.asarray(np.corrcoef(both.T))[0, 1]) > 1 - 1e-6)


def _value_of(cell: str) -> float | str:
    if found := cells.amount(cell):
        return found[0]
    return _GAP if cells.is_missing(cell) or cells.is_gap_word(cell) else normalise(cell)


def _total(parts: Iterable[Counter[str]]) -> Counter[str]:
    classes: Counter[str] = Counter()
    for labels in parts:
        classes.update(labels)
    return classes


def _settles(by_value: ByValue, errors_left: float) -> bool:
    """Return whether a few rules on the value predict the label with hardly any errors."""
    classes = _total(by_value.values())
    baseline = classes.total() - max(classes.values(), default=0)
    errors = sum(labels.total() - max(labels.values()) for labels in by_value.values())
    if classes.total() < _LEAST_ROWS or baseline < _LEAST_BASELINE:
        return False
    if errors > errors_left * baseline:
        return False
    # With a value for each row, any column would do. Neighbours that agree count as one rule.
    numbers = sorted(value for value in by_value if isinstance(value, float))
    ranges = sum(1 for _ in groupby(by_value[value].most_common(1)[0][0] for value in numbers))
    return ranges + len(by_value) - len(numbers) <= len(classes) + baseline / 10


def _one_class_has_it(by_value: ByValue, in_gaps: Counter[str]) -> bool:
    """Return whether only one class has the column filled in, as with a date of death."""
    filled = _total(by_value.values())
    if not filled:
        return False
    (label, count), everyone = filled.most_common(1)[0], filled + in_gaps
    return (
        filled.total() - count <= _ERRORS_LEFT * count / 2
        and count >= everyone[label] / 4
        and count * math.log(everyone[label] / everyone.total()) < math.log(_BY_CHANCE)
    )
