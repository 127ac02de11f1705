"""Images of any size, grey or colour, brought to the study's size and channels."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as vision

from secure_fed.data.image_folder import ImageFolder
from secure_fed.data.npz_file import ImageArchive, Split
from secure_fed.data.patients import patient_numbers
from secure_fed.data.rows import UNLABELLED, Labels, Rows
from secure_fed.errors import CellError, InputError
from secure_fed.schema.data_keys import Data
from secure_fed.schema.spelling import listing, normalise

_PIXELS_AT_A_TIME = 2**20
_FILES_AT_A_TIME = 64


def read_images(
    path: Path, data: Data, labels: Labels, split: Split, *, private: bool = False
) -> Iterator[Rows]:
    if data.patient:
        raise InputError(f"{path} has no patients; give a folder of images, or remove data.patient")
    archive = ImageArchive(path, split)
    if private:
        archive.require_bytes()
    images = archive.images()
    y = torch.full((len(images),), UNLABELLED)
    if labels == "required" or (labels == "optional" and archive.has_labels):
        y = _number_labels(archive, archive.labels(len(images)), data.classes, labels)
    size = max(1, _PIXELS_AT_A_TIME // max(data.image_size**2, images[0, 0].size))
    if private:  # a kernel may round by an image's place in its batch
        size = 1
    for start in range(0, len(images), size):
        part = slice(start, start + size)
        yield Rows(conform(torch.from_numpy(images[part].copy()), data), y[part])


def read_folder(path: Path, data: Data, labels: Labels, split: Split) -> Iterator[Rows]:
    folder, known = ImageFolder(path), {normalise(label): n for n, label in enumerate(data.classes)}
    folder.warn_of_skipped()
    patients = None
    if data.patient:
        ids = folder.take_patients(data.patient)
        if (labels, split) == ("required", "train"):
            complaint = f"is in no patient's folder at level {data.patient}; move it into one"
            patients = patient_numbers(ids, lambda row: folder.error(folder.names[row], complaint))
    y = torch.tensor([known.get(normalise(label), UNLABELLED) for label in folder.labels])
    if labels == "ignored":
        y.fill_(UNLABELLED)
    # A target's folders may be anything, such as batches, unless some of them are classes.
    elif labels == "required" or y.max() > UNLABELLED:
        for name, label in zip(folder.names, folder.labels, strict=True):
            if normalise(label) not in known and (label or labels == "required"):
                complaint = f"is in no folder of the classes {listing(data.classes)}"
                raise folder.error(name, f"{complaint}; move it, or extend data.classes")
    for start in range(0, len(y), _FILES_AT_A_TIME):
        names = folder.names[start : start + _FILES_AT_A_TIME]
        x = torch.cat([conform(folder.pixels(name)[None], data) for name in names])
        part = slice(start, start + len(names))
        yield Rows(x, y[part], tuple(names), None if patients is None else patients[part])


def conform(images: Tensor, data: Data) -> Tensor:
    if images.shape[1] > data.channels:
        images = vision.rgb_to_grayscale(images)
    # Resized as floats: the kernels for uint8 round differently from one processor to the next.
    resized: Tensor = vision.resize(images.float(), [data.image_size] * 2, antialias=True)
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
