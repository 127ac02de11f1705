"""An `.npz` file whose rows are windows of signals, or embeddings, and not images."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.npz_file import NAMES, Archive, ArrayHeader
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import MAX_ROW_VALUES

_VALUES_AT_A_TIME = 2**20
_OWN_NAMES = ("signals", "windows", "embeddings", "features", "data", "x")


class ArrayArchive(Archive):
    """One split of an `.npz` file. `shape` is that of its main array, as it is stored."""

    noun = "rows"
    names = (*((x, y) for x in _OWN_NAMES for y in ("y", "labels", "label")), *NAMES)
    if_objects = (
        ", as numpy makes of rows of unequal length. Cut them to one length, or pad their ends "
        "with NaN, and save them as one array"
    )

    def _checked_shape(self, header: ArrayHeader) -> tuple[int, ...]:
        if header.dtype.kind not in "buif":
            raise InputError(
                f"{self.where} has dtype {header.dtype}; save real numbers, or pixels as uint8"
            )
        if len(header.shape) < 2 or math.prod(header.shape[1:]) > MAX_ROW_VALUES:
            raise InputError(
                f"{self.where} has shape {header.shape}; save signals as (windows, channels, "
                f"steps) or embeddings as (rows, features), with up to {MAX_ROW_VALUES:,} values "
                "in each"
            )
        return header.shape

    def pieces(self) -> Iterator[NDArray[Any]]:
        """Yield the rows as they are stored, a few at a time."""
        return self.stored(max(1, _VALUES_AT_A_TIME // math.prod(self.shape[1:])))

    def sample(self, count: int) -> NDArray[np.float64]:
        """Return up to `count` rows, drawn evenly from the whole file."""
        chosen = np.zeros(self.shape[0], bool)
        chosen[np.random.default_rng(0).permutation(len(chosen))[:count]] = True
        found, start = [], 0
        for piece in self.pieces():
            found.append(piece[chosen[start : start + len(piece)]].astype(np.float64))
            start += len(piece)
        return np.concatenate(found)
