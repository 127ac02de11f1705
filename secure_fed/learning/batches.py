"""Tell a batch that `Model.read` prepared from a tensor of raw data, which still has to be read."""

from collections import deque

import torch
from torch import Tensor

from secure_fed.data.rows import pieces_of
from secure_fed.study.keys.data_keys import Column, Data

_SLACK = 1e-3
_BATCHES_KEPT = 64
_MIXER = 0x2545F4914F6CDD1D  # any large odd number


class PreparedRows:
    """Remembers a checksum of each row of the latest batches, so it knows any choice of them."""

    def __init__(self) -> None:
        self._batches = deque[Tensor](maxlen=_BATCHES_KEPT)

    def add(self, batch: Tensor) -> None:
        self._batches.append(_checksums(batch))

    def __contains__(self, x: Tensor) -> bool:
        if not self._batches or x.layout != torch.strided or x.ndim < 2:
            return False
        return bool(torch.isin(_checksums(x), torch.cat([*self._batches])).all())


def _checksums(x: Tensor) -> Tensor:
    weights = (torch.arange(x.shape[1:].numel()) * _MIXER).square() | 1  # it wraps around
    pieces = (piece.cpu().float().flatten(1).contiguous() for piece in pieces_of(x.detach(), 4096))
    return torch.cat([(piece.view(torch.int32) * weights).sum(1) for piece in pieces])


def may_be_prepared(x: Tensor, data: Data) -> bool:
    """Return whether the shape and the values are those of a batch from `Model.read`."""
    if x.layout != torch.strided or x.shape[1:] != data.input_shape:
        return False
    if data.kind == "images" and x.is_floating_point():
        grey = (x + 1) * 127.5  # a prepared image has whole grey levels, from -1 to 1
        is_whole = bool(((grey - grey.round()).abs() < _SLACK).all())
        return is_whole or (not data.window and bool(x.min() < 0))
    if data.kind == "signals" or data.centres or data.scales:
        return False  # raw and scaled values can look alike, and `PreparedRows` knows the latter
    if data.kind == "text":
        return True
    if data.kind != "table":
        return x.is_floating_point() or (data.kind == "images" and x.dtype == torch.uint8)
    spans = (_spans(data.columns[name], scaled=data.scaled) for name in sorted(data.columns))
    low, high = torch.tensor([span for own in spans for span in own], dtype=torch.float64).T
    is_inside = (x >= low - _SLACK) & (x <= high + _SLACK)
    return x.is_floating_point() and bool((is_inside | (x.isnan() & (not data.scaled))).all())


def _spans(column: Column, *, scaled: bool) -> list[tuple[float, float]]:
    """Return the least and the greatest value of each feature that a column gives."""
    if column.categories:
        return [(0, 1)] * len(column.categories) if scaled else [(0, len(column.categories) - 1)]
    if not scaled:
        return [(-torch.inf, torch.inf)]
    if column.range and column.centre is not None and column.scale:
        low, high = ((end - column.centre) / column.scale for end in column.range)
        return [(low, high)]
    return [(-1, 1)]


def may_be_raw(x: Tensor, data: Data, order: list[str]) -> bool:
    """Return whether a table's tensor has a value near its range in each of these columns."""
    if x.shape[1:] != (len(order),):
        return False
    for name, values in zip(order, x.T, strict=True):
        if name in data.columns and (span := data.columns[name].range):
            distance = (values - sum(span) / 2).abs().nanmedian()
            if distance > 0.75 * (span[1] - span[0]):
                return False
    return True
