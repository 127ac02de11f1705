"""Read a table's columns in their own units, as the study declares them.

Nothing is scaled or clipped here. `features.py` does that for a network.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from secure_fed.data import cells, dates, synonyms
from secure_fed.data.categories import MISSING, UNKNOWN, Categories
from secure_fed.data.decimal_marks import DecimalMarks
from secure_fed.data.formats.packed import taken
from secure_fed.data.patients import NO_PATIENT, patient_numbers
from secure_fed.data.read_counts import ColumnCounts
from secure_fed.data.table_file import Chunk, TableFile
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import Column, Data
from secure_fed.study.keys.spelling import catch_all, listing, normalise
from secure_fed.tasks.base import UNLABELLED

_OFF_SCALE = 3  # a value this many times too large or too small is probably in other units


@dataclass(frozen=True, repr=False)
class Amounts:
    """A column of numbers, or of dates as day numbers (`date.toordinal`).

    `values` is NaN where a cell is missing. A censored cell has its limit there, and its
    `cells.Censoring` in `censored`. `low` and `high` are the study's, and values may pass them.
    """

    values: NDArray[np.float64]
    censored: NDArray[np.int8]
    low: float
    high: float

    @property
    def missing(self) -> NDArray[np.bool_]:
        return np.asarray(np.isnan(self.values))

    @property
    def out_of_range(self) -> NDArray[np.bool_]:
        slack = 1e-7 * max(abs(self.low), abs(self.high))  # 0.1 in float32 is above 0.1
        return (self.values < self.low - slack) | (self.values > self.high + slack)

    def stray_code(self) -> float | None:
        """Return a value, such as -9999, so far from all others that it must mean missing."""
        span, values = self.high - self.low, np.unique(self.values[self.out_of_range])
        is_code = np.array(list(map(cells.looks_like_missing_code, values)), bool)
        for sign, end in ((1, self.high), (-1, self.low)):
            beyond = sign * (values - end)
            is_far = (beyond > 2 * span) | ((values <= -9) & (end >= 0) & (sign < 0))
            is_alone = not (~is_code & ((beyond > span / 2) | ((values < 0) & (sign < 0)))).any()
            if is_alone and (is_code & is_far).any():
                return float(values[is_code & is_far][0])
        return None

    def tally(self) -> ColumnCounts:
        """Count the cells that are missing, censored or out of range."""
        outside, span = self.values[self.out_of_range], self.high - self.low
        distinct, counts = np.unique(outside, return_counts=True)
        beyond = np.maximum(self.low - distinct, distinct - self.high)
        far = distinct[beyond > span / np.where(counts > 2, 10, 3)]  # a drafted range is tight
        is_large = (self.high > 0) & (outside > _OFF_SCALE * self.high)
        is_small = (outside > 0) & (outside < self.low / _OFF_SCALE)
        return ColumnCounts(
            off_scale=int((is_large | is_small).sum()),
            missing=int(self.missing.sum()),
            out_of_range=len(outside),
            censored=int(np.count_nonzero(self.censored)),
            codes=frozenset(filter(cells.looks_like_missing_code, far.tolist())),
        )


@dataclass(frozen=True, repr=False)
class Levels:
    """A column of categories. Each of its `codes` is an index below `count`, MISSING or UNKNOWN.

    `merged` counts the cells that the study does not list, and that its catch-all took.
    """

    codes: NDArray[np.int64]
    count: int
    merged: int = 0

    def tally(self) -> ColumnCounts:
        """Count the cells that are missing, unknown or merged into the catch-all."""
        missing, unknown = (int((self.codes == code).sum()) for code in (MISSING, UNKNOWN))
        return ColumnCounts(missing, unknown, merged=self.merged)


class ColumnReader:
    """Parses a file's columns, each distinct spelling once. A bad cell raises `InputError`.

    Args:
        file: The table.
        data: The study's `[data]` section.
        refuses_unlisted: Whether a category, or a plain code for missing, that the study does not
            list is an error. An analysis would otherwise drop the row, or use the code as a number.
    """

    def __init__(self, file: TableFile, data: Data, *, refuses_unlisted: bool = False) -> None:
        numbers = [name for name, column in data.columns.items() if column.range]
        self._file, self._marks = file, DecimalMarks(file, numbers)
        self._refuses_unlisted, self._as_stored = refuses_unlisted, file.reading.as_stored
        self._date_orders: dict[str, set[str]] = {}

    def column(self, chunk: Chunk, name: str, column: Column) -> Amounts | Levels:
        """Read a column as numbers, dates or categories, as the study declares it."""
        if column.categories is None:
            amounts = self.amounts(chunk, name, column)
            if self._refuses_unlisted and column.range and (code := amounts.stray_code()):
                complaint = (
                    "is far out of the range, and looks like a code for missing; list it in "
                    f"data.columns.{name}.missing or, if it is real, widen the range"
                )
                text = chunk[name][int((amounts.values == code).argmax())]
                raise self._file.error(chunk, name, text, complaint)
            return amounts
        found = self.levels(chunk, name, column.categories, column.missing)
        for row in np.flatnonzero(found.codes == UNKNOWN)[: self._refuses_unlisted].tolist():
            complaint = (
                f"is not one of the categories {listing(column.categories)}; correct it, or list "
                f"it in data.columns.{name}.categories or, if it is no value, in its missing"
            )
            raise self._file.error(chunk, name, chunk[name][row], complaint)
        is_many = found.merged >= max(10, len(found.codes) / 3)
        if self._refuses_unlisted and is_many and catch_all() not in column.categories:
            raise InputError(
                f"{self._file.path}, column {name!r:.60}: over a third of its cells are none of "
                f"{listing(column.categories)}; spell them as the study does, or list them"
            )
        return found

    def amounts(self, chunk: Chunk, name: str, column: Column, key: str = "") -> Amounts:
        """Read numbers or dates. `key` names the list of missing markers, for error messages."""
        texts, places = self._spellings(chunk, name)
        missing = self._missing(name, column.missing)
        values, censored = np.empty(len(texts)), np.zeros(len(texts), np.int8)
        if column.dates:
            low, high = (float(day.toordinal()) for day in column.dates)
            values[:] = [
                np.nan if normalise(text) in missing else self._day(chunk, name, text)
                for text in texts
            ]
            return Amounts(values[places], censored[places], low, high)
        values[:] = cells.numbers(texts)
        others = np.flatnonzero(np.isnan(values))
        codes = [value for marker in missing if (value := cells.number(marker)) is not None]
        values[np.isin(values, codes)] = np.nan
        for place, text in zip(others.tolist(), taken(texts, others), strict=True):
            if normalise(text) not in missing:
                found, side = self._worded(chunk, name, text, column, key)
                is_code = cells.is_percentage(text) and cells.exact(text) in codes
                values[place], censored[place] = np.nan if is_code else found, side
        low, high = column.range or (-np.inf, np.inf)
        is_known = ~np.isnan(values)
        known = taken(texts, np.flatnonzero(is_known))
        self._marks.check(chunk, name, known, values[is_known], column.range)
        if self._file.is_single_precision(name):
            values = values.astype(np.float32).astype(np.float64)
        return Amounts(values[places], censored[places], low, high)

    def levels(
        self, chunk: Chunk, name: str, categories: Sequence[str], missing: Sequence[str]
    ) -> Levels:
        """Read categories. The study may list a labelled column's words, or its codes."""
        texts, places = self._spellings(chunk, name)
        labels = self._file.value_labels(name)
        listed = Categories(name, categories, missing, labels, as_stored=self._as_stored)
        if doubt := listed.doubt(texts):
            raise self._file.error(chunk, name, *doubt)
        found = np.array(list(map(listed.place, texts)), np.int64)[places]
        if listed.catch_all is None:
            return Levels(found, len(categories))
        is_unlisted = found == UNKNOWN
        found[is_unlisted] = listed.catch_all
        return Levels(found, len(categories), int(is_unlisted.sum()))

    def labels(
        self, chunk: Chunk, name: str, classes: Sequence[str], missing: Sequence[str]
    ) -> NDArray[np.int64]:
        """Return each row's index in `classes`, or `UNLABELLED` if its label is missing."""
        codes = self.levels(chunk, name, classes, missing).codes
        if catch_all() in classes:  # it takes other outcomes, but not typos or missing values
            texts, places = self._spellings(chunk, name)
            is_slip = np.array([_is_slip(text, classes) for text in texts], bool)
            codes[(codes == classes.index(catch_all())) & is_slip[places]] = UNKNOWN
        for row in np.flatnonzero(codes == UNKNOWN).tolist():
            complaint = (
                f"is not one of the classes {listing(classes)}; correct it, extend data.classes "
                f"or, if it means that there is no outcome, list it in data.label_missing.{name}"
            )
            raise self._file.error(chunk, name, chunk[name][row], complaint)
        return np.where(codes == MISSING, UNLABELLED, codes)

    def patients(self, chunk: Chunk, name: str) -> NDArray[np.int64]:
        """Return a number for each row's patient. A row without a patient is an error."""
        self._refuse_unreadable(chunk, name, ids := chunk[name])
        return patient_numbers(ids, lambda row: self._file.error(chunk, name, ids[row], NO_PATIENT))

    def _spellings(self, chunk: Chunk, name: str) -> tuple[Sequence[str], NDArray[np.intp]]:
        """Return the distinct cells, and each row's index among them."""
        column = chunk.coded(name)
        self._refuse_unreadable(chunk, name, column.distinct)
        return column.distinct, column.places

    def _refuse_unreadable(self, chunk: Chunk, name: str, texts: Collection[str]) -> None:
        for text, complaint in cells.UNREADABLE.items():
            if text in texts:
                raise self._file.error(chunk, name, text, complaint)

    def _missing(self, name: str, markers: Iterable[str]) -> frozenset[str]:
        """Return the normalised missing markers, and the codes whose value labels are such."""
        missing = cells.MISSING | set(map(normalise, markers))
        labels = self._file.value_labels(name)
        return missing | {code for code, word in labels.items() if normalise(word) in missing}

    def _worded(
        self, chunk: Chunk, name: str, text: str, column: Column, key: str
    ) -> tuple[float, cells.Censoring]:
        """Return the value of a cell that is not just digits: `<5`, `45%`, `36:00:00`, `TRUE`."""
        if found := cells.amount(text):
            if cells.is_percentage(text) and column.fraction:
                return cells.hundredth(found[0]), found[1]
            high = column.range[1] if column.range else np.inf
            if cells.is_percentage(text) and high <= 2 and found[0] > 5 * abs(high):
                complaint = (
                    "is a percentage, but the study's range is that of a fraction; save the column "
                    f"as plain fractions, or set data.columns.{name}.fraction to true"
                )
                raise self._file.error(chunk, name, text, complaint)
            return found
        if column.range == [0, 1] and (flag := synonyms.as_flag(text)) is not None:
            return flag, cells.Censoring.EXACT
        key = key or f"data.columns.{name}.missing"
        complaint = f"is not a number; correct it, or list it in {key}"
        if cells.is_grouped(text):
            complaint = "has grouped digits; save numbers with no thousands separator"
        raise self._file.error(chunk, name, text, complaint)

    def _day(self, chunk: Chunk, name: str, text: str) -> int:
        ways = dates.readings(text)
        if not ways:
            complaint = "is not a date with a four-digit year; correct it"
            raise self._file.error(chunk, name, text, complaint)
        if len(set(ways.values())) == 1:
            return next(iter(ways.values()))
        if name not in self._date_orders:  # the cell that settles it may be anywhere in the file
            self._date_orders[name] = dates.orders_shown(set(self._file.spellings([name])))
        if len(self._date_orders[name]) != 1:
            complaint = "may have the day or the month first; write dates like 2020-12-25"
            raise self._file.error(chunk, name, text, complaint)
        return ways[next(iter(self._date_orders[name]))]


def _is_slip(text: str, classes: Sequence[str]) -> bool:
    """Return whether an unlisted label is a class with stray punctuation, or a missing marker."""
    if (value := cells.number(text)) is not None:
        return abs(value) > 98 and cells.looks_like_missing_code(value)
    letters, *listed = (re.sub(r"[\W_]", "", normalise(each)) for each in (text, *classes))
    return cells.is_gap_word(text) or letters in listed
