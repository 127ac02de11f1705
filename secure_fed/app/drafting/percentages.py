"""Settle what a column's percentages mean, where other cells are plain numbers."""

import math
from collections.abc import Iterable
from statistics import median

from secure_fed.app.drafting.profile import Profile
from secure_fed.data import cells


def percentages_are_fractions(column: Profile) -> bool:
    """Whether the plain numbers in this column write 45% as 0.45, and not as 45."""
    shown = _typical(column.percentages)
    plain = shown and _typical(text for text in column.present if not cells.is_percentage(text))
    return bool(shown and plain and math.log10(shown / plain) > 1)


def _typical(texts: Iterable[str]) -> float | None:
    values = [abs(value) for text in texts if (value := cells.exact(text))]
    real = [value for value in values if not cells.looks_like_missing_code(value)]
    return median(real) if real else None
