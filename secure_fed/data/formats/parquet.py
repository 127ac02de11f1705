"""Read Parquet files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from pyarrow import types

from secure_fed.data import cells
from secure_fed.data.formats.coded import CodedCells
from secure_fed.data.formats.columnar import Columnar
from secure_fed.data.formats.source import CELLS_AT_A_TIME, Block, refuse_expansion, text_of
from secure_fed.errors import InputError

_HARMLESS = 2**28  # bytes, unpacked
_BYTES_OF_A_CELL = 8  # at the least, once it is read
_DICTIONARIES = {"PLAIN_DICTIONARY", "RLE_DICTIONARY"}
_DELTA_ROWS = 64  # rows in a batch of delta-encoded text, each of which may be a whole page long
_OFTEN_REPEATED = types.is_integer, types.is_float32, types.is_float64, types.is_boolean


class Parquet(Columnar):
    """A Parquet file. Only the columns that are asked for are unpacked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            self._fields, self._metadata = list(file.schema_arrow), file.metadata
            self._leaves = {column.path: n for n, column in enumerate(file.schema)}
        names = [field.name for field in self._fields]
        super().__init__(path, ["" if n.startswith("__index_level_") else n.strip() for n in names])

    @contextmanager
    def _open(self, **options: Any) -> Iterator[Any]:
        with self.path.open("rb") as stored:
            try:
                with pyarrow.parquet.ParquetFile(stored, **options) as file:
                    yield file
            except InputError:
                raise
            except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
                raise InputError(
                    f"{self.path} is no readable Parquet file ({type(error).__name__}); "
                    "save it again"
                ) from None

    def is_single_precision(self, place: int) -> bool:
        return bool(types.is_float32(self._fields[place].type))

    def _all_rows(self, places: Sequence[int]) -> Iterator[Block]:
        fields = [self._fields[place] for place in places]
        flat = [field.name for field in fields if not types.is_nested(field.type)]
        coded, size = self._how_to_read(flat)
        with self._open(read_dictionary=coded) as file:
            start = 1
            for batch in file.iter_batches(size, columns=flat, use_threads=False):
                refuse_expansion(self.path, batch.nbytes, _HARMLESS // 16, 100)
                nested = [cells.NESTED] * len(batch)
                columns = [texts_of(batch[f.name]) if f.name in flat else nested for f in fields]
                yield range(start, start + len(batch)), columns
                start += len(batch)

    def _how_to_read(self, names: Sequence[str]) -> tuple[list[str], int]:
        """Return the columns to keep as dictionaries, and a batch size, that bound the memory."""
        groups = [self._metadata.row_group(n) for n in range(self._metadata.num_row_groups)]
        rows, unpacked = sum(group.num_rows for group in groups), 0
        coded, size = [], max(1, CELLS_AT_A_TIME // max(1, len(names)))
        for name in filter(self._leaves.__contains__, names):
            column = self._metadata.schema.column(self._leaves[name])
            parts = [group.column(self._leaves[name]) for group in groups]
            stored = sum(part.total_uncompressed_size for part in parts)
            unpacked += max(stored, rows * max(_BYTES_OF_A_CELL, column.length))
            encodings = {encoding for part in parts for encoding in part.encodings}
            if "DELTA_BYTE_ARRAY" in encodings:
                size = min(size, _DELTA_ROWS)
            elif column.physical_type == "BYTE_ARRAY" and encodings & _DICTIONARIES:
                coded.append(name)
        refuse_expansion(self.path, max(unpacked, rows), _HARMLESS, 500)
        return coded, size


def texts_of(array: Any) -> Sequence[str]:
    """Return an Arrow array's values as a CSV file would spell them."""
    if len(array) and any(is_a(array.type) for is_a in _OFTEN_REPEATED):
        coded = array.dictionary_encode(null_encoding="encode")
        texts = CodedCells.of(_spelt(coded.dictionary))
        indices = np.frombuffer(coded.indices.buffers()[1], np.int32, len(array))
        return CodedCells(texts.distinct, texts.places[indices])
    return _spelt(array)


def _spelt(array: Any) -> Sequence[str]:
    if types.is_dictionary(array.type):
        used = array.indices.unique().drop_null()
        words = dict(zip(used.to_pylist(), texts_of(array.dictionary.take(used)), strict=True))
        return [words.get(code, "") for code in array.indices.to_pylist()]
    if types.is_float16(array.type):
        return list(map(str, array.fill_null(np.float16("nan")).to_numpy()))
    if types.is_float32(array.type):  # 0.1, and not 0.10000000149011612
        array = array.cast(pyarrow.string())
    elif types.is_timestamp(array.type):
        array = array.cast(pyarrow.timestamp("us", array.type.tz), safe=False)
    elif types.is_duration(array.type):
        array = array.cast(pyarrow.duration("us"), safe=False)
    elif types.is_time64(array.type):
        array = array.cast(pyarrow.time64("us"), safe=False)
    elif types.is_decimal(array.type):  # 0.0000001, and not 1E-7
        return ["" if value is None else f"{value:f}" for value in array.to_pylist()]
    # Impala and older Spark store text as bytes. Other bytes, such as hashes, stay distinct.
    values = array.to_pylist()
    return [
        v.decode(errors="backslashreplace") if isinstance(v, bytes) else text_of(v) for v in values
    ]
