"""A study's keys before they are checked, for choosing the defaults that depend on them."""

import math
from dataclasses import dataclass
from typing import Any

from secure_fed.tasks import task_named

Document = dict[str, Any]


def lookup(document: Document, *keys: str) -> Any:
    """Return the value under the nested `keys` of an unchecked document, or None."""
    value: Any = document
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


@dataclass(frozen=True)
class Draft:
    """A study's keys, which may not have been checked yet.

    `draft["training.epochs"]` gives that key's value, of whatever type, or None if it is unset.

    Attributes:
        document: The keys, nested as in a study file.
    """

    document: Document

    def __getitem__(self, key: str) -> Any:
        return lookup(self.document, *key.split("."))

    @property
    def is_table(self) -> bool:
        """Whether a row is a table's or a plain tensor, and not an image."""
        return self["data.kind"] in ("table", "tensors")

    @property
    def is_signals(self) -> bool:
        """Whether a row is a window of signals."""
        return bool(self["data.kind"] == "signals")

    @property
    def is_text(self) -> bool:
        """Whether a row is a text."""
        return bool(self["data.kind"] == "text")

    @property
    def has_masks(self) -> bool:
        """Whether a label is a class for each pixel of an image."""
        return task_named(self["data.task"]).has_masks

    @property
    def private(self) -> bool:
        """Whether DP is on."""
        return self["privacy.epsilon"] not in (None, math.inf)
