"""The inputs of a table's ONNX file: one for each column, in the column's own units."""

from collections.abc import Iterator
from datetime import date
from typing import Any

import numpy as np
import pyarrow
import torch
from numpy.typing import NDArray
from onnx import TensorProto
from torch import Tensor, nn

from secure_fed.app.onnx_export.inputs import Feeds, OnnxInputs
from secure_fed.data import cells, synonyms
from secure_fed.data.categories import MISSING, UNKNOWN, Categories
from secure_fed.data.memory_file import MemoryFile
from secure_fed.data.rows import Rows
from secure_fed.data.tables import read_table
from secure_fed.study.keys.data_keys import Column, Data
from secure_fed.study.keys.spelling import host_of

_EPOCH = date(1970, 1, 1).toordinal()
_CASES = (str, str.lower, str.upper, str.title, str.capitalize)
_UNLISTED = "no such category"


class TableInputs(OnnxInputs):
    """Takes a number, or a date as days since 1970, as float64, and a category as a string."""

    def build(self) -> str:
        self.prepare, axis, parts = _Features(self.data), self.constant([1], np.int64), []
        for name, column in sorted(self.data.columns.items()):
            if column.categories:
                x = self._places(self.declare(name, TensorProto.STRING), column)
            else:
                x = self.declare(name, TensorProto.DOUBLE)
            if column.dates:
                x = self.node("Add", self.node("Floor", x), self.constant(_EPOCH, np.float64))
            parts.append(self.node("Unsqueeze", x, axis))
        return self.node("Concat", *parts, axis=1)

    def _places(self, name: str, column: Column) -> str:
        """Look up each category's index. ONNX cannot normalise text, so spellings are listed."""
        listed, as_stored = column.categories or [], self.data.cells == "stored"
        categories = Categories(name, listed, column.missing, {}, as_stored=as_stored)
        words = {*map(host_of, listed), *column.missing, *cells.MISSING, "NaN"}
        words |= {word for pair in synonyms.PAIRS for side in pair for word in side}
        words |= {str(value) for word in words if (value := cells.number(word)) is not None}
        spellings = sorted({case(word) for word in words for case in _CASES})
        places = {text: at for text in spellings if (at := categories.place(text)) != UNKNOWN}
        found = self.node(
            "LabelEncoder",
            name,
            domain="ai.onnx.ml",
            keys_strings=list(places),
            values_int64s=list(places.values()),
            default_int64=MISSING if categories.catch_all is None else categories.catch_all,
        )
        return self.node("Cast", found, to=TensorProto.DOUBLE)

    def example(self) -> Tensor:
        return torch.zeros(2, len(self.data.columns), dtype=torch.float64)

    def samples(self, rows: int, rng: np.random.Generator) -> Iterator[tuple[Feeds, Tensor]]:
        feeds = {name: _made_up(column, rows, rng) for name, column in self.data.columns.items()}
        table = {name: pyarrow.array(values, from_pandas=True) for name, values in feeds.items()}
        for name in (name for name, column in self.data.columns.items() if column.dates):
            table[name] = table[name].cast(pyarrow.int32()).cast(pyarrow.date32())
        file = MemoryFile.of("made-up rows", pyarrow.table(table), {}, keeps_every_row=True)
        data = self.data.model_copy(update={"patient": None})
        yield (
            feeds,
            self.model._predict(Rows.join(read_table(file, data, "ignored")).as_tensors().x),
        )


def _span(column: Column) -> list[float]:
    return column.range or [day.toordinal() for day in column.dates or ()] or [-1, 1]


def _codes(column: Column) -> list[float]:
    """Return the numbers that mean "missing" in a column of amounts."""
    numbers = map(cells.number, column.missing if column.range else ())
    return [code for code in numbers if code is not None]


def _made_up(column: Column, rows: int, rng: np.random.Generator) -> NDArray[Any]:
    """Return a column with some gaps, and some values that the study does not expect."""
    if column.categories:
        return rng.choice(np.array([*map(host_of, column.categories), "", _UNLISTED], object), rows)
    low, high = _span(column)
    values = low + (high - low) * rng.uniform(-0.05, 1.05, rows)
    if column.dates:
        values = values.round().clip(date(1000, 1, 1).toordinal(), date.max.toordinal()) - _EPOCH
    return np.where(rng.random(rows) < 0.2, rng.choice([np.nan, *_codes(column)], rows), values)


class _Features(nn.Module):
    """Does what `features_of` does, for all columns at once. A category comes as its index."""

    def __init__(self, data: Data) -> None:
        super().__init__()
        columns, self._scaled = [data.columns[name] for name in sorted(data.columns)], data.scaled
        gaps = [[MISSING] if column.categories else _codes(column) for column in columns]
        most = max(map(len, gaps))
        self._gaps = _numbers([own + [np.nan] * (most - len(own)) for own in gaps]).T.contiguous()
        features = [
            (place, level if column.categories else -1, *_span(column), *_scaling(column))
            for place, column in enumerate(columns)
            for level in range(len(column.categories or [None]))
        ]
        places, *others = zip(*features, strict=True)
        self._places = torch.tensor(places)
        self._level, self._low, self._high, self._centre, self._scale = map(_numbers, others)

    def forward(self, x: Tensor) -> Tensor:
        for gap in self._gaps:
            x = torch.where(x == gap, torch.nan, x)
        if not self._scaled:
            return x
        x = x.index_select(1, self._places)
        scaled = (x.maximum(self._low).minimum(self._high) - self._centre) / self._scale
        features = torch.where(self._level < 0, scaled.float(), (x == self._level).float())
        return torch.where(x.isnan(), 0.0, features)


def _scaling(column: Column) -> tuple[float, float]:
    if column.centre is not None and column.scale:
        return column.centre, column.scale
    low, high = _span(column)
    return (low + high) / 2, (high - low) / 2


def _numbers(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)
