"""The sum of rows' clipped gradients, laid out so that `bounding` gets few and simple pieces.

On a small tensor, a call costs more than its arithmetic. So all vectors, such as biases, are joined
into one part, and small batches are clipped together. A convolution's gradients stay in the order
in which they lie in memory, and only their sum is put in the weight's order. All this only moves
values: it is `add_bounded` that measures, scales and adds them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from secure_fed.privacy.bounding import Contributions, Products, Values, add_bounded

_MOST_WAITING = 2**15  # values; a larger batch is clipped at once, while it is in the cache


class ClippedSum:
    """Adds up rows' gradients in float64, after clipping each row's to `bound` in L2.

    Attributes:
        left_out: The number of rows whose gradient was not finite. It is complete after `finish`.
    """

    def __init__(self, parameters: Sequence[Tensor], bound: float) -> None:
        self._parameters, self._bound = parameters, bound
        self._vectors = {n: p.numel() for n, p in enumerate(parameters) if p.ndim < 2}
        self._larger = [n for n, p in enumerate(parameters) if p.ndim >= 2]
        shapes: list[Sequence[int]] = [parameters[n].shape for n in self._larger]
        if self._vectors:
            shapes.append([sum(self._vectors.values())])
        self._totals = [parameters[0].new_zeros(shape, dtype=torch.float64) for shape in shapes]
        self._axes: dict[int, list[int]] = {}  # a weight's axes, in the order that its total has
        self._waiting: list[tuple[list[Contributions], Tensor]] = []
        self._values_waiting = self.left_out = 0

    def add(self, parts: Sequence[Contributions], weights: Tensor) -> None:
        """Add a batch: a part for each parameter, and the weight by which each row counts."""
        joined = [self._in_memory_order(n, parts[n]) for n in self._larger]
        if self._vectors:
            vectors = [_tensors(parts[n])[0].reshape(len(weights), -1) for n in self._vectors]
            joined.append(Values(torch.cat(vectors, 1)))
        self._waiting.append((joined, weights))
        self._values_waiting += sum(each.numel() for part in joined for each in _tensors(part))
        if self._values_waiting > _MOST_WAITING:
            self._clip_waiting()

    def finish(self) -> list[Tensor]:
        """Return the sum as a contiguous tensor for each parameter, in that parameter's shape."""
        self._clip_waiting()
        found = dict(zip(self._larger, self._totals, strict=False))
        for n, axes in self._axes.items():
            stored = found[n].view([found[n].shape[axis] for axis in axes])
            found[n] = stored.movedim(list(range(len(axes))), axes).contiguous()
        if self._vectors:
            pieces = torch.split(self._totals[-1], list(self._vectors.values()))
            found.update(zip(self._vectors, pieces, strict=True))
        return [found[n].view(p.shape) for n, p in enumerate(self._parameters)]

    def _in_memory_order(self, n: int, part: Contributions) -> Contributions:
        if not isinstance(part, Values) or part.values.ndim < 4:
            return part
        if n not in self._axes:
            strides = part.values.stride()[1:]
            self._axes[n] = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        return Values(part.values.permute(0, *(axis + 1 for axis in self._axes[n])))

    def _clip_waiting(self) -> None:
        if self._waiting:
            batches, weights = zip(*self._waiting, strict=True)
            self._waiting, self._values_waiting = [], 0
            parts = [_as_one(each) for each in zip(*batches, strict=True)]
            self.left_out += add_bounded(self._totals, parts, self._bound, torch.cat(weights))


def _tensors(part: Contributions) -> tuple[Tensor, ...]:
    return (part.values,) if isinstance(part, Values) else (part.left, part.right)


def _as_one(batches: Sequence[Contributions]) -> Contributions:
    """Return one part that holds the rows of all these batches."""
    if len(batches) == 1:
        return batches[0]
    joined = [torch.cat(each) for each in zip(*map(_tensors, batches), strict=True)]
    return Values(*joined) if isinstance(batches[0], Values) else Products(*joined)
