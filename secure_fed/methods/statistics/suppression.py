"""Which counts to leave unpublished: the small ones, and enough others to hide them."""

import numpy as np
from numpy.typing import NDArray

from secure_fed.methods.inference.limbs import Floats

Mask = NDArray[np.bool_]


def is_small(counts: Floats, least: int) -> Mask:
    """A count of none is not small."""
    return (counts > 0) & (counts < least)


def hidden_cells(table: Floats, least: int, already: Mask | None = None) -> Mask:
    """For counts of (headings, categories), whose first line is the sum of any others.

    No line's or column's published total then gives a hidden cell, or a sum of some below `least`.
    """
    hidden, before = is_small(table, least) | (False if already is None else already), -1
    while hidden.sum() > before:
        before = hidden.sum()
        for counts, line in zip(table, hidden, strict=True):
            _cover(counts, line, least, np.asarray(hidden.any(0)))
        for counts, column in zip(table.T, hidden.T, strict=True):
            _cover_groups(counts, column, least)
    return hidden


def hidden_counts(rows: Floats, counts: Floats, least: int) -> Mask:
    """For (headings, columns) counts of the values that are there, among each heading's `rows`."""
    small_groups = is_small(rows, least)
    _cover_groups(rows, small_groups, least)
    hidden = is_small(counts, least) | small_groups[:, None]
    for own, column in zip(counts.T, hidden.T, strict=True):
        _cover_groups(own, column, least)
    return hidden


def _cover_groups(counts: Floats, hidden: Mask, least: int) -> None:
    if len(counts) > 1 and hidden[0]:  # the total is hidden only if some part of it is
        hidden[1 + counts[1:].argmax()] |= not (hidden[1:] & (counts[1:] > 0)).any()
    elif len(counts) > 1:
        _cover(counts[1:], hidden[1:], least)


def _cover(counts: Floats, hidden: Mask, least: int, first: Mask | None = None) -> None:
    """Hide further cells of a line, a zero last: any that are `first`, and then the smallest."""
    later = np.zeros_like(hidden) if first is None else ~first
    for place in np.lexsort((counts, later, counts == 0)):
        if not hidden.any() or (hidden.sum() > 1 and not is_small(counts[hidden].sum(), least)):
            return
        hidden[place] = True
