"""Read a user's `torch.utils.data.Dataset` once, in order."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from secure_fed.arrays import as_array, as_tensor
from secure_fed.data.archive_labels import class_finder
from secure_fed.data.class_order import ClassOrders
from secure_fed.data.images import given_mask
from secure_fed.data.labels import given_labels
from secure_fed.data.patients import patient_numbers
from secure_fed.data.pixels import ImageError, pixels_of
from secure_fed.data.read_counts import ReadCounts
from secure_fed.data.resizing import conform
from secure_fed.data.rows import ArrayRows, Labels, Rows
from secure_fed.data.samples import label_in, parts_of
from secure_fed.data.shading import Shading
from secure_fed.data.signals import prepared
from secure_fed.errors import CellError, InputError
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.spelling import listing
from secure_fed.tasks import task_of
from secure_fed.tasks.base import UNLABELLED

_ITEMS_AT_A_TIME = 64


class Benchmark(TensorDataset):
    """All the rows of a published benchmark's file, of which papers use at most `most`."""

    def __init__(self, x: Tensor, y: Tensor, most: int) -> None:
        super().__init__(x, y)
        self._most = most

    def usual_subset(self) -> TensorDataset:
        """Return a fixed random subset. Never use it under DP: one more row changes the choice."""
        kept = np.sort(np.random.default_rng(0).permutation(len(self))[: self._most])
        return TensorDataset(*(values[kept] for values in self.tensors))


def read_dataset(
    dataset: Any, where: str, data: Data, labels: Labels, *, is_site: bool = True
) -> Iterator[ArrayRows]:
    """Yield a Dataset's items as rows. An item is `x`, `(x, label)` or a dictionary of them.

    A label is a class's name or number. A number indexes the Dataset's own `classes` if those are
    the study's, and otherwise `data.classes`. Other tasks' labels are laid out as in `Rows.y`.
    """
    if isinstance(dataset, DataLoader):
        raise InputError(f"{where} is a DataLoader, but sites batch their rows; give its dataset")
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise InputError(f"{where} is a dictionary; give a DataFrame, (X, y), or a list of rows")
    items, is_indexed = dataset, hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if is_indexed and not isinstance(dataset, IterableDataset):
        items = (dataset[number] for number in range(len(dataset)))
    elif not hasattr(dataset, "__iter__") and not hasattr(dataset, "__getitem__"):
        raise InputError(f"{where} is a {type(dataset).__name__}; give a Dataset, or a list")
    place_of, has_classes = class_finder(data.classes), task_of(data).has_classes
    orders = ClassOrders(dataset, where, data.classes, required=labels == "required")
    items, shading = iter(items), Shading(data, where)
    first = list(islice(items, 1))
    is_named = any(isinstance(item, Mapping) and data.patient in item for item in first)
    has_patients = data.patient is not None and labels != "ignored" and (is_site or is_named)

    counts: list[ReadCounts] = []

    def rows() -> Iterator[tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]]:
        for number, item in enumerate(chain(first, items)):
            at = f"{where}, item {number}"
            patient = _patient_of(item, at, data.patient or "") if has_patients else None
            x, label = parts_of(item, at, data)
            if task_of(data).has_masks:
                image = _input(x, at, data, shading)
                yield image, given_mask(label, _size_of(x), f"{at}'s mask", data, labels), patient
                continue
            y = np.array([UNLABELLED])
            if not has_classes:
                y = given_labels(label, 1, at, data, labels)
            elif labels != "ignored":
                label = orders.named(number, label_in(label, len(data.classes)))
                y = np.array([_class_of(label, at, data, place_of, labels)])
            if data.kind == "signals" or data.scales or data.centres:
                yield _scaled(x, at, data, counts), y, patient
            else:
                yield _input(x, at, data, shading), y, patient

    remaining, is_empty = rows(), True
    while piece := list(islice(remaining, _ITEMS_AT_A_TIME)):
        is_empty = False
        x, y, ids = zip(*piece, strict=True)
        patients = np.concatenate(ids) if has_patients else None
        tally = ReadCounts(len(x), flat=shading.take_flat()) + sum(counts, ReadCounts())
        counts.clear()
        yield Rows(np.stack(x), np.concatenate(y), (), patients, tally)
    if is_empty:
        raise InputError(f"{where} is empty; give a Dataset with items")
    if data.kind == "images":
        shading.finish()


def _patient_of(item: Any, at: str, key: str) -> NDArray[np.int64]:
    given = label_in(item.get(key), 0) if isinstance(item, Mapping) else None
    refusal = InputError(f"{at} names no patient; give dictionaries with the key {key!r}")
    return patient_numbers(["" if given is None else str(given)], lambda _: refusal)


def _input(given: Any, at: str, data: Data, shading: Shading) -> NDArray[Any]:
    """Return one item's input as the tensor or the image that the study describes."""
    try:
        if not isinstance(given, Image.Image):
            x = _tensor(given, at)
            return _as_row(x, at, data) if data.kind == "tensors" else _image(x, at, data, shading)
        shown = shading.picture(pixels_of(given))
    except ImageError as error:
        raise InputError(f"{at} {error}") from None
    if data.kind == "tensors":
        return _as_row(as_tensor(shown[0]), at, data)
    return np.asarray(conform(shown, data)[0])


def _scaled(given: Any, at: str, data: Data, counts: list[ReadCounts]) -> NDArray[Any]:
    """Return one window or embedding on the study's scale, and add to `counts`."""
    stored = _tensor(given, at, may_have_gaps=True).double().numpy()
    x, tally = prepared(stored[None], data, lambda _: at)
    counts.append(ReadCounts(signals=tally.signals))
    return np.asarray(x[0])


def _tensor(given: Any, at: str, *, may_have_gaps: bool = False) -> Tensor:
    try:
        if isinstance(given, np.ndarray):  # torch takes neither a flipped view nor big-endian bytes
            given = given.astype(given.dtype.newbyteorder("="), order="C")
        x = torch.as_tensor(given).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{at} is a {type(given).__name__}; give x, or (x, label)") from None
    if not may_have_gaps and x.is_floating_point() and not x.float().isfinite().all():
        raise InputError(f"{at} has a value that is not finite; fill it in")
    return x


def _size_of(image: Any) -> tuple[int, ...]:
    """Return the height and the width of an image that `_input` has accepted."""
    if isinstance(image, Image.Image):
        return image.height, image.width
    shape = tuple(np.shape(image))
    return shape[-2:] if shape[0] in (1, 3) else shape[:2]


def _as_row(x: Tensor, at: str, data: Data) -> NDArray[Any]:
    if list(x.shape) != data.shape:
        raise InputError(f"{at} has shape {list(x.shape)}, not {data.shape}; fix data.shape")
    return x.to(torch.float32, copy=True).numpy()


def _image(x: Tensor, at: str, data: Data, shading: Shading) -> NDArray[Any]:
    x = x[None] if x.ndim == 2 else x
    if x.ndim == 3 and len(x) not in (1, 3):
        x = x.permute(2, 0, 1)
    if x.ndim != 3 or len(x) not in (1, 3) or x.numel() == 0 or x.is_complex():
        raise InputError(
            f"{at} is not an image; give a PIL image, or an array of (channels, height, width) "
            "with 1 or 3 channels, or set data.kind to tensors"
        )
    if data.window or not x.is_floating_point():
        values = x.float() if x.is_floating_point() else x
        return np.asarray(conform(shading.arrays(values[None].numpy()), data)[0])
    if x.min() < 0 or x.max() > 1:
        raise InputError(
            f"{at} is not an image from 0 to 1; leave out any normalisation, which the model "
            "does itself, or else set data.window to the values that are black and white"
        )
    return np.asarray(conform(as_array(x[None] * 255), data)[0])  # rounded only after it is resized


def _class_of(
    label: Any, at: str, data: Data, place_of: Callable[[str], int], labels: Labels
) -> int:
    number = UNLABELLED if label is None else label
    if isinstance(label, str):
        number = None if place_of(label) == UNLABELLED else place_of(label)
    least = 0 if labels == "required" else UNLABELLED
    if not isinstance(number, int) or not least <= number < len(data.classes):
        raise CellError(
            f"{at} has the label \0; give one of the classes {listing(data.classes)}, or its "
            "place among them as an integer from 0",
            "of several values" if isinstance(label, list | tuple | Mapping) else f"{label!r:.60}",
        )
    return number
