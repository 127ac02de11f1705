"""Read the widths of the 95% intervals out of an analysis's results, to compare values of ε."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from secure_fed.analyses.inference import coefficients
from secure_fed.analyses.statistics import published
from secure_fed.plan.results import Cell, Chapter, Result, Table

SPAN = 2 * 1.959964  # of a 95% interval, in standard errors


class Interval(NamedTuple):
    """A coefficient or a mean, and the width of its interval. Either is None if it is withheld."""

    term: str
    estimate: float | None
    width: float | None


def mean_of(column: str) -> str:
    """Return the name of a mean of Table 1, as a term."""
    return f"mean of {column}"


def intervals_in(results: Sequence[Result]) -> list[Interval]:
    """Return each coefficient but the intercept or, for Table 1, each mean over all patients."""
    files = {each.file: each.rows for each in results if isinstance(each, Table)}
    return [
        *_coefficients(files.get(coefficients.FILE, ())),
        *_means(files.get(published.FILE, ())),
    ]


def chapters_in(method: str, results: Sequence[Result], problems: Sequence[str]) -> list[Chapter]:
    """Return a run's analyses. A study of only one gives it the name of its method."""
    found = [each for each in results if isinstance(each, Chapter)]
    return found or [Chapter(method, method, results, problems)]


def _number(cell: Cell) -> float | None:
    return float(cell) if isinstance(cell, int | float) else None


def _coefficients(rows: Sequence[Sequence[Cell]]) -> Iterator[Interval]:
    for row in rows:
        own = dict(zip(coefficients.COLUMNS, row, strict=True))
        low, high = _number(own["low"]), _number(own["high"])
        if own["term"] != coefficients.INTERCEPT:
            width = None if low is None or high is None else high - low
            yield Interval(str(own["term"]), _number(own["estimate"]), width)


def _means(rows: Sequence[Sequence[Cell]]) -> Iterator[Interval]:
    figures = {(column, name): _number(value) for column, name, level, value in rows if not level}
    for column in (column for column, name in figures if name == "mean"):
        count, deviation = figures.get((column, "count")), figures.get((column, "sd"))
        width, noise = None, figures.get((column, "mean_noise")) or 0.0
        if count and deviation is not None:
            width = SPAN * math.hypot(deviation / math.sqrt(count), noise)
        yield Interval(mean_of(str(column)), figures[column, "mean"], width)
