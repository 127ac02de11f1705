"""Detect label leakage: columns that give the label away, such as a treatment given afterwards."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from secure_fed.app.drafting.number_counts import Counts
from secure_fed.data import cells
from secure_fed.data.formats.coded import CodedCells, Numbering, first_seen
from secure_fed.data.formats.packed import Indices, concatenated
from secure_fed.study.keys.spelling import normalise

_LEAST_ROWS = 30
_LEAST_BASELINE = 8  # rows outside the commonest class; fewer could be sorted out by chance
_ERRORS_LEFT = 0.02  # as a share of the errors made by always guessing the commonest class
_BY_CHANCE = 1e-9
_GAP = -1


class LabelledCells(NamedTuple):
    """Pairs of a column's cell and a label, and the rows that have each pair."""

    cells: CodedCells
    labels: CodedCells
    counts: Counts

    @classmethod
    def of(cls, texts: Sequence[str], labels: Sequence[str]) -> "LabelledCells":
        """Count the pairs in some rows."""
        pairs = Counter(zip(texts, labels, strict=True))
        own, others = (CodedCells.of([pair[side] for pair in pairs]) for side in (0, 1))
        return cls(own, others, np.array(list(pairs.values()), np.int64))


class _Table(NamedTuple):
    """The rows with each value and class that occur together, in the order in which they first do.

    The values below `numbers` are the column's numbers in ascending order, and then come its words.
    """

    values: Indices
    classes: Indices
    counts: Counts
    numbers: int

    def where(self, kept: NDArray[np.bool_]) -> "_Table":
        return _Table(self.values[kept], self.classes[kept], self.counts[kept], self.numbers)

    def by_class(self) -> Counts:
        return np.bincount(self.classes, self.counts).astype(np.int64)


def gives_label_away(
    pairs: LabelledCells, missing: Collection[str] = (), *, without_error: bool = False
) -> bool:
    """Return whether a few values or ranges determine the label, or only one class has a value.

    Args:
        pairs: The column's cells with their labels.
        missing: The column's own markers for a missing value.
        without_error: Whether the label must be determined in every row (complete separation).
    """
    table, errors_left = _table_of(pairs, missing), 0 if without_error else _ERRORS_LEFT
    if _settles(table, errors_left):
        return True
    filled = table.where(table.values != _GAP)
    return len(filled.values) < len(table.values) and (
        _settles(filled, errors_left) or _one_class_has_it(filled.by_class(), table.by_class())
    )


def copies_label(pairs: LabelledCells) -> bool:
    """Return whether a column is the numeric label again, in any units."""
    sides = pairs.cells, pairs.labels
    both = np.array([cells.exact_values(side.distinct)[side.places] for side in sides]).T
    both = both[~np.isnan(both).any(1)].clip(-1e100, 1e100)
    if len(both) < _LEAST_BASELINE or not both.std(0).all():
        return False
    return bool(abs(np.asarray(np.corrcoef(both.T))[0, 1]) > 1 - 1e-6)


def _values_of(texts: Sequence[str]) -> tuple[Indices, int]:
    """Return each cell's value, as `_Table` numbers them, and how many of those are numbers."""
    amounts, words = cells.numbers(texts), dict[int, str]()
    for place in np.flatnonzero(np.isnan(amounts)).tolist():
        if found := cells.amount(text := texts[place]):
            amounts[place] = found[0]
        elif not (cells.is_missing(text) or cells.is_gap_word(text)):
            words[place] = normalise(text)
    values, is_number = np.full(len(texts), _GAP), ~np.isnan(amounts)
    numbers, values[is_number] = np.unique(amounts[is_number], return_inverse=True)
    values[list(words)] = len(numbers) + Numbering().of(list(words.values()))
    return values, len(numbers)


def _table_of(pairs: LabelledCells, missing: Collection[str]) -> _Table:
    values, numbers = _values_of(concatenated([pairs.cells.distinct, [*missing]]))
    values[np.isin(values, values[len(pairs.cells.distinct) :])] = _GAP
    names = list(map(normalise, pairs.labels.distinct))
    kept = np.array([name not in cells.MISSING for name in names], bool)[pairs.labels.places]
    classes, width = Numbering().of(names)[pairs.labels.places], max(1, len(names))
    codes, places = first_seen(((values[pairs.cells.places] - _GAP) * width + classes)[kept])
    counts = np.bincount(places, pairs.counts[kept]).astype(np.int64)
    return _Table(codes // width + _GAP, codes % width, counts, numbers)


def _settles(table: _Table, errors_left: float) -> bool:
    """Return whether a few rules on the value predict the label with hardly any errors."""
    classes = table.by_class()
    baseline = classes.sum() - classes.max(initial=0)
    if classes.sum() < _LEAST_ROWS or baseline < _LEAST_BASELINE:
        return False
    order = np.lexsort((-table.counts, table.values))
    commonest = order[np.diff(table.values[order], prepend=_GAP - 1) > 0]  # for each value
    if classes.sum() - table.counts[commonest].sum() > errors_left * baseline:
        return False
    # With a value for each row, any column would do. Neighbours that agree count as one rule.
    is_number = (table.values[commonest] > _GAP) & (table.values[commonest] < table.numbers)
    ranges = np.count_nonzero(np.diff(table.classes[commonest[is_number]], prepend=-1))
    return bool(ranges + (~is_number).sum() <= np.count_nonzero(classes) + baseline / 10)


def _one_class_has_it(filled: Counts, everyone: Counts) -> bool:
    """Return whether only one class has the column filled in, as with a date of death."""
    if not filled.any():
        return False
    count, of_class = filled.max(), everyone[filled.argmax()]
    return bool(
        filled.sum() - count <= _ERRORS_LEFT * count / 2
        and count >= of_class / 4
        and count * math.log(of_class / everyone.sum()) < math.log(_BY_CHANCE)
    )
