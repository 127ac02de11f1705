"""Copy DataFrames and arrays into Arrow tables, whose cells read as they would from a CSV file."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray

from secure_fed.data.formats.parquet import texts_of
from secure_fed.data.formats.source import text_of
from secure_fed.data.python_objects import is_instance

_NO_VALUE = ("nan", "NaT", "<NA>")  # as objects that are not text spell it


def table_of_frame(frame: Any, *, with_index: bool) -> pyarrow.Table:
    """Return a copy of a DataFrame. Each level of its index that has a name may become a column."""
    if not is_instance(frame, "pandas", "DataFrame"):
        return pyarrow.table(frame)
    levels = [
        (name, frame.index.get_level_values(place).to_series())
        for place, name in enumerate(frame.index.names)
        if with_index and name is not None and name not in frame.columns
    ]
    named = [*levels, *frame.items()]
    return pyarrow.table([_of_series(own) for _, own in named], [_name_of(n) for n, _ in named])


def table_of_array(values: NDArray[Any], names: Sequence[str]) -> pyarrow.Table:
    """Return the columns of an array of (rows, columns), or the fields of a structured one."""
    columns = [values[field] for field in values.dtype.names or ()] or values.T
    return pyarrow.table([_of_values(column) for column in columns], list(names))


def table_of_records(rows: Sequence[Mapping[Any, Any]]) -> pyarrow.Table:
    """Return rows that are dictionaries, as a web service gets them. A row may lack a key."""
    names = dict.fromkeys(name for row in rows for name in row)
    columns = (np.fromiter((row.get(name) for row in rows), object) for name in names)
    return pyarrow.table(list(map(_of_values, columns)), list(map(_name_of, names)))


def array_of(given: Any) -> NDArray[Any]:
    """Return a copy of an array, a tensor or a list. A masked value becomes NaN."""
    if is_instance(given, "torch", "Tensor"):
        given = given.detach().cpu().to_dense()
        given = (given.float() if "bfloat" in str(given.dtype) else given).numpy()
    elif hasattr(given, "toarray"):
        given = given.toarray()
    elif np.ma.is_masked(given):
        given = given.astype(given.dtype if given.dtype.kind == "f" else object).filled(np.nan)
    is_text = isinstance(given, list | tuple) and any(isinstance(each, str) for each in given)
    values = np.array(given, object if is_text else None)
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def cells_of(table: pyarrow.Table, place: int) -> Sequence[str]:
    """Return one column as text, in which a missing value is blank."""
    return texts_of(table.column(place).combine_chunks())


def _name_of(name: object) -> str:
    return " ".join(map(str, name)).strip() if isinstance(name, tuple) else str(name)


def _of_series(series: Any) -> pyarrow.Array:
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biufm":
        return _of_values(array_of(series))
    if series.dtype == object:
        return _of_values(series.to_numpy())
    return pyarrow.array(np.where(series.isna(), "", series.astype(str)), pyarrow.large_string())


def _of_values(values: NDArray[Any]) -> pyarrow.Array:
    if values.dtype.kind in "biumM" or values.dtype == np.float64:
        return pyarrow.array(values, from_pandas=True)
    # A float32 is spelt with the fewest digits, so 0.1 stays 0.1.
    return pyarrow.array(list(map(_text, values)), pyarrow.large_string())


def _text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    text = text_of(value)
    return "" if text in _NO_VALUE and not isinstance(value, str) else text
