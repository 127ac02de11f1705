"""Read the labels of an `.npz` file, and find the class that a label or a folder names."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.labels import given_labels
from secure_fed.data.npz_file import Archive
from secure_fed.data.rows import Labels
from secure_fed.errors import CellError
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.spelling import category_key, host_of, is_catch_all, listing, normalise
from secure_fed.tasks import task_of
from secure_fed.tasks.base import UNLABELLED

_NO_LABEL = ("-1", "nan", "")


def archive_labels(archive: Archive, data: Data, labels: Labels) -> NDArray[Any]:
    """Return the labels of an `.npz` file, laid out as `Rows.y`."""
    task, count = task_of(data), archive.shape[0]
    if labels == "ignored" or (labels == "optional" and not archive.has_labels):
        return task.no_labels(count)
    if task.has_classes:
        return _number_labels(archive, archive.labels(), data.classes, labels)
    return given_labels(archive.label_array(), count, str(archive.path), data, labels)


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
) -> NDArray[Any]:
    place_of, blanks = class_finder(classes), _NO_LABEL if labels == "optional" else ()
    codes = {text: place_of(text) for text in dict.fromkeys(texts)}
    for text, code in codes.items():
        if code == UNLABELLED and normalise(text) not in blanks:
            raise CellError(
                f"{archive.path}: {archive.label_name}[{texts.index(text)}] is \0, not "
                f"one of the classes {listing(classes)}; correct it, or extend data.classes",
                f"{text!r:.60}",
            )
    return np.array([codes[text] for text in texts], np.int64)
