"""Settle how each site's file is written: its separator, its header's line and its decimal mark."""

from collections.abc import Sequence
from typing import Literal

from pydantic import ValidationError

from secure_fed.app.drafting.profile import Profile
from secure_fed.data import cells
from secure_fed.data.table_file import TableFile
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import FileLayout

_ADVICE = {
    "separator": "one character, such as ; or the word tab",
    "header_line": "a line's number, from 1 to 10000",
    "decimal": "a point or a comma",
}


def given_layout(separator: str | None, header_line: int | None, decimal: str | None) -> FileLayout:
    """Return the layout that the user's options state for all of the files."""
    keys = {"separator": "\t" if separator in ("tab", "\\t") else separator}
    try:
        return FileLayout.model_validate(keys | {"header_line": header_line, "decimal": decimal})
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        raise InputError(f"--{key.replace('_', '-')} is not valid; give {_ADVICE[key]}") from None


def settle_layouts(sites: Sequence[TableFile], numbers: Sequence[Profile]) -> list[FileLayout]:
    """Return how each file differs from a plain CSV file. `numbers` are the numeric columns."""
    return [
        FileLayout(
            separator=None if file.separator == "," else file.separator,
            header_line=file.header_line if file.header_line > 1 else None,
            decimal=_decimal_mark(file, place, numbers) if file.separator else None,
        )
        for place, file in enumerate(sites)
    ]


def _decimal_mark(
    file: TableFile, place: int, numbers: Sequence[Profile]
) -> Literal[".", ","] | None:
    if file.reading.layout.decimal:
        return file.reading.layout.decimal
    shown = {
        mark
        for mark in ".,"
        if any(cells.shows_decimal_mark(mark, column.by_file[place].texts) for column in numbers)
    }
    for column in () if shown else numbers:
        doubtful = next(filter(cells.is_ambiguous, column.by_file[place]), "")
        is_settled = any(cells.shows_decimal_mark(".", own) for own in column.by_file)
        if "," in doubtful or (doubtful and file.separator == ";" and not is_settled):
            raise InputError(
                f"{file.path}, column {column.name!r}: {doubtful!r:.60} may hold a decimal mark or "
                "a thousands separator; if it is a decimal mark, give --decimal with it, and "
                "otherwise save the numbers with no thousands separator"
            )
    return "," if shown == {","} else None


def describe(file: TableFile, layout: FileLayout) -> list[str]:
    """Return a remark on the file's layout, or none if it is a plain CSV file."""
    parts = [
        f"{layout.separator!r} between its cells" * bool(layout.separator),
        f"its header on line {layout.header_line}" * bool(layout.header_line),
        f"{layout.decimal!r} as its decimal mark" * bool(layout.decimal),
    ]
    said = ", and ".join(filter(None, parts))
    return [f"{file.path.name!r} is read with {said}"] if said else []
