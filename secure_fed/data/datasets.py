"""A user's `torch.utils.data.Dataset`, read once, in order."""

import operator
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset, TensorDataset

from secure_fed.data.image_folder import pixels_of
from secure_fed.data.images import conform
from secure_fed.data.patients import patient_numbers
from secure_fed.data.rows import UNLABELLED, Labels, Rows
from secure_fed.errors import CellError, InputError
from secure_fed.schema.data_keys import Data
from secure_fed.schema.spelling import listing, normalise

_ITEMS_AT_A_TIME = 64


class Benchmark(TensorDataset):
    """All the rows of a published file, of which papers use at most `most`."""

    def __init__(self, x: Tensor, y: Tensor, most: int) -> None:
        super().__init__(x, y)
        self._most = most

    def usual_subset(self) -> TensorDataset:
        """Not for DP: one more row in the file would change which others are chosen."""
        kept = np.sort(np.random.default_rng(0).permutation(len(self))[: self._most])
        return TensorDataset(*(values[kept] for values in self.tensors))


def read_dataset(dataset: Any, where: str, data: Data, labels: Labels) -> Iterator[Rows]:
    """An item is `x` or `(x, label)`; a label is a class's name, or its place in `data.classes`."""
    items = dataset
    if hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset):
        items = (dataset[number] for number in range(len(dataset)))
    known = {normalise(name): number for number, name in enumerate(data.classes)}

    has_patients = data.patient is not None and labels == "required"

    def rows() -> Iterator[tuple[Tensor, int, Tensor | None]]:
        for number, item in enumerate(items):
            at = f"{where}, item {number}"
            patient = _patient_of(item, at, data.patient or "") if has_patients else None
            if isinstance(item, Mapping):
                item = item.get("x", item.get("image")), item.get("y", item.get("label"))
            x, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
            yield _input(x, at, data), _class_of(label, at, data, known, labels), patient

    remaining, is_empty = rows(), True
    while piece := list(islice(remaining, _ITEMS_AT_A_TIME)):
        is_empty = False
        x, y, ids = zip(*piece, strict=True)
        yield Rows(torch.stack(x), torch.tensor(y), (), torch.cat(ids) if has_patients else None)
    if is_empty:
        raise InputError(f"{where} is empty; give a Dataset with items")


def _patient_of(item: Any, at: str, key: str) -> Tensor:
    given: Any = item.get(key) if isinstance(item, Mapping) else None
    given = given.tolist() if hasattr(given, "tolist") else given
    refusal = InputError(f"{at} names no patient; give dictionaries with the key {key!r}")
    return patient_numbers(["" if given is None else str(given)], lambda _: refusal)


def _input(given: Any, at: str, data: Data) -> Tensor:
    try:
        x = pixels_of(given) if isinstance(given, Image.Image) else torch.as_tensor(given).detach()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{at} is a {type(given).__name__}; give x, or (x, label)") from None
    if not x.isfinite().all():
        raise InputError(f"{at} has a value that is not finite; fill it in")
    if data.kind == "tensors":
        if list(x.shape) != data.shape:
            raise InputError(f"{at} has shape {list(x.shape)}, not {data.shape}; fix data.shape")
        return x.to("cpu", torch.float32, copy=True)
    x = x[None] if x.ndim == 2 else x
    in_scale = x.dtype == torch.uint8 or (x.is_floating_point() and x.min() >= 0 and x.max() <= 1)
    if x.ndim != 3 or len(x) not in (1, 3) or not in_scale:
        raise InputError(
            f"{at} is not an image; give a PIL image, or (channels, height, width) as uint8 or "
            "from 0 to 1, or else set data.kind to tensors"
        )
    return conform((x * 255 if x.is_floating_point() else x).cpu()[None], data)[0]


def _class_of(label: Any, at: str, data: Data, known: dict[str, int], labels: Labels) -> int:
    if labels == "ignored":
        return UNLABELLED
    number: int | None = UNLABELLED
    if isinstance(label, str):
        number = known.get(normalise(label))
    elif label is not None:
        try:
            number = operator.index(label)
        except TypeError:
            number = None
    if number is None or not (0 if labels == "required" else UNLABELLED) <= number < len(known):
        raise CellError(
            f"{at} has the label \0; give one of the classes {listing(data.classes)}, or its "
            "place among them as an integer from 0",
            f"{label!r:.60}",
        )
    return number
