"""Find the input and the label in one item of a Dataset, in the forms usual in PyTorch."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, SupportsIndex

from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.spelling import listing

_INPUTS = (
    "x",
    "image",
    "img",
    "input",
    "inputs",
    "data",
    "signal",
    "features",
    "pixel_values",
    "input_ids",
)
_LABELS = ("y", "label", "labels", "target", "targets", "class", "mask")


def parts_of(item: Any, at: str, data: Data) -> tuple[Any, Any]:
    """Return an item's input and label (or None). `data.image` and `data.label` name their keys."""
    if not isinstance(item, Mapping):
        x, label, *_ = (*item, None, None) if isinstance(item, tuple | list) else (item, None)
        return x, label
    keys = [str(key) for key in item if key not in (data.patient, data.id)]
    labels = [data.label] if data.label else _among(keys, _LABELS)
    others = [key for key in keys if key not in labels]
    inputs = [data.image] if data.image else _among(others, _INPUTS) or others
    if len(inputs) != 1 or inputs[0] not in item or len(labels) > 1:
        raise InputError(
            f"{at} has the keys {listing(keys)}; name the input's in data.image, and the "
            "label's in data.label"
        )
    return item[inputs[0]], item.get(labels[0]) if labels else None


def _among(keys: Sequence[str], usual: Sequence[str]) -> list[str]:
    return [key for key in keys if key.lower() in usual]


def label_in(given: Any, classes: int) -> Any:
    """Return a label as a name or an int, from a whole float, a one-value array or a one-hot one.

    NaN becomes None, and anything else comes back as plain Python values.
    """
    label = given.tolist() if hasattr(given, "tolist") else given
    while isinstance(label, list | tuple) and len(label) == 1:
        label = label[0]
    if isinstance(label, list | tuple) and len(label) == classes:
        values = [label_in(value, 0) for value in label]
        is_one_hot = values.count(1) == 1 and values.count(0) == classes - 1
        return values.index(1) if is_one_hot else label
    if isinstance(label, float):
        return None if math.isnan(label) else int(label) if label.is_integer() else label
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    return operator.index(label) if isinstance(label, SupportsIndex) else label
