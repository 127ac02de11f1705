"""A table's cells as features, by the study's ranges and categories and by nothing else.

A number or a date is scaled so that its range is [-1, 1], and held within it; a missing one is 0.
A category is one-hot; a missing or unknown one is all zeros. Columns go in name order.
"""

import difflib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from secure_fed.data import cells, dates
from secure_fed.data.patients import NO_PATIENT, patient_numbers
from secure_fed.data.rows import UNLABELLED, Rows
from secure_fed.data.table_file import Chunk, TableFile
from secure_fed.errors import CellError
from secure_fed.schema.data_keys import Column, Data
from secure_fed.schema.spelling import normalise

Labels = Literal["required", "optional", "ignored"]

log = logging.getLogger("secure_fed")


def read_table(path: Path, data: Data, labels: Labels) -> Iterator[Rows]:
    file = TableFile(path, data.encoding)
    label = data.label or ""
    require_columns(file, [*data.columns, label] if labels == "required" else list(data.columns))
    require_columns(file, [data.patient] if data.patient else [])
    has_labels = labels != "ignored" and normalise(label) in file.index
    encoder, has_ids = _Encoder(file), normalise(data.id or "") in file.index
    for chunk in file.chunks():
        x = [encoder.features(chunk, name, data.columns[name]) for name in sorted(data.columns)]
        y = np.full(len(chunk.lines), UNLABELLED)
        if has_labels:
            y = encoder.labels(chunk, label, data.classes, required=labels == "required")
        names = chunk.columns[file.index[normalise(data.id)]] if has_ids and data.id else ()
        patients = encoder.patients(chunk, data.patient) if data.patient else None
        yield Rows(torch.from_numpy(np.concatenate(x, 1)), torch.from_numpy(y), names, patients)
    for name, count in encoder.unknown.items():
        log.warning(
            "%s: %d rows have a category of %r that the study does not list; they count as missing",
            *(path, count, name),
        )


def require_columns(file: TableFile, names: Sequence[str]) -> None:
    absent = [name for name in names if normalise(name) not in file.index]
    if absent:
        wanted = {normalise(name) for name in names}
        spare = [name for name in file.header if normalise(name) not in wanted]
        close = difflib.get_close_matches(absent[0], spare, n=1)
        fix = f"if {close[0]!r} is meant, make the names agree" if close else "add what is missing"
        raise CellError(  # a file with no header has a row in its place
            f"{file.path} has no column {listing(absent)}; its header is \0",
            f"{listing(file.header)}; {fix}",
        )


def listing(names: Sequence[str], limit: int = 12) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(f"{name!r:.60}" for name in names[:limit]) + more


class _Encoder:
    """Each distinct spelling in a column is interpreted once."""

    def __init__(self, file: TableFile) -> None:
        self._file = file
        self._decimal_commas = False
        self._date_orders: dict[str, set[str]] = {}
        self.unknown: Counter[str] = Counter()

    def features(self, chunk: Chunk, name: str, column: Column) -> NDArray[np.float32]:
        texts = chunk.columns[self._file.index[normalise(name)]]
        missing = cells.MISSING | {normalise(marker) for marker in column.missing}
        if column.categories is not None:
            known = {normalise(category): code for code, category in enumerate(column.categories)}
            counts = Counter(texts)
            codes = {text: known.get(normalise(text), -1) for text in counts}
            strangers = [t for t, code in codes.items() if code < 0 and normalise(t) not in missing]
            self.unknown += Counter({name: sum(counts[text] for text in strangers)})
            found = np.array([codes[text] for text in texts])
            return np.asarray(np.equal.outer(found, np.arange(len(known))), np.float32)
        parse, ends = self._number, column.range or []
        if column.dates:
            parse, ends = self._day, [day.toordinal() for day in column.dates]
        values = {text: parse(chunk, name, text, missing) for text in dict.fromkeys(texts)}
        numbers = np.array([values[text] for text in texts], np.float64)
        markers = [v for marker in column.missing if (v := cells.number(marker)) is not None]
        numbers[np.isin(numbers, markers)] = np.nan
        low, high = ends
        scaled = (2 * (numbers.clip(low, high) - low) / (high - low) - 1).astype(np.float32)
        return np.asarray(np.nan_to_num(scaled)[:, None])

    def _day(self, chunk: Chunk, name: str, text: str, missing: frozenset[str]) -> float:
        if normalise(text) in missing:
            return np.nan
        ways = dates.readings(text)
        if not ways:
            raise self._error(chunk, name, text, "is not a date with a four-digit year; correct it")
        if len(set(ways.values())) == 1:
            return next(iter(ways.values()))
        if name not in self._date_orders:  # the cell that settles it may be anywhere in the file
            place = self._file.index[normalise(name)]
            column = {cell for other in self._file.chunks() for cell in other.columns[place]}
            self._date_orders[name] = dates.orders_shown(column)
        if len(self._date_orders[name]) != 1:
            complaint = "may have the day or the month first; write dates like 2020-12-25"
            raise self._error(chunk, name, text, complaint)
        return ways[next(iter(self._date_orders[name]))]

    def _number(self, chunk: Chunk, name: str, text: str, missing: frozenset[str]) -> float:
        value = cells.number(text)
        if value is None:
            if normalise(text) in missing:
                return np.nan
            raise self._error(
                chunk,
                name,
                text,
                f"is not a number; correct it, or list it in data.columns.{name}.missing",
            )
        if "," in text and not self._decimal_commas:
            self._decimal_commas = any(map(cells.shows_decimal_commas, chunk.columns))
            if not self._decimal_commas:
                raise self._error(
                    chunk,
                    name,
                    text,
                    "may hold a decimal comma or a thousands "
                    "separator; save numbers with a decimal point and no grouping",
                )
        return value

    def labels(
        self, chunk: Chunk, name: str, classes: Sequence[str], *, required: bool
    ) -> NDArray[np.int64]:
        texts = chunk.columns[self._file.index[normalise(name)]]
        known = {normalise(label): code for code, label in enumerate(classes)}
        codes = {text: known.get(normalise(text), UNLABELLED) for text in dict.fromkeys(texts)}
        for text, code in codes.items():
            if code == UNLABELLED and required and cells.is_missing(text):
                raise self._error(chunk, name, text, "is no label; fill in or remove each such row")
            if code == UNLABELLED and not cells.is_missing(text):
                raise self._error(
                    chunk,
                    name,
                    text,
                    f"is not one of the classes "
                    f"{listing(classes)}; correct or remove the row, or extend data.classes",
                )
        return np.array([codes[text] for text in texts], np.int64)

    def patients(self, chunk: Chunk, name: str) -> torch.Tensor:
        ids = chunk.columns[self._file.index[normalise(name)]]
        return patient_numbers(ids, lambda row: self._error(chunk, name, ids[row], NO_PATIENT))

    def _error(self, chunk: Chunk, name: str, text: str, complaint: str) -> CellError:
        line = chunk.lines[chunk.columns[self._file.index[normalise(name)]].index(text)]
        where = f"{self._file.path}, line {line}, column {name!r}"
        return CellError(f"{where}: \0 {complaint}", f"{text!r:.60}")
