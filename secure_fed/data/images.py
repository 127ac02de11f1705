"""Read images of any size, grey or colour, and bring them to the study's size and channels."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as vision

from secure_fed.data.image_files import ImageFiles
from secure_fed.data.image_folder import ImageFolder
from secure_fed.data.image_table import ImageTable
from secure_fed.data.labels import given_labels
from secure_fed.data.masks import archive_masks
from secure_fed.data.npz_file import Archive, ImageArchive, Split
from secure_fed.data.patients import patient_numbers
from secure_fed.data.pixels import PIXELS_AT_A_TIME, ImageError
from secure_fed.data.read_counts import ReadCounts
from secure_fed.data.rows import Labels, Rows
from secure_fed.data.shading import Shading, is_deep
from secure_fed.data.tables import RecordReader, Records
from secure_fed.errors import CellError, InputError
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.spelling import category_key, host_of, is_catch_all, listing, normalise
from secure_fed.tasks import task_of
from secure_fed.tasks.base import UNLABELLED

_LARGE = 2**24  # pixels; as floats, such an image is taken in parts
_FILES_AT_A_TIME = 64
_NO_LABEL = ("-1", "nan", "")

log = logging.getLogger("secure_fed")


def read_archive(
    path: Path, data: Data, labels: Labels, split: Split, *, private: bool = False
) -> Iterator[Rows]:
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
    for stored, own in zip(archive.pieces(size), torch.split(y, size), strict=True):
        try:
            x = shading.arrays(stored)
        except ImageError as error:
            raise InputError(f"{archive.where} {error}") from None
        yield Rows(conform(x, data), own, tally=ReadCounts(len(x), flat=shading.take_flat()))
    shading.finish()


def archive_labels(archive: Archive, data: Data, labels: Labels) -> Tensor:
    """Return the labels of an `.npz` file, laid out as `Rows.y`."""
    task, count = task_of(data), archive.shape[0]
    if labels == "ignored" or (labels == "optional" and not archive.has_labels):
        return task.no_labels(count)
    if task.has_classes:
        return _number_labels(archive, archive.labels(), data.classes, labels)
    return given_labels(archive.label_array(), count, str(archive.path), data, labels)


def read_folder(path: Path, data: Data, labels: Labels, split: Split) -> Iterator[Rows]:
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


def _folder_labels(folder: ImageFolder, data: Data, labels: Labels) -> Tensor:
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
    y = torch.tensor(list(map(class_finder(data.classes), texts)))
    for row in (y == UNLABELLED).nonzero()[:, 0].tolist():
        if texts[row] or labels == "required":
            complaint = f"is in no folder of the classes {listing(data.classes)}"
            raise folder.error(row, f"{complaint}; move it, or extend data.classes")
    return y


def read_listed(path: Path, data: Data, labels: Labels) -> Iterator[Rows]:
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


def _read_files(files: ImageFiles, data: Data, shading: Shading, found: Records) -> Iterator[Rows]:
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
        yield Rows(torch.cat(images), y[part], tuple(names[part]), own, tally)


def conform(images: Tensor, data: Data) -> Tensor:
    """Convert (N, C, H, W) images from 0 to 255 into uint8 of the study's size and channels."""
    is_large = images[0, 0].numel() > _LARGE
    if images.shape[1] > data.channels:
        strips = images.chunk(16 if is_large else 1, 2)
        images = torch.cat([vision.rgb_to_grayscale(strip) for strip in strips], 2)
    # Resized as floats: the kernels for uint8 round differently from one processor to the next.
    size, parts = [data.image_size] * 2, images.chunk(3 if is_large else 1, 1)
    resized = torch.cat([vision.resize(part.float(), size, antialias=True) for part in parts], 1)
    return resized.round().clamp(0, 255).byte().expand(-1, data.channels, -1, -1).contiguous()


def class_finder(classes: Sequence[str], *, by_name: bool = False) -> Callable[[str], int]:
    """Return a function that gives a name's index among the classes, or else `UNLABELLED`.

    `01` and `1` are one class, unless the study lists both. A class that stands for all others
    takes any name that is not listed, unless `by_name` is set.
    """
    names = list(map(host_of, classes))
    places = dict.fromkeys(_NO_LABEL, UNLABELLED)
    places |= {key(name): n for key in (normalise, category_key) for n, name in enumerate(names)}
    rest = (n for n, name in enumerate(classes) if is_catch_all(name) and not by_name)
    other = next(rest, UNLABELLED)
    return lambda text: places.get(category_key(text), places.get(normalise(text), other))


def _number_labels(
    archive: Archive, texts: list[str], classes: Sequence[str], labels: Labels
) -> Tensor:
    place_of, blanks = class_finder(classes), _NO_LABEL if labels == "optional" else ()
    codes = {text: place_of(text) for text in dict.fromkeys(texts)}
    for text, code in codes.items():
        if code == UNLABELLED and normalise(text) not in blanks:
            raise CellError(
                f"{archive.path}: {archive.label_name}[{texts.index(text)}] is \0, not "
                f"one of the classes {listing(classes)}; correct it, or extend data.classes",
                f"{text!r:.60}",
            )
    return torch.tensor([codes[text] for text in texts])
