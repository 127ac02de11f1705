"""Read a party's data from any kind of file, folder or Dataset."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from secure_fed import plugins
from secure_fed.data.arrays import read_arrays
from secure_fed.data.memory_file import MemoryFile
from secure_fed.data.npz_file import Split
from secure_fed.data.read_counts import ReadCounts
from secure_fed.data.rows import ArrayRows, Labels, Rows
from secure_fed.data.table_file import TableFile
from secure_fed.data.tables import read_table
from secure_fed.data.texts import read_texts
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import Data
from secure_fed.tasks import task_of

_R_FILES = (".rds", ".rda", ".rdata")
_OTHER_FILES = (".xlsb", ".ods", ".npy", ".zip", ".tar", ".gz", ".jpg", ".png", ".dcm", ".json")

log = logging.getLogger("secure_fed")


def kind_of(path: Path) -> Literal["table", "images"]:
    """Return a path's kind of data. Raise `InputError` if it is absent or of an unread format."""
    if not path.exists():
        raise InputError(f"{path} does not exist; check the path")
    if path.suffix.lower() == ".npz" or path.is_dir():
        return "images"
    if path.suffix.lower() in _R_FILES:
        raise InputError(f"{path} is an R file; save its table from R with write.csv")
    if path.suffix.lower() in _OTHER_FILES:
        raise InputError(
            f"{path} is not a kind of data that can be read; give a CSV, Excel, .parquet, SPSS, "
            "Stata, SAS or .npz file, or a folder of images"
        )
    return "table"


def stream(
    source: Path | str,
    data: Data,
    labels: Labels,
    split: Split,
    *,
    private: bool = False,
    warns: bool = True,
) -> Iterator[ArrayRows]:
    """Yield the rows in order, a piece at a time, and then log any signs of a misreading.

    Args:
        source: A file or folder, or the name of a Dataset.
        data: The study's `[data]` section.
        labels: Whether labels are required, optional or ignored.
        split: The part to read, if the file has two. Training rows with required labels must name
            their patients, if the study has patients. Other labelled rows may name them.
        private: Whether, as DP requires, no row's values or inclusion may depend on another row.
        warns: Whether to log those signs. A second reading of the same data need not.

    Raises:
        InputError: If the data cannot be read, or does not match the study.
    """
    is_site = (labels, split) == ("required", "train")
    pieces = _pieces(source, data, labels, split, private)
    yield from _checked(pieces, source, data, refuses=is_site, warns=warns)


def read_again(file: TableFile, data: Data) -> ArrayRows:
    """Return what `read` gives for a site's table, from the file that `init` has open."""
    pieces = read_table(file, data, "required")
    return Rows.join(_checked(pieces, file.path, data, refuses=True, warns=True))


def _checked(
    pieces: Iterator[ArrayRows], source: Path | str, data: Data, *, refuses: bool, warns: bool
) -> Iterator[ArrayRows]:
    tally = ReadCounts()
    for piece in pieces:
        tally += piece.tally or ReadCounts()
        yield piece
    for problem in tally.refusals() if refuses else ():
        raise InputError(f"{source}: {problem}")
    for warning in tally.misfits(scaled=data.scaled) if warns else ():
        log.warning("%s: %s", source if isinstance(source, Path) else "the Dataset", warning)


def _pieces(
    source: Path | str, data: Data, labels: Labels, split: Split, private: bool
) -> Iterator[ArrayRows]:
    is_site = (labels, split) == ("required", "train")
    if isinstance(source, str):
        if data.kind in ("table", "text"):
            raise InputError(
                "a Dataset gives tensors or images, not a table; give a DataFrame or (X, y), or "
                "change data.kind"
            )
    elif not data.reader or isinstance(source, MemoryFile):
        return _stream_file(source, data, labels, split, private)
    elif not source.exists():
        raise InputError(f"{source} does not exist; check the path")
    from secure_fed.data.datasets import Benchmark, read_dataset  # it imports torch

    if isinstance(source, str):
        where, dataset = "the Dataset", plugins.find(source, "dataset")
    else:
        where, dataset = str(source), plugins.find(data.reader or "", "data.reader")(source, split)
        if isinstance(dataset, Benchmark) and not private:
            dataset = dataset.usual_subset()
    return read_dataset(dataset, where, data, labels, is_site=is_site)


def _names_patients(path: Path, data: Data, labels: Labels) -> bool:
    """Return whether a file is a table that has both labels to score and their patients."""
    if labels == "ignored" or kind_of(path) != "table":
        return False
    file = TableFile.of(path, data)
    return all(name in file for name in (data.patient or "", *data.label_columns))


def _stream_file(
    path: Path, data: Data, labels: Labels, split: Split, private: bool
) -> Iterator[ArrayRows]:
    if data.shape:
        yield from read_arrays(path, data, labels, split)
        return
    kind = kind_of(path)
    if kind == "images" and data.kind in ("table", "text"):
        raise InputError(f"{path} does not match data.kind = {data.kind!r}; give a table")
    try:
        may_lack = data.patient and (labels, split) != ("required", "train") and not path.is_dir()
        if may_lack and not _names_patients(path, data, labels):
            data = data.model_copy(update={"patient": None})
        if data.kind == "table":
            yield from read_table(path, data, labels, private=private)
        elif data.kind == "text":
            yield from read_texts(path, data, labels)
        else:
            yield from _stream_images(path, data, labels, split, private)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; make the file readable") from None


def _stream_images(
    path: Path, data: Data, labels: Labels, split: Split, private: bool
) -> Iterator[ArrayRows]:
    from secure_fed.data import images, masked_images  # they import torch, to resize

    is_listed = kind_of(path) == "table"
    if task_of(data).has_masks and (path.is_dir() or is_listed):
        return masked_images.read_mask_folder(path, data, labels, split)
    if is_listed:
        return images.read_listed(path, data, labels)
    if path.is_dir():
        return images.read_folder(path, data, labels, split)
    return images.read_archive(path, data, labels, split, private=private)


def read(
    source: Path | str, data: Data, labels: Labels, split: Split = "train", *, private: bool = False
) -> ArrayRows:
    """Return all the rows at once. The arguments and errors are those of `stream`."""
    return Rows.join(stream(source, data, labels, split, private=private))
