"""Read the images of a `MaskFolder` with their masks, at the study's size."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.mask_folder import MaskFolder
from secure_fed.data.masks import check_mask_size
from secure_fed.data.npz_file import Split
from secure_fed.data.read_counts import ReadCounts
from secure_fed.data.resizing import conform, resized_mask
from secure_fed.data.rows import ArrayRows, Labels, Rows
from secure_fed.data.shading import Shading
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import Data
from secure_fed.tasks import task_of

_FILES_AT_A_TIME = 8

log = logging.getLogger("secure_fed")


@dataclass(frozen=True)
class MaskedImage:
    """One image at the study's size, with its own height and width, and any mask at that size."""

    x: NDArray[Any]
    size: tuple[int, ...]
    mask: NDArray[Any] | None
    tally: ReadCounts


def masked_images(folder: MaskFolder, data: Data) -> Iterator[MaskedImage]:
    """Yield the folder's images in order."""
    shading = Shading(data, folder.images.root)
    for row, name in enumerate(folder.masks):
        pixels, mask = folder.images.pixels(row), None
        with folder.images.blaming(row):
            x = conform(shading.picture(pixels), data)
        if name:
            with folder.opened(row) as stored:
                check_mask_size(stored, pixels.values.shape[1:])
                mask = stored.classes(data)
        yield MaskedImage(x, pixels.values.shape[1:], mask, ReadCounts(1, flat=shading.take_flat()))
    shading.finish()


def patients_in(
    folder: MaskFolder, data: Data, labels: Labels, split: Split
) -> NDArray[Any] | None:
    """Return the images' patients, which are required for training, and otherwise optional."""
    if data.patient and (labels, split) == ("required", "train"):
        return folder.patients(data.patient)
    if data.patient and labels != "ignored":
        with suppress(InputError):
            return folder.patients(data.patient)
    return None


def read_mask_folder(path: Path, data: Data, labels: Labels, split: Split) -> Iterator[ArrayRows]:
    """Yield a folder's images with their masks, both at the study's size."""
    folder, blank = MaskFolder(path, split, labels), task_of(data).no_labels(1)[0]
    if folder.images.skipped:
        log.warning("%s: %d files are not images, and are left out", path, folder.images.skipped)
    if folder.strays:
        log.warning("%s: %d masks have no image, and are left out", path, folder.strays)
    patients, start = patients_in(folder, data, labels, split), 0
    resized = (
        (
            each.x,
            blank if each.mask is None else resized_mask(each.mask, data.image_size),
            each.tally,
        )
        for each in masked_images(folder, data)
    )
    while piece := list(islice(resized, _FILES_AT_A_TIME)):
        x, y, counts = zip(*piece, strict=True)
        part = slice(start, start := start + len(piece))
        names, own = tuple(folder.images.names[part]), None if patients is None else patients[part]
        yield Rows(np.concatenate(x), np.stack(y), names, own, sum(counts, ReadCounts()))
