"""What a table's columns hold, in their own units, by the study's account of each.

Nothing is scaled or clipped here. `features.py` does that for a network.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from secure_fed.data import cells, dates
from secure_fed.data.patients import NO_PATIENT, patient_numbers
from secure_fed.data.rows import UNLABELLED
from secure_fed.data.table_file import Chunk, TableFile
from secure_fed.data.tally import ColumnTally
from secure_fed.schema.data_keys import Column
from secure_fed.schema.spelling import host_of, is_catch_all, listing, normalise

MISSING, UNKNOWN = -1, -2  # in `Levels.codes`
_TYPESET = str.maketrans("‘’“”‐–—−", "''\"\"----")


@dataclass(frozen=True)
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

    def tally(self) -> ColumnTally:
        outside, span = self.values[self.out_of_range], self.high - self.low
        far = outside[(outside < self.low - span / 10) | (outside > self.high + span / 10)]
        return ColumnTally(
            missing=int(self.missing.sum()),
            out_of_range=len(outside),
            censored=int(np.count_nonzero(self.censored)),
            codes=frozenset(filter(cells.looks_like_missing_code, np.unique(far).tolist())),
        )


@dataclass(frozen=True)
class Levels:
    """A column of categories: each cell's place among the study's `count`, MISSING or UNKNOWN.

    `merged` counts the cells that the study does not list, and that its catch-all took.
    """

    codes: NDArray[np.int64]
    count: int
    merged: int = 0

    def tally(self) -> ColumnTally:
        missing, unknown = (int((self.codes == code).sum()) for code in (MISSING, UNKNOWN))
        return ColumnTally(missing, unknown, merged=self.merged)


class ColumnReader:
    """Interprets a file's chunks, each distinct spelling once. A bad cell is an `InputError`."""

    def __init__(self, file: TableFile, numbers: Collection[str] = ()) -> None:
        """`numbers` names the columns of numbers, which together show the decimal mark."""
        self._file, self._numbers = file, list(numbers)
        self._date_orders: dict[str, set[str]] = {}

    def column(self, chunk: Chunk, name: str, column: Column) -> Amounts | Levels:
        if column.categories is None:
            return self.amounts(chunk, name, column)
        return self.levels(chunk, name, column.categories, column.missing)

    def amounts(self, chunk: Chunk, name: str, column: Column, key: str = "") -> Amounts:
        """For a column with `range` or `dates`. `key` is where the study lists its markers."""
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
        values[:] = np.array(list(map(cells.number, texts)), np.float64)  # None becomes NaN
        others = np.flatnonzero(np.isnan(values)).tolist()
        values[np.isin(values, [v for m in missing if (v := cells.number(m)) is not None])] = np.nan
        for place in others:
            if normalise(texts[place]) not in missing:
                values[place], censored[place] = self._limit(chunk, name, texts[place], key)
        self._check_marks(chunk, name, [texts[n] for n in np.flatnonzero(~np.isnan(values))])
        if self._file.is_single_precision(name):
            values = values.astype(np.float32).astype(np.float64)
        low, high = column.range or (-np.inf, np.inf)
        return Amounts(values[places], censored[places], low, high)

    def levels(
        self, chunk: Chunk, name: str, categories: Sequence[str], missing: Sequence[str] = ()
    ) -> Levels:
        """The study may list a labelled column's words, or its codes."""
        texts, places = self._spellings(chunk, name)
        known = dict.fromkeys(self._missing(name, missing), MISSING)
        listed = {normalise(host_of(category)): code for code, category in enumerate(categories)}
        spelt = _spelling_for(listed, self._file.value_labels(name))
        known = {_typed(key): code for key, code in (listed | known).items()}
        codes = [listed.get(spelt(t), known.get(_typed(normalise(t)), UNKNOWN)) for t in texts]
        found = np.array(codes, np.int64)[places]
        other = next((code for code, each in enumerate(categories) if is_catch_all(each)), None)
        if other is None:
            return Levels(found, len(categories))
        is_unlisted = found == UNKNOWN
        return Levels(np.where(is_unlisted, other, found), len(categories), int(is_unlisted.sum()))

    def labels(
        self, chunk: Chunk, name: str, classes: Sequence[str], missing: Sequence[str]
    ) -> NDArray[np.int64]:
        """Each row's place in `classes`, or UNLABELLED if it has none."""
        codes = self.levels(chunk, name, classes, missing).codes
        for row in np.flatnonzero(codes == UNKNOWN).tolist():
            complaint = (
                f"is not one of the classes {listing(classes)}; correct it, extend data.classes "
                f"or, if it means that there is no outcome, list it in data.label_missing.{name}"
            )
            raise self._file.error(chunk, name, chunk[name][row], complaint)
        return np.where(codes == MISSING, UNLABELLED, codes)

    def patients(self, chunk: Chunk, name: str) -> Tensor:
        ids = self.texts(chunk, name)
        return patient_numbers(ids, lambda row: self._file.error(chunk, name, ids[row], NO_PATIENT))

    def texts(self, chunk: Chunk, name: str) -> Sequence[str]:
        """The cells as they are written."""
        self._refuse_unreadable(chunk, name, chunk[name])
        return chunk[name]

    def _spellings(self, chunk: Chunk, name: str) -> tuple[list[str], NDArray[np.intp]]:
        """The distinct cells, and each row's place among them."""
        column, places = chunk[name], defaultdict[str, int](count().__next__)
        found = np.fromiter(map(places.__getitem__, column), np.intp, len(column))
        self._refuse_unreadable(chunk, name, places)
        return list(places), found

    def _refuse_unreadable(self, chunk: Chunk, name: str, texts: Collection[str]) -> None:
        for text, complaint in cells.UNREADABLE.items():
            if text in texts:
                raise self._file.error(chunk, name, text, complaint)

    def _missing(self, name: str, markers: Iterable[str]) -> frozenset[str]:
        """Normalised. A code is missing too if its value label is."""
        missing = cells.MISSING | set(map(normalise, markers))
        labels = self._file.value_labels(name)
        return missing | {code for code, word in labels.items() if normalise(word) in missing}

    def _limit(self, chunk: Chunk, name: str, text: str, key: str) -> tuple[float, cells.Censoring]:
        if found := cells.amount(text):
            return found
        complaint = (
            f"is not a number; correct it, or list it in {key or f'data.columns.{name}.missing'}"
        )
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

    def _check_marks(self, chunk: Chunk, name: str, numbers: Sequence[str]) -> None:
        """Refuse `1,250` unless the decimal mark is plainly a comma, and `1.250` if it is."""
        for mark in ",." if self._file.separator else ",":
            marked = [text for text in numbers if mark in text]
            if not marked or cells.shows_decimal_mark(mark, marked):
                continue
            if (self._nearest_mark(chunk, name) or self._mark_elsewhere(mark)) != mark:
                complaint = (
                    f"may hold a decimal {'comma' if mark == ',' else 'point'} or a thousands "
                    "separator; save numbers with a decimal point and no grouping"
                )
                raise self._file.error(chunk, name, marked[0], complaint)

    def _nearest_mark(self, chunk: Chunk, name: str) -> str | None:
        """The decimal mark that this column shows or, failing that, the other numbers."""
        for names in ([name], self._numbers):
            for mark in ".,":
                if any(cells.shows_decimal_mark(mark, chunk[other]) for other in names):
                    return mark
        return None

    def _mark_elsewhere(self, doubtful: str) -> str:
        """Among commas as separators, a cell such as "1,2" is too little to doubt a point."""
        if doubtful == "." and self._file.separator == ",":
            return "."
        return "," if self._has_decimal_commas else "."

    @cached_property
    def _has_decimal_commas(self) -> bool:
        names = [name for name in self._file.header if name and not self._file.repeats(name)]
        return cells.shows_decimal_mark(",", self._file.spellings(names))


def _typed(text: str) -> str:
    """Without the quotes and dashes that a word processor puts in."""
    return text.translate(_TYPESET)


def _spelling_for(listed: Collection[str], labels: Mapping[str, str]) -> Callable[[str], str]:
    """How to spell a cell as the study does: by its value label, unless the codes fit better."""
    words = {code: normalise(word) for code, word in labels.items()}
    if sum(word in listed for word in words.values()) < sum(code in listed for code in words):
        words = {}
    return lambda text: words.get(key := normalise(text), key)
