"""Standardise a table's features under DP, from one noised sum of their moments.

DP clips each row's gradient, which is as long as the row's features. What all rows share, such as
the usual answer to each yes-or-no question, would use up that length and tell no row from another.
So the gradient is taken on centred features of a known typical length. The shared model stays a
head on the study's own features, so nothing of this is needed to predict.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from secure_fed.study.keys.data_keys import Data

# The head's bias is the weight of a constant 1, which uses up the clip norm too. So the features
# are made long beside it, and the loss and the step are scaled down again by `SHRINKAGE`.
SHRINKAGE = 0.4
_ROW_LENGTH = 2.25 / SHRINKAGE  # the gradient of a rare class's row is then about the clip norm
_LEAST_VARIANCE = 0.003  # so that a column which hardly varies is not blown up

# What is assumed before the sum, and how far off that may be. The noise decides which counts more.
_USUAL_VARIANCE, _DOUBT_OF_VARIANCE = 0.2, 0.1
_DOUBT_OF_MEAN, _DOUBT_OF_STATED_MEAN = 0.3, 0.1
_DOUBT_OF_ROWS = 0.1  # as a share of the declared rows


@dataclass(frozen=True)
class Standardisation:
    """The map from features x to (x - centre) / scale, and the matching map of heads."""

    centre: Tensor
    scale: Tensor

    def features(self, x: Tensor) -> Tensor:
        """Standardise rows of the study's features."""
        return (x - self.centre.to(x)) / self.scale.to(x)

    def standard_head(self, head: Tensor) -> Tensor:
        """Return the head that gives the same outputs on standardised rows."""
        weights, bias = head[:, :-1], head[:, -1]
        return torch.column_stack([weights * self.scale, bias + weights @ self.centre])

    def plain_head(self, head: Tensor) -> Tensor:
        """Undo `standard_head`, giving a head on the study's own features."""
        weights = head[:, :-1] / self.scale
        return torch.column_stack([weights, head[:, -1] - weights @ self.centre.to(weights)])


class Moments:
    """Computes what a row adds to the sum of moments, and the standardisation from that sum."""

    def __init__(self, data: Data) -> None:
        columns = [data.columns[name] for name in sorted(data.columns)]
        features = [column for column in columns for _ in column.categories or "1"]
        self._is_number = torch.tensor([not column.categories for column in features])
        self._has_scale = torch.tensor([column.scale is not None for column in features])
        self._usual = torch.tensor([1 / len(c.categories) if c.categories else 0 for c in features])

    def of_rows(self, x: Tensor) -> Tensor:
        """Return each row's features clipped to ±1, the squares of its numbers, and a 1."""
        x = x.cpu().clamp(-1, 1)
        return F.pad(torch.cat([x, x[:, self._is_number].square()], dim=1), (0, 1), value=1)

    def assumed(self) -> Standardisation:
        """Return a standardisation from the study alone, which is used if the sum fails."""
        return self._standardisation(self._usual, torch.tensor(_USUAL_VARIANCE))

    def estimated(self, total: Tensor, noise: float, declared_rows: float) -> Standardisation:
        """Return the standardisation from a sum of `of_rows` with noise of this deviation."""
        total, width = total.float(), len(self._usual)
        share = _blend(torch.tensor(1.0), total[-1] / declared_rows, noise / declared_rows)
        rows = declared_rows * float(share.clamp(min=_DOUBT_OF_ROWS))
        found, error = total[:-1] / rows, noise / rows
        doubt = torch.where(self._has_scale, _DOUBT_OF_STATED_MEAN, _DOUBT_OF_MEAN)
        mean = _blend(self._usual, found[:width], error, doubt).clamp(-1, 1)
        squares = torch.zeros(width).masked_scatter(self._is_number, found[width:])
        measured = (squares - mean.square()).clamp(0, 1)
        variance = _blend(torch.tensor(_USUAL_VARIANCE), measured, error, _DOUBT_OF_VARIANCE)
        return self._standardisation(mean, variance.clamp(min=max(_LEAST_VARIANCE, min(error, 1))))

    def _standardisation(self, mean: Tensor, of_numbers: Tensor) -> Standardisation:
        """Scale each number to the variance of a fair coin. Categories keep their unit."""
        variance = torch.where(self._is_number, of_numbers, (mean * (1 - mean)).clamp(min=0))
        unit = torch.where(self._is_number & ~self._has_scale, 2 * variance.sqrt(), 1)
        length = (variance / unit.square()).sum().clamp(min=_USUAL_VARIANCE).sqrt()
        return Standardisation(mean.float(), (unit * length / _ROW_LENGTH).float())


def _blend(
    assumed: Tensor, measured: Tensor, error: float, doubt: Tensor | float = _DOUBT_OF_ROWS
) -> Tensor:
    """Return the precision-weighted mean of an assumed value and a measured one."""
    return assumed + (measured - assumed) * doubt**2 / (doubt**2 + error**2)
