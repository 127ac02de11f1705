"""A party's rows as tensors, and ways to go through them without holding all in memory."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from secure_fed.data import spill
from secure_fed.data.read_counts import ReadCounts
from secure_fed.tasks.base import UNLABELLED as UNLABELLED

Labels = Literal["required", "optional", "ignored"]

_BYTES_AT_A_TIME = 4 * 2**20


@dataclass(frozen=True, repr=False)
class Rows:
    """Some or all of a party's rows.

    Attributes:
        x: uint8 images (N, C, H, W) or float32 features (N, F). A large one is mapped from disk.
        y: Labels, as the task lays them out: int64 classes or `UNLABELLED`, or float64 with NaN.
            Masks are int8 of (N, H, W).
        names: The rows' identifiers, if any. `join` and `take` drop them.
        patients: An int64 for each row, equal for the same patient; None without `data.patient`.
        tally: Counts of how the rows were read. `take` drops them.
    """

    x: Tensor
    y: Tensor
    names: tuple[str, ...] = ()
    patients: Tensor | None = None
    tally: ReadCounts | None = None

    @classmethod
    def join(cls, pieces: Iterable["Rows"]) -> "Rows":
        """Concatenate pieces, holding only a few of them in memory at a time."""
        labels, patients, counts = [], [], []

        def inputs() -> Iterator[Tensor]:
            for piece in pieces:
                labels.append(piece.y)
                if piece.patients is not None:
                    patients.append(piece.patients)
                if piece.tally:
                    counts.append(piece.tally)
                yield piece.x

        x = spill.concatenate(inputs())
        if 0 < len(patients) < len(labels):
            raise ValueError("rows with patients cannot be joined to rows without")
        tally = sum(counts, ReadCounts()) if counts else None
        return cls(x, torch.cat(labels), (), torch.cat(patients) if patients else None, tally)

    def __len__(self) -> int:
        return len(self.x)

    def take(self, which: Tensor) -> "Rows":
        """Return the rows that these indices, or this boolean mask, select."""
        if which.dtype == torch.bool:
            if which.all():
                return self
            which = which.nonzero()[:, 0]
        spill.let_go()
        size = rows_at_a_time(self.x)
        if len(which) <= size or self.x.is_cuda:
            patients = None if self.patients is None else self.patients[which.cpu()]
            return Rows(self.x[which], self.y[which], patients=patients)
        return Rows.join(self.take(part) for part in torch.split(which, size))

    def labelled(self) -> "Rows":
        """Return the rows that have a label."""
        return self.take(is_labelled(self.y))

    def account(self) -> Iterator[tuple[str, bool]]:
        """Yield lines that say how the rows were read, and whether each needs attention."""
        patients = (
            "" if self.patients is None else f" of {len(torch.unique(self.patients)):,} patients"
        )
        yield f"{len(self):,} rows{patients} were read", False
        if self.tally and self.tally.layout:
            yield self.tally.layout, False
        yield from self.tally.lines() if self.tally else ()

    def listed_labels(self) -> list[Any]:
        """Return each row's label as plain values for hashing. A mask is given by its SHA-256."""
        if self.y.ndim < 3:
            return self.y.tolist()
        return [hashlib.sha256(mask.tobytes()).hexdigest() for mask in self.y.numpy()]

    def digest(self) -> str:
        """Return the SHA-256 of the rows as read, which saving the file again does not change."""
        found = hashlib.sha256(repr((tuple(self.x.shape), self.listed_labels())).encode())
        for piece in pieces_of(self.x, max(1, len(self))):
            found.update(piece.contiguous().numpy().tobytes())
        if self.patients is not None:
            found.update(self.patients.numpy().tobytes())
        return found.hexdigest()


def is_labelled(y: Tensor) -> Tensor:
    """Return for each row of `Rows.y` whether it has any label."""
    if not y.is_floating_point():
        return y != UNLABELLED if y.ndim == 1 else y.flatten(1).amax(1) != UNLABELLED
    return ~(y.isnan().all(1) if y.ndim == 2 else y.isnan())


def rows_at_a_time(x: Tensor) -> int:
    """Return how many rows of `x` make a piece of about 4 MiB."""
    return max(1, _BYTES_AT_A_TIME // max(1, x[:1].nbytes))


def pieces_of(x: Tensor, most: int) -> Iterator[Tensor]:
    """Yield `x` in order, at most `most` rows at a time, with only one piece in memory."""
    for piece in torch.split(x, min(most, rows_at_a_time(x))):
        spill.let_go()
        yield piece


def as_input(x: Tensor) -> Tensor:
    """Return a network's input: images scaled to [-1, 1], or features as they are."""
    return x.float().div_(127.5).sub_(1) if x.dtype == torch.uint8 else x
