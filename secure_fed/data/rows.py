"""A party's rows, and ways to go through them without holding all in memory."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal

import numpy as np
from numpy.typing import NDArray

from secure_fed.arrays import Array, Kind, as_array, as_tensor, like, type_of
from secure_fed.data import spill
from secure_fed.data.formats.coded import CodedCells, first_seen
from secure_fed.data.read_counts import ReadCounts
from secure_fed.tasks.base import UNLABELLED as UNLABELLED

if TYPE_CHECKING:
    from torch import Tensor

Labels = Literal["required", "optional", "ignored"]

_BYTES_AT_A_TIME = 4 * 2**20


@dataclass(frozen=True, repr=False)
class Rows(Generic[Kind]):
    """Some or all of a party's rows.

    They are read as NumPy arrays, which is the type `ArrayRows`. A network gets `as_tensors()`.

    Attributes:
        x: uint8 images (N, C, H, W) or float32 features (N, F). A large one is mapped from disk.
        y: Labels, as the task lays them out: int64 classes or `UNLABELLED`, or float64 with NaN.
            Masks are int8 of (N, H, W).
        names: The rows' identifiers, if any. `join` and `take` drop them.
        patients: An int64 for each row, equal for the same patient; None without `data.patient`.
        tally: Counts of how the rows were read. `take` drops them.
    """

    x: Kind
    y: Kind
    names: tuple[str, ...] = ()
    patients: Kind | None = None
    tally: ReadCounts | None = None

    @classmethod
    def join(cls, pieces: Iterable["Rows[Kind]"]) -> "Rows[Kind]":
        """Concatenate pieces, holding only a few of them in memory at a time."""
        labels, patients, counts = [], [], []

        def inputs() -> Iterator[Kind]:
            for piece in pieces:
                labels.append(as_array(piece.y))
                if piece.patients is not None:
                    patients.append(as_array(piece.patients))
                if piece.tally:
                    counts.append(piece.tally)
                yield piece.x

        x = spill.concatenate(inputs())
        if 0 < len(patients) < len(labels):
            raise ValueError("rows with patients cannot be joined to rows without")
        tally = sum(counts, ReadCounts()) if counts else None
        whose = like(x, np.concatenate(patients)) if patients else None
        return cls(x, like(x, np.concatenate(labels)), (), whose, tally)

    def __len__(self) -> int:
        return len(self.x)

    def as_tensors(self) -> "Rows[Tensor]":
        """Return the same rows as tensors, which share their memory."""
        patients = None if self.patients is None else as_tensor(self.patients)
        return Rows(as_tensor(self.x), as_tensor(self.y), self.names, patients, self.tally)

    def as_arrays(self) -> "ArrayRows":
        """Return the same rows in NumPy."""
        patients = None if self.patients is None else as_array(self.patients)
        return Rows(as_array(self.x), as_array(self.y), self.names, patients, self.tally)

    def take(self, which: Array) -> "Rows[Kind]":
        """Return the rows that these indices, or this boolean mask, select."""
        places = as_array(which)
        if places.dtype == bool:
            if places.all():
                return self
            places = np.flatnonzero(places)
        spill.let_go()
        size = rows_at_a_time(self.x)
        if len(places) <= size or getattr(self.x, "is_cuda", False):
            index = like(self.x, places)
            patients = None if self.patients is None else self.patients[index]
            return Rows(self.x[index], self.y[index], patients=patients)
        return Rows.join(self.take(part) for part in in_pieces(places, size))

    def labelled(self) -> "Rows[Kind]":
        """Return the rows that have a label."""
        return self.take(is_labelled(self.y))

    def account(self) -> Iterator[tuple[str, bool]]:
        """Yield lines that say how the rows were read, and whether each needs attention."""
        patients = (
            ""
            if self.patients is None
            else f" of {len(np.unique(as_array(self.patients))):,} patients"
        )
        yield f"{len(self):,} rows{patients} were read", False
        if self.tally and self.tally.layout:
            yield self.tally.layout, False
        yield from self.tally.lines() if self.tally else ()

    def listed_labels(self) -> list[Any]:
        """Return each row's label as plain values for hashing. A mask is given by its SHA-256."""
        if self.y.ndim < 3:
            return list(self.y.tolist())
        return [hashlib.sha256(mask.tobytes()).hexdigest() for mask in as_array(self.y)]

    def written_labels(self) -> CodedCells:
        """Return the `repr` of each of the `listed_labels`."""
        y = as_array(self.y)
        if y.ndim >= 3 or not len(y):
            return CodedCells.of(list(map(repr, self.listed_labels())))
        places = np.zeros(len(y), np.intp)
        for column in y.reshape(len(y), -1).T:
            bits, own = np.unique(column.view(f"i{y.itemsize}"), return_inverse=True)
            places = first_seen(places * len(bits) + own)[1]
        firsts = np.flatnonzero(np.diff(np.maximum.accumulate(places), prepend=-1))
        written = CodedCells.of(list(map(repr, y[firsts].tolist())))
        return CodedCells(written.distinct, written.places[places])

    def digest(self) -> str:
        """Return the SHA-256 of the rows as read, which saving the file again does not change."""
        labels = ", ".join(self.written_labels())
        found = hashlib.sha256(f"({tuple(self.x.shape)}, [{labels}])".encode())
        for piece in pieces_of(self.x, max(1, len(self))):
            found.update(as_array(piece).tobytes())
        if self.patients is not None:
            found.update(as_array(self.patients).tobytes())
        return found.hexdigest()


ArrayRows = Rows[NDArray[Any]]


def is_labelled(y: Kind) -> Kind:
    """Return for each row of `Rows.y` whether it has any label."""
    labels, of_a_row = as_array(y), tuple(range(1, y.ndim))
    if labels.dtype.kind == "f":
        return like(y, ~np.isnan(labels).all(of_a_row))
    return like(y, labels.max(of_a_row) != UNLABELLED)


def rows_at_a_time(x: Array) -> int:
    """Return how many rows of `x` make a piece of about 4 MiB."""
    return max(1, _BYTES_AT_A_TIME // max(1, x[:1].nbytes))


def in_pieces(x: Kind, size: int) -> Iterator[Kind]:
    """Yield `x` in order, `size` rows at a time. If it has no rows, it is yielded once."""
    return (x[start : start + size] for start in range(0, max(1, len(x)), size))


def pieces_of(x: Kind, most: int) -> Iterator[Kind]:
    """Yield `x` in order, at most `most` rows at a time, with only one piece in memory."""
    for piece in in_pieces(x, min(most, rows_at_a_time(x))):
        spill.let_go()
        yield piece


def as_input(x: "Tensor") -> "Tensor":
    """Return a network's input: images scaled to [-1, 1], or features as they are."""
    return x.float().div_(127.5).sub_(1) if type_of(x) == "uint8" else x
