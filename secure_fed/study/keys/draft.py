"""A study's keys before they are checked, for choosing the defaults that depend on them."""

import math
from dataclasses import dataclass
from typing import Any

Document = dict[str, Any]


def lookup(document: Document, *keys: str) -> Any:
    """The value under `keys`, or None. The document has not been validated yet."""
    value: Any = document
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


@dataclass(frozen=True)
class Draft:
    """`draft["training.epochs"]` is that key's value, of whatever type, or None if it is unset."""

    document: Document

    def __getitem__(self, key: str) -> Any:
        return lookup(self.document, *key.split("."))

    @property
    def is_table(self) -> bool:
        """Whether a row is a table's or a plain tensor, and not an image."""
        return self["data.kind"] in ("table", "tensors")

    @property
    def private(self) -> bool:
        """Whether DP is on."""
        return self["privacy.epsilon"] not in (None, math.inf)
