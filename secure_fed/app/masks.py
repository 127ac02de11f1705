"""`predict` and `evaluate` for a model of masks. Both work at each image's own size."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageColor

from secure_fed.arrays import as_tensor
from secure_fed.data.mask_folder import MaskFolder
from secure_fed.data.masked_images import masked_images, patients_in
from secure_fed.data.masks import values_by_class
from secure_fed.data.npz_file import ImageArchive
from secure_fed.data.read import kind_of, stream
from secure_fed.data.read_counts import ReadCounts
from secure_fed.errors import InputError
from secure_fed.learning.model import Model
from secure_fed.learning.predictor import Predictor
from secure_fed.meter import meter
from secure_fed.plan.scores import Scores
from secure_fed.scores import overlap
from secure_fed.scores.sample import Sample, ScoreSheet
from secure_fed.storage import refuse_to_replace
from secure_fed.study.keys.data_keys import Data

_MOST_GREY = 2**16 - 1  # in a PNG


@torch.no_grad()
def mask_at(model: Predictor, x: NDArray[Any], size: tuple[int, ...]) -> NDArray[np.int8]:
    """Return one image's mask at this height and width, by resizing its logits class by class."""
    assert isinstance(model, Model)
    best, mask = torch.full(size, -torch.inf), torch.zeros(size, dtype=torch.int8)
    for number, plane in enumerate(model(as_tensor(x))[0]):
        resized = F.interpolate(plane[None, None], size, mode="bilinear")[0, 0]
        mask.masked_fill_(resized > best, number)
        best = best.maximum(resized)
    return mask.numpy()


def write_masks(model: Predictor, path: Path, data: Data, out: Path, *, force: bool) -> int:
    """Write a PNG mask for each image into the folder `out`, and return their number.

    No file appears there until every image has been read.
    """
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file, and this model writes masks; give --out a folder")
    if out.exists() and any(out.iterdir()):
        refuse_to_replace(out, force=force)
    is_folder = kind_of(path) == "images" and path.is_dir() and not data.reader
    folder = MaskFolder(path, "test", "ignored") if is_folder else None
    if folder and out.resolve().is_relative_to(folder.images.root.resolve()):
        raise InputError(
            f"{out} lies among the images; give --out a folder outside {folder.images.root}"
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=".secure-fed-", dir=out.parent) as scratch,
        meter("Predicting", "images", lambda: len(folder.masks) if folder else None) as advance,
    ):
        names: list[str] = []
        for name, x, size in _named(folder, data) if folder else _numbered(path, data):
            _picture(mask_at(model, x, size), data).save(Path(scratch, f"{len(names)}.png"))
            names.append(f"{name}.png")
            advance(1)
        for number, name in enumerate(names):
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, f"{number}.png").replace(out / name)
    return len(names)


def _named(folder: MaskFolder, data: Data) -> Iterator[tuple[str, NDArray[Any], tuple[int, ...]]]:
    for stem, each in zip(folder.stems(), masked_images(folder, data), strict=True):
        yield str(stem.relative_to(folder.images.part or ".")), each.x, each.size


def _numbered(path: Path, data: Data) -> Iterator[tuple[str, NDArray[Any], tuple[int, ...]]]:
    """Yield the images of an array or of a user's reader, which have only their positions."""
    images = (x for rows in stream(path, data, "ignored", "test") for x in rows.x[:, None])
    size = data.input_shape[1:]
    for number, x in enumerate(images):
        if not (number or data.reader):
            size = ImageArchive(path, "test").shape[2:]
        yield str(number), x, size


def _picture(mask: NDArray[np.int8], data: Data) -> Image.Image:
    """Return a mask in the values of the sites' own masks, if their background is 0.

    Otherwise a class has its number. Where the sites' masks had colours, it has a palette.
    """
    lists, numbers = values_by_class(data), list(range(len(data.classes)))
    colours = [next((v for v in own if isinstance(v, str)), None) for own in lists]
    greys = [[value for value in own if isinstance(value, int)] for own in lists]
    values = [(min if any(colours) else max)(own, default=0) for own in greys]
    most = 255 if any(colours) else _MOST_GREY
    if values[0] != 0 or len(set(values)) < len(values) or max(values) > most:
        values = numbers
    image = Image.fromarray(np.array(values, np.uint16 if max(values) > 255 else np.uint8)[mask])
    if any(colours):
        palette = np.zeros((256, 3), np.uint8)
        for value, colour, own in list(zip(values, colours, greys, strict=True))[1:]:
            palette[value] = ImageColor.getrgb(colour) if colour else min(255, max(own, default=0))
        image.putpalette(palette.tobytes())
    return image


def score_folder(model: Predictor, path: Path, data: Data) -> tuple[Scores, ReadCounts]:
    """Score the images that have masks. Return also the counts of how all images were read."""
    folder, tally, counts = MaskFolder(path, "test", "optional"), ReadCounts(), []
    has_mask = np.array([name is not None for name in folder.masks])
    if not has_mask.any():
        raise InputError(f"{path} has no masks to score the model by; add them in masks/")
    with meter("Predicting", "images", lambda: len(has_mask)) as advance:
        for each in masked_images(folder, data):
            if each.mask is not None:
                called = mask_at(model, each.x, each.size)
                counts.append(
                    overlap.pixel_counts(called[None], each.mask[None], len(data.classes))
                )
            tally += each.tally
            advance(1)
    patients = patients_in(folder, data, "optional", "test")
    sample = Sample.of_rows(len(counts), None if patients is None else patients[has_mask])
    overlap.add_images(sheet := ScoreSheet(sample), np.concatenate(counts), data.classes)
    units = None if patients is None else int(sample.units)
    return Scores(len(counts), units, **sheet.keys), tally
