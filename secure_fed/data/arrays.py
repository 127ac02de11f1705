"""Read windows of signals, or embeddings, from an `.npz` file, with their labels and patients."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.archive_labels import archive_labels
from secure_fed.data.array_file import ArrayArchive
from secure_fed.data.npz_file import Split
from secure_fed.data.patients import NO_PATIENT, patient_numbers
from secure_fed.data.rows import ArrayRows, Labels, Rows
from secure_fed.data.signals import prepared
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import Data


def read_arrays(path: Path, data: Data, labels: Labels, split: Split) -> Iterator[ArrayRows]:
    """Yield the file's rows. Patients are required for training, and otherwise optional."""
    if not path.exists():
        raise InputError(f"{path} does not exist; check the path")
    if path.suffix.lower() != ".npz" or path.is_dir():
        raise InputError(
            f"{path} does not match data.kind = '{data.kind}'; give an .npz file, or set "
            "data.reader"
        )
    try:
        yield from _rows(ArrayArchive(path, split, data.label), data, labels, split)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; make the file readable") from None


def patients_in(archive: ArrayArchive, name: str) -> NDArray[np.int64]:
    """Return a number for each row's patient, from the array of this name."""
    if (member := archive.find(name)) is None:
        raise InputError(
            f"{archive.path} has no array {name!r}; save each row's patient under that name"
        )
    return patient_numbers(
        archive.texts(member),
        lambda row: InputError(f"{archive.path}: {member}[{row}] {NO_PATIENT}"),
    )


def _rows(archive: ArrayArchive, data: Data, labels: Labels, split: Split) -> Iterator[ArrayRows]:
    y, patients, start = archive_labels(archive, data, labels), None, 0
    is_site = (labels, split) == ("required", "train")
    if data.patient and labels != "ignored" and (is_site or archive.find(data.patient)):
        patients = patients_in(archive, data.patient)
    member = archive.find(data.id) if data.id else None
    names = archive.texts(member) if member else []

    def at(first: int, row: int) -> str:
        return f"{archive.where}[{first + row}]"

    for stored in archive.pieces():
        x, tally = prepared(stored, data, partial(at, start))
        part, start = slice(start, start + len(x)), start + len(x)
        own = None if patients is None else patients[part]
        yield Rows(x, y[part], tuple(names[part]), own, tally)
