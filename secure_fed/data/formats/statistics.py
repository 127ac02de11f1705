"""Read SPSS, Stata and SAS files."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyreadstat

from secure_fed.data.formats.columnar import Columnar
from secure_fed.data.formats.display_formats import shown_as
from secure_fed.data.formats.source import CELLS_AT_A_TIME, Block, Reading, text_of
from secure_fed.errors import InputError
from secure_fed.study.keys.spelling import normalise

_READERS: dict[str, tuple[str, Any]] = {
    ".sav": ("SPSS", pyreadstat.read_sav),
    ".zsav": ("SPSS", pyreadstat.read_sav),
    ".por": ("SPSS", pyreadstat.read_por),
    ".dta": ("Stata", pyreadstat.read_dta),
    ".sas7bdat": ("SAS", pyreadstat.read_sas7bdat),
    ".xpt": ("SAS", pyreadstat.read_xport),
}
_XPORT_RECORD = 80  # bytes
_DAMAGE = (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, OverflowError)


class StatisticsFile(Columnar):
    """An SPSS, Stata or SAS file with its value labels. Declared missing values come out empty."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, suffix = path, path.suffix.lower()
        self._program, self._reader = _READERS[suffix]
        self._options: dict[str, Any] = {"disable_datetime_conversion": not reading.as_stored}
        is_old_stata = suffix == ".dta" and not reading.as_stored and _is_before_stata_14(path)
        if suffix == ".xpt" or is_old_stata:  # the other formats state their own encoding
            self._options["encoding"] = reading.encoding
        if suffix == ".xpt" and path.stat().st_size % _XPORT_RECORD:  # it stores no row count
            raise InputError(f"{path} is cut short, or is not a SAS transport file; copy it again")
        _, about = self._read(self._reader, path, metadataonly=True, **self._options)
        self._rows: int | None = about.number_rows
        self._types: dict[str, str] = about.readstat_variable_types
        self._labels: dict[str, dict[Any, Any]] = about.variable_value_labels
        formats = {} if reading.as_stored else about.original_variable_types
        self._shown: dict[str, Callable[[float], str] | None] = {
            name: shown_as(self._program, format_ or "") for name, format_ in formats.items()
        }
        if suffix == ".sas7bdat" and (catalog := _catalog_of(path)):
            words = self._read(pyreadstat.read_sas7bcat, catalog)[1].value_labels
            self._labels = {name: words.get(f, {}) for name, f in about.variable_to_label.items()}
        super().__init__(path, [name or "" for name in about.column_names])

    def _read(self, reader: Any, path: Path, **options: Any) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):
                return reader(str(path), output_format="dict", **options)
        except (*_DAMAGE, LookupError, TypeError, MemoryError) as error:
            is_text = re.search("encod|charac|byte seq", str(error))
            if (is_text or isinstance(error, UnicodeError)) and "encoding" in options:
                raise InputError(
                    f"{path} does not say how its text is encoded, and it is not "
                    f"{options['encoding']}; name the encoding, such as cp1252, in data.encoding "
                    "or sites.NAME.encoding (for init and predict, --encoding)"
                ) from None
            cause = error if isinstance(error, pyreadstat.ReadstatError) else type(error).__name__
            raise InputError(
                f"{path} is no readable {self._program} file ({cause}); save it again, or as CSV"
            ) from None

    def value_labels(self, place: int) -> Mapping[str, str]:
        labels = self._labels.get(self.header[place], {})
        return {normalise(text_of(code)): str(word) for code, word in labels.items() if word}

    def _all_rows(self, places: Sequence[int]) -> Iterator[Block]:
        names, done = [self.header[place] for place in places], 0
        size = max(1, 2 * CELLS_AT_A_TIME // len(names))  # each batch must skip those before it
        while True:
            part = {"usecols": names, "row_offset": done, "row_limit": size}
            found, _ = self._read(self._reader, self.path, **part, **self._options)
            columns = [self._texts(name, found.get(name, ())) for name in names]
            count = len(columns[0])
            if any(len(column) != count for column in columns):
                raise InputError(f"{self.path} is damaged; save it again, or as CSV")
            yield range(done + 1, done + count + 1), columns
            done += count
            if count < size or done == self._rows:
                break
        if done < (self._rows or 0):
            raise InputError(f"{self.path} ends at row {done} of {self._rows}; copy it again")

    def _texts(self, name: str, values: Sequence[Any]) -> Sequence[str]:
        single = self._types.get(name) == "float"  # Stata's usual type: 0.1 must stay 0.1
        shown = self._shown.get(name)

        def text(value: Any) -> str:
            if shown and isinstance(value, int | float):
                return shown(value)
            return str(np.float32(value)) if single and isinstance(value, float) else text_of(value)

        return ["" if value != value else text(value) for value in values]


def _is_before_stata_14(path: Path) -> bool:
    """Return whether the file predates Stata 14, and so holds text in its writer's code page."""
    with path.open("rb") as file:
        return re.match(rb"<stata_dta><header><release>1(1[89]|2)", file.read(40)) is None


def _catalog_of(path: Path) -> Path | None:
    """Return the catalog file in which SAS keeps this table's value labels, if there is one."""
    beside = path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")
    return next(filter(Path.is_file, beside), None)
