"""Estimate a file's number of rows, for the progress display."""

from functools import partial
from pathlib import Path

from secure_fed.data.array_file import ArrayArchive
from secure_fed.data.image_folder import ImageFolder
from secure_fed.data.npz_file import ImageArchive
from secure_fed.data.read import kind_of
from secure_fed.data.table_file import TableFile
from secure_fed.study.keys.data_keys import Data


def rows_in(path: Path, data: Data) -> int | None:
    """Return about how many rows `predict` will read, or None if counting them is too slow."""
    if data.reader:
        return None
    if data.shape:
        return ArrayArchive(path, "test").shape[0] if path.suffix.lower() == ".npz" else None
    if kind_of(path) == "images":
        if path.is_dir():
            return len(ImageFolder(path, "test", data.classes, labelled=False).names)
        return ImageArchive(path, "test").shape[0]
    table = TableFile.of(path, data)
    if table.separator and not data.text:  # a text may have several lines
        with path.open("rb") as file:
            return sum(piece.count(b"\n") for piece in iter(partial(file.read, 2**20), b""))
    if path.suffix.lower().startswith(".xls"):
        return None
    column = data.image or data.text or next(iter(data.columns))
    return sum(len(chunk.lines) for chunk in table.chunks([column]))
