"""The rule that no published figure rests on fewer than `privacy.min_cell` patients."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from secure_fed.methods import Terms


def is_small(counts: ArrayLike, least: int) -> NDArray[np.bool_]:
    """Return whether each count is from 1 to `least` - 1. A count of 0 is not small."""
    return np.asarray(np.greater(counts, 0) & np.less(counts, least))


def banded(count: float, least: int) -> str:
    """Write a count as a range of width `least`, so that subtraction reveals no small count."""
    if count == 0 or least == 1:
        return f"{count:,.0f}"
    low = count // least * least
    return f"{low:,.0f} to {low + least - 1:,.0f}" if low else f"fewer than {least}"


def seen_by_coordinator(terms: Terms) -> str:
    """Return a sentence on what suppression does not hide."""
    if terms.private:
        return "The coordinator saw small cells only with DP's noise."
    return "The coordinator still saw every cell, however small. Only DP would hide them from it."
