"""Read images of any size, grey or colour, and bring them to the study's size and channels."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.archive_labels import archive_labels, class_finder
from secure_fed.data.image_files import ImageFiles
from secure_fed.data.image_folder import ImageFolder
from secure_fed.data.image_table import ImageTable
from secure_fed.data.masks import StoredMask, check_mask_size, masks_in
from secure_fed.data.npz_file import ImageArchive, Split
from secure_fed.data.patients import patient_numbers
from secure_fed.data.pixels import PIXELS_AT_A_TIME, ImageError
from secure_fed.data.read_counts import ReadCounts
from secure_fed.data.resizing import conform, resized_mask
from secure_fed.data.rows import ArrayRows, Labels, Rows, in_pieces
from secure_fed.data.shading import Shading, is_deep
from secure_fed.data.tables import RecordReader, Records
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.spelling import listing
from secure_fed.tasks import task_of
from secure_fed.tasks.base import UNLABELLED

_FILES_AT_A_TIME = 64

log = logging.getLogger("secure_fed")


def read_archive(
    path: Path, data: Data, labels: Labels, split: Split, *, private: bool = False
) -> Iterator[ArrayRows]:
    """Yield the images of an `.npz` file. With `private`, each is resized by itself."""
    if data.patient:
        raise InputError(
            f"{path} has no patients; give a folder of images or a table of their paths, or "
            "remove data.patient"
        )
    archive = ImageArchive(path, split)
    if (rules := data.pixel_rules) and not data.window and is_deep(archive.dtype):
        low, high = archive.extremes()
        window = next((w for w in rules.array_windows if w[0] <= low and high <= w[1]), None)
        data = data.model_copy(update={"window": window})
    shading, (_, _, height, width) = Shading(data, archive.where), archive.shape
    y = (archive_masks if task_of(data).has_masks else archive_labels)(archive, data, labels)
    size = max(1, PIXELS_AT_A_TIME // max(data.image_size**2, height * width))
    if private:  # a kernel may round by an image's place in its batch
        size = 1
    for stored, own in zip(archive.pieces(size), in_pieces(y, size), strict=True):
        try:
            x = shading.arrays(stored)
        except ImageError as error:
            raise InputError(f"{archive.where} {error}") from None
        yield Rows(conform(x, data), own, tally=ReadCounts(len(x), flat=shading.take_flat()))
    shading.finish()


def read_folder(path: Path, data: Data, labels: Labels, split: Split) -> Iterator[ArrayRows]:
    """Yield a folder's images. Patients are required for training, and otherwise optional."""
    folder = ImageFolder(path, split, data.classes, labelled=labels == "required")
    if folder.skipped:
        log.warning("%s: %d files are not images, and are left out", path, folder.skipped)
    patients = None
    if data.patient and (labels, split) == ("required", "train"):
        complaint = f"is in no patient's folder at level {data.patient}; move it into one"
        ids = folder.patients(data.patient)
        patients = patient_numbers(ids, lambda row: folder.error(row, complaint))
    elif data.patient and labels != "ignored":
        with suppress(InputError):
            patients = patient_numbers(folder.patients(data.patient), lambda _: InputError())
    y = _folder_labels(folder, data, labels)
    shading = Shading(data, path)
    yield from _read_files(folder, data, shading, Records({}, y, (), patients))
    shading.finish()


def _folder_labels(folder: ImageFolder, data: Data, labels: Labels) -> NDArray[Any]:
    if not task_of(data).has_classes:
        if labels == "required":
            raise InputError(
                f"{folder.root} is a folder, which has no labels for {data.task}; give a table "
                "of the images' paths and labels"
            )
        return task_of(data).no_labels(len(folder.names))
    texts = folder.labels(data.patient)
    # A target's folders may be anything, such as batches, unless some of them are classes.
    has_classes = max(map(class_finder(data.classes, by_name=True), set(texts))) > UNLABELLED
    if labels == "ignored" or (labels == "optional" and not has_classes):
        return task_of(data).no_labels(len(texts))
    y = np.array(list(map(class_finder(data.classes), texts)), np.int64)
    for row in np.flatnonzero(y == UNLABELLED).tolist():
        if texts[row] or labels == "required":
            complaint = f"is in no folder of the classes {listing(data.classes)}"
            raise folder.error(row, f"{complaint}; move it, or extend data.classes")
    return y


def read_listed(path: Path, data: Data, labels: Labels) -> Iterator[ArrayRows]:
    """Yield the images that a table lists, with its labels, identifiers and patients."""
    if data.image is None or (not data.label_columns and labels == "required"):
        raise InputError(
            f"{path} does not match data.kind = 'images'; give an .npz file or a folder, or name "
            "the table's columns of paths and of labels in data.image and data.label"
        )
    reader, shading = RecordReader(path, data, labels), Shading(data, path)
    for chunk in reader.chunks(data.image):
        files = ImageTable(reader.file, chunk, data.image)
        yield from _read_files(files, data, shading, reader.records(chunk))
    shading.finish()


def _read_files(
    files: ImageFiles, data: Data, shading: Shading, found: Records
) -> Iterator[ArrayRows]:
    y, names = found.y, found.names or files.names
    for start in range(0, len(y), _FILES_AT_A_TIME):
        part, images = slice(start, start + _FILES_AT_A_TIME), []
        for row in range(len(y))[part]:
            pixels = files.pixels(row, rescale_is_unit=shading.rules.rescale_is_unit)
            with files.blaming(row):
                images.append(conform(shading.picture(pixels), data))
        own = None if found.patients is None else found.patients[part]
        unlabelled = 0 if start else found.unlabelled
        tally = ReadCounts(len(images), flat=shading.take_flat(), unlabelled=unlabelled)
        yield Rows(np.concatenate(images), y[part], tuple(names[part]), own, tally)


def given_mask(
    given: Any, size: tuple[int, ...], at: str, data: Data, labels: Labels
) -> NDArray[Any]:
    """Return the mask of an array's or a Dataset's image as `Rows.y`, for that one row."""
    if labels == "ignored" or (given is None and labels == "optional"):
        return task_of(data).no_labels(1)
    if given is None:
        raise InputError(f"{at} is missing; give each image with its mask, as (image, mask)")
    try:
        check_mask_size(mask := StoredMask.of(given), size)
        return resized_mask(mask.classes(data), data.image_size)[None]
    except ImageError as error:
        raise InputError(f"{at} {error}") from None


def archive_masks(archive: ImageArchive, data: Data, labels: Labels) -> NDArray[Any]:
    """Return an `.npz` file's masks as `Rows.y`."""
    if labels == "ignored" or (labels == "optional" and not archive.has_labels):
        return task_of(data).no_labels(archive.shape[0])
    where, size = f"{archive.path}: {archive.label_name}", archive.shape[2:]
    masks = enumerate(masks_in(archive))
    return np.concatenate(
        [given_mask(mask, size, f"{where}[{n}]", data, labels) for n, mask in masks]
    )
