"""Images of any size, grey or colour, brought to the study's size and channels."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as vision

from secure_fed.data.image_files import ImageFiles
from secure_fed.data.image_folder import ImageFolder
from secure_fed.data.image_table import ImageTable
from secure_fed.data.labels import given_labels, no_labels
from secure_fed.data.npz_file import ImageArchive, Split
from secure_fed.data.patients import patient_numbers
from secure_fed.data.pixels import BYTE, PIXELS_AT_A_TIME, count_flat, windowed
from secure_fed.data.rows import UNLABELLED, Labels, Rows
from secure_fed.data.tables import RecordReader
from secure_fed.data.tally import Tally
from secure_fed.errors import CellError, InputError
from secure_fed.schema.data_keys import Data
from secure_fed.schema.spelling import listing, normalise

_LARGE = 2**24  # pixels; as floats, such an image is taken in parts
_FILES_AT_A_TIME = 64

log = logging.getLogger("secure_fed")


def read_archive(
    path: Path, data: Data, labels: Labels, split: Split, *, private: bool = False
) -> Iterator[Rows]:
    """An `.npz` file."""
    if data.patient:
        raise InputError(
            f"{path} has no patients; give a folder of images or a table of their paths, or "
            "remove data.patient"
        )
    archive = ImageArchive(path, split)
    ends, (count, _, height, width) = _scale_of(archive, data, private), archive.shape
    y = no_labels(data, count)
    if labels == "required" or (labels == "optional" and archive.has_labels):
        if data.task == "classification":
            y = _number_labels(archive, archive.labels(), data.classes, labels)
        else:
            y = given_labels(archive.label_array(), count, str(path), data, labels)
    size = max(1, PIXELS_AT_A_TIME // max(data.image_size**2, height * width))
    if private:  # a kernel may round by an image's place in its batch
        size = 1
    for stored, own in zip(archive.pieces(size), torch.split(y, size), strict=True):
        if stored.dtype.kind == "f" and np.isnan(stored).any():
            raise InputError(f"{archive.where} has pixels that are not numbers; fill them in")
        x = torch.from_numpy(np.array(windowed(stored, ends) if ends else stored, order="C"))
        yield Rows(conform(x, data), own, tally=Tally(len(x), flat=count_flat(x) if ends else 0))


def _scale_of(archive: ImageArchive, data: Data, private: bool) -> Sequence[float] | None:
    """Black and white, or None for bytes."""
    if archive.dtype == np.uint8:
        return None
    if data.window:
        return data.window
    if private:  # one row could change the guess, and so all the others
        raise InputError(
            f"{archive.where} is {archive.dtype}, whose scale would be fitted to the data, "
            "which DP does not allow; set data.window, or save the pixels as uint8"
        )
    if (guessed := archive.guess_scale()) is None:
        raise InputError(
            f"{archive.where} is on no usual scale; set data.window to the values that should be "
            "black and white, or scale pixels to 0..255 or 0..1"
        )
    return guessed


def read_folder(path: Path, data: Data, labels: Labels, split: Split) -> Iterator[Rows]:
    """Only a site's images must have patients. Others get them if all have one."""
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
    return _read_files(folder, data, y, folder.names, patients)


def _folder_labels(folder: ImageFolder, data: Data, labels: Labels) -> Tensor:
    if data.task != "classification":
        if labels == "required":
            raise InputError(
                f"{folder.root} is a folder, which has no labels for {data.task}; give a table "
                "of the images' paths and labels"
            )
        return no_labels(data, len(folder.names))
    known = {normalise(label): n for n, label in enumerate(data.classes)}
    texts = folder.labels(data.patient)
    y = torch.tensor([known.get(normalise(text), UNLABELLED) for text in texts])
    if labels == "ignored":
        y.fill_(UNLABELLED)
    # A target's folders may be anything, such as batches, unless some of them are classes.
    elif labels == "required" or y.max() > UNLABELLED:
        for row, text in enumerate(texts):
            if normalise(text) not in known and (text or labels == "required"):
                complaint = f"is in no folder of the classes {listing(data.classes)}"
                raise folder.error(row, f"{complaint}; move it, or extend data.classes")
    return y


def read_listed(path: Path, data: Data, labels: Labels) -> Iterator[Rows]:
    """The images that a table lists, with its labels, identifiers and patients."""
    if data.image is None or (not data.label_columns and labels == "required"):
        raise InputError(
            f"{path} does not match data.kind = 'images'; give an .npz file or a folder, or name "
            "the table's columns of paths and of labels in data.image and data.label"
        )
    reader = RecordReader(path, data, labels)
    for chunk in reader.chunks(data.image):
        files, found = ImageTable(reader.file, chunk, data.image), reader.records(chunk)
        yield from _read_files(files, data, found.y, found.names or files.names, found.patients)


def _read_files(
    files: ImageFiles, data: Data, y: Tensor, names: Sequence[str], patients: Tensor | None
) -> Iterator[Rows]:
    for start in range(0, len(y), _FILES_AT_A_TIME):
        part, images, flat = slice(start, start + _FILES_AT_A_TIME), [], 0
        for row in range(len(y))[part]:
            pixels = files.pixels(row)
            with files.blaming(row):
                x = pixels.as_bytes(data.window)[None]
            flat += pixels.scale != BYTE and count_flat(x)
            images.append(conform(x, data))
        own, tally = None if patients is None else patients[part], Tally(len(images), flat=flat)
        yield Rows(torch.cat(images), y[part], tuple(names[part]), own, tally)


def conform(images: Tensor, data: Data) -> Tensor:
    """(N, C, H, W) from 0 to 255, as uint8 of the study's size and channels."""
    is_large = images[0, 0].numel() > _LARGE
    if images.shape[1] > data.channels:
        strips = images.chunk(16 if is_large else 1, 2)
        images = torch.cat([vision.rgb_to_grayscale(strip) for strip in strips], 2)
    # Resized as floats: the kernels for uint8 round differently from one processor to the next.
    size, parts = [data.image_size] * 2, images.chunk(3 if is_large else 1, 1)
    resized = torch.cat([vision.resize(part.float(), size, antialias=True) for part in parts], 1)
    return resized.round().clamp(0, 255).byte().expand(-1, data.channels, -1, -1).contiguous()


def _number_labels(
    archive: ImageArchive, texts: list[str], classes: Sequence[str], labels: Labels
) -> Tensor:
    known = {normalise(label): code for code, label in enumerate(classes)}
    if labels == "optional":
        known = {"-1": UNLABELLED, "nan": UNLABELLED, "": UNLABELLED} | known
    codes = {}
    for text in dict.fromkeys(texts):
        if normalise(text) not in known:
            raise CellError(
                f"{archive.path}: {archive.label_name}[{texts.index(text)}] is \0, not "
                f"one of the classes {listing(classes)}; correct it, or extend data.classes",
                f"{text!r:.60}",
            )
        codes[text] = known[normalise(text)]
    return torch.tensor([codes[text] for text in texts])
