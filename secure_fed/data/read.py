"""Read a data file of whichever kind."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from secure_fed.data.images import read_folder, read_images
from secure_fed.data.npz_file import Split
from secure_fed.data.rows import Rows
from secure_fed.data.tables import Labels, read_table
from secure_fed.errors import InputError
from secure_fed.study.settings import Data


def kind_of(path: Path) -> Literal["table", "images"]:
    if not path.exists():
        raise InputError(f"{path} does not exist; check the path")
    if path.suffix.lower() == ".npz" or path.is_dir():
        return "images"
    if path.suffix.lower() in (".xls", ".ods", ".npy", ".zip", ".tar", ".gz", ".jpg", ".png"):
        raise InputError(
            f"{path} is not a kind of data that can be read; give a CSV, .xlsx, .parquet or .npz "
            "file, or a folder of images"
        )
    return "table"


def stream(path: Path, data: Data, labels: Labels, split: Split) -> Iterator[Rows]:
    """The file's rows in order, a piece at a time. `split` picks the part of a two-part `.npz`."""
    if kind_of(path) != data.kind:
        wanted = "a table" if data.kind == "table" else "an .npz file or a folder of images"
        raise InputError(f"{path} does not match data.kind = {data.kind!r}; give {wanted}")
    try:
        if data.kind == "table":
            yield from read_table(path, data, labels)
        elif path.is_dir():
            yield from read_folder(path, data, labels)
        else:
            yield from read_images(path, data, labels, split)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; make the file readable") from None


def read(path: Path, data: Data, labels: Labels, split: Split = "train") -> Rows:
    return Rows.join(stream(path, data, labels, split))
