"""Match a Dataset's own class numbers, such as `ImageFolder`'s, with the study's classes."""

import logging
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset
from torchvision.datasets import DatasetFolder

from secure_fed.data.samples import label_in
from secure_fed.errors import InputError
from secure_fed.study.keys.spelling import listing, normalise

Names = Mapping[int, str | None]  # by the Dataset's own number; None for no label

log = logging.getLogger("secure_fed")


class ClassOrders:
    """The class names of a Dataset, and of each Dataset within a `Subset` or `ConcatDataset`."""

    def __init__(self, dataset: Any, where: str, classes: Sequence[str], *, required: bool) -> None:
        self._dataset, self._where, self._required = dataset, where, required
        self._classes, self._keys = classes, list(map(normalise, classes))
        self._found: dict[int, Names] = {}

    def named(self, item: int, label: Any) -> Any:
        """Return the name that this item's Dataset has for its label, or else the label itself."""
        if not isinstance(label, int):
            return label
        owner = _owner(self._dataset, item)
        if id(owner) not in self._found:
            self._found[id(owner)] = self._names(owner)
        return self._found[id(owner)].get(label, label)

    def _names(self, dataset: Any) -> Names:
        """Return the names by number, or none if the numbers already index the study's classes."""
        own = _own_names(dataset)
        if not own:
            self._warn_of_wrapped(dataset)
        if self._agrees(own) or _renumbers(dataset):
            return {}
        if any(normalise(name) in self._keys for name in own.values()) and not self._fits(own):
            return own
        if not isinstance(dataset, DatasetFolder):
            return {}
        if len(own) == len(self._keys):
            found, wanted = listing([own[n] for n in sorted(own)]), listing(self._classes)
            log.warning("%s: the folders %s are taken, in order, as %s", self._where, found, wanted)
            return {}
        if self._required:
            raise InputError(
                f"{self._where} has {len(own)} folders, none named as one of the classes "
                f"{listing(self._classes)}; make the names agree"
            )
        return dict.fromkeys(own)  # a target's, such as `unlabelled`

    def _agrees(self, own: Mapping[int, str]) -> bool:
        return all(self._keys[n : n + 1] == [normalise(name)] for n, name in own.items())

    def _fits(self, own: Mapping[int, str]) -> bool:
        """Return whether the Dataset has as many classes, and each shared name at its own index."""
        shared = {n: name for n, name in own.items() if normalise(name) in self._keys}
        return len(own) == len(self._keys) and self._agrees(shared)

    def _warn_of_wrapped(self, dataset: Any) -> None:
        """Warn if a user's wrapper holds a Dataset whose classes are in another order."""
        for inner in getattr(dataset, "__dict__", {}).values():
            if not isinstance(inner, Dataset):
                continue
            own = _own_names(_owner(inner, 0))
            if {*map(normalise, own.values())} & {*self._keys} and not self._agrees(own):
                log.warning(
                    "%s wraps one that numbers its classes %s, unlike data.classes; if it passes "
                    "those numbers on, its labels are wrong: give it the same `classes` attribute",
                    self._where,
                    listing([own[number] for number in sorted(own)]),
                )


def _owner(dataset: Any, item: int) -> Any:
    while not hasattr(dataset, "classes"):
        if isinstance(dataset, Subset) and len(dataset):
            dataset, item = dataset.dataset, int(dataset.indices[item]) % len(dataset.dataset)
        elif isinstance(dataset, ConcatDataset) and len(dataset):
            part = bisect_right(dataset.cumulative_sizes, item)
            dataset, item = dataset.datasets[part], item - [0, *dataset.cumulative_sizes][part]
        else:
            break
    return dataset


def _own_names(dataset: Any) -> dict[int, str]:
    numbers, names = getattr(dataset, "class_to_idx", None), getattr(dataset, "classes", None)
    if isinstance(numbers, Mapping):
        return {n: str(name) for name, n in numbers.items() if isinstance(n, int)}
    names = names.tolist() if names is not None and hasattr(names, "tolist") else names
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        return dict(enumerate(names))
    return {}


def _renumbers(dataset: Any) -> bool:
    """Return whether a `target_transform` or a subclass already changes a folder's number."""
    if not isinstance(dataset, DatasetFolder):
        return False
    one_of_each = {number: place for place, number in enumerate(dataset.targets)}
    items = ((number, dataset[place]) for number, place in one_of_each.items())
    return any(
        isinstance(item, tuple | list) and label_in(item[1], len(dataset.classes)) != number
        for number, item in items
    )
