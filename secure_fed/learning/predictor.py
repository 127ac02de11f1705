"""What all finished models do alike, and the model of a regression, which needs no torch."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.arrays import Array, as_array
from secure_fed.data.data_copy import DataCopy
from secure_fed.data.python_objects import is_in_memory
from secure_fed.data.read import read
from secure_fed.data.read_counts import ReadCounts
from secure_fed.data.rows import Rows, pieces_of
from secure_fed.errors import InputError
from secure_fed.extras import require
from secure_fed.learning.formula import Response
from secure_fed.plan.formula import Formula
from secure_fed.plugins import admit
from secure_fed.storage import MODEL_FILE
from secure_fed.study.keys.data_keys import Data
from secure_fed.tasks import task_of

ROWS_AT_A_TIME = 256

log = logging.getLogger("secure_fed")


class Predictor(ABC):
    """A finished model, which reads data as its study did."""

    def __init__(self, data: Data, source: str = MODEL_FILE, allowed: Collection[str] = ()) -> None:
        self._data, self._source, self._allowed = data, source, allowed
        self._task, self._order = task_of(data), list(data.columns)
        self.classes = tuple(self._task.output_names)

    @abstractmethod
    def _predict(self, x: NDArray[Any]) -> NDArray[Any]:
        """Return the predictions for a few rows, as they were read."""

    def _predict_all(self, x: NDArray[Any]) -> NDArray[Any]:
        """Return the predictions for any number of rows, with few of them in memory at a time."""
        return np.concatenate([self._predict(piece) for piece in pieces_of(x, ROWS_AT_A_TIME)])

    def _rows(self, given: Any) -> NDArray[Any]:
        is_cells = isinstance(given, list) and self._data.kind in ("table", "text")
        if self._data.text and isinstance(given, str) and not os.path.exists(given):  # noqa: PTH110
            raise InputError("this string names no file; give a path, or give texts in a list")
        if not (isinstance(given, str | os.PathLike) or is_in_memory(given) or is_cells):
            require("networks", "a Dataset")
            from secure_fed.data.datasets import read_dataset

            return Rows.join(read_dataset(given, "the Dataset", self._data, "ignored")).x
        rows = read(*self._opened(given, with_labels=False), "ignored", "test")
        for caution in self._cautions(rows.tally or ReadCounts()):
            log.warning("%s", caution)
        return rows.x

    def _opened(self, given: Any, *, with_labels: bool) -> tuple[Path, Data]:
        """Return a path or data in memory as a file, with the keys for reading it."""
        if isinstance(given, str | os.PathLike):
            return Path(given), self._data_for_files()
        data = self._data.model_copy(update={"reader": None})
        return DataCopy.of(given, "data").file_for(
            data, self._order, to_predict=not with_labels
        ), data

    def _data_for_files(self) -> Data:
        """Return the keys for reading a file, and load their reader if it is allowed."""
        if self._data.reader is None:
            return self._data
        reader = admit(self._data.reader, "data.reader", self._allowed, self._source)
        return self._data.model_copy(update={"reader": reader})

    def _cautions(self, tally: ReadCounts) -> list[str]:
        """Return warnings for the user about the rows that were read."""
        return []


class _Batch(np.ndarray[Any, np.dtype[np.float64]]):
    """Rows that `read` gave, or some of them. Any other array holds raw values."""


class FormulaModel(Predictor):
    """A fitted `glm` or `cox`, in NumPy. It has the methods of a `Model`, with arrays for tensors.

    Attributes:
        fitted: The `intercepts`, the `coefficients` and the terms' `means`.
    """

    def __init__(self, data: Data, formula: Formula, fitted: Mapping[str, Array]) -> None:
        super().__init__(data)
        self.fitted = {name: as_array(value).astype(np.float64) for name, value in fitted.items()}
        shapes = {field.name: tuple(field.shape) for field in formula.fields(data)}
        if {name: value.shape for name, value in self.fitted.items()} != shapes:
            raise ValueError("the arrays are not those of the formula")
        self.response = Response(formula, data)
        self(np.zeros((1, *data.input_shape)))  # it raises if the formula is not of this data

    def __call__(self, x: NDArray[Any]) -> NDArray[np.float64]:
        """Return the logits, values or log odds of hazards, for a batch from `read`."""
        if not isinstance(x, np.ndarray):
            raise InputError(
                f"a model takes an array, not {type(x).__name__}; prepare a file or a DataFrame "
                "with model.read(data), or call model.predict(data)"
            )
        return np.asarray(self.response.outputs(np.asarray(x), self.fitted))

    def read(self, path: Any) -> NDArray[np.float64]:
        """Return a file, a DataFrame or an array of raw values as a batch for this model."""
        return self._rows(path).view(_Batch)

    def predict(self, x: Any) -> NDArray[np.float64]:
        """Return the numbers that `secure-fed predict` writes, for what `read` takes or gave."""
        return self._predict_all(np.asarray(x) if isinstance(x, _Batch) else self._rows(x))

    def _predict(self, x: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self.response.predictions(x, self.fitted))

    def _cautions(self, tally: ReadCounts) -> list[str]:
        gaps = {name: of.missing + of.unknown for name, of in tally.columns.items()}
        text = "{:,} rows have no value of {!r}, and are predicted as if they had a typical one"
        return [text.format(count, name) for name, count in gaps.items() if count]
