"""Centroids at the coordinator, which turns the noised class sums into a linear head."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from secure_fed.learning.adaptation import denoised
from secure_fed.learning.heads import logits, margin
from secure_fed.methods import CoordinatorMethod, Round
from secure_fed.methods.centroids import CLASS_SUMS, is_plain_table, weights_in_row
from secure_fed.runtime.coordinator_half import Stage
from secure_fed.study.keys.backbones import FIXED_LENGTH, LINEAR

# The sums say nothing of how a class is spread, so these set how sure of itself the head is.
_VARIANCE_IN_TABLE = 0.25  # of one column within a class, where its range is from -1 to 1
_DIRECTIONS = 30  # among which the variance of unit-length features is taken to be shared
_TIGHTNESS = 0.3, 0.95  # the range of a class's mean length

_LEAST_SIGNAL = 0.1  # a sum's squared length is taken to be this share of its noise's, or more
_NOISE_TO_FILTER = 0.06  # in one value, over a sum's length: there the filtered sums count half


class CentroidsCoordinator(CoordinatorMethod):
    """Keeps the class sums and their noise's variance in `model`. Each round adds to both."""

    def script(self) -> list[Stage]:
        return [self.class_sums]

    def class_sums(self, round_: Round) -> None:
        if not (total := round_.secure_sum(CLASS_SUMS)):
            return
        variance = torch.tensor(self.noise_in(total, CLASS_SUMS) ** 2)
        for name, value in (("sums", total.values[CLASS_SUMS]), ("variance", variance)):
            self.model[name] = self.model.get(name, 0) + value
        head = self._head_of_means() if is_plain_table(self.terms) else self._head_of_directions()
        self.model["head"] = head.float()

    def first_guess(self, features: Tensor) -> Tensor:
        """Blend the head with class sums that are denoised on the target, if noise is high."""
        head = self.model["head"]
        if not self.model.get("variance") or is_plain_table(self.terms):
            return head
        sums, noise = self._sums_and_noise()
        filtered = F.pad(F.normalize(denoised(sums, features, noise)), (0, 1)).float()
        weight = (noise / float(_lengths(sums, noise).mean()) / _NOISE_TO_FILTER) ** 4
        plain, filtered = (each / margin(logits(features, each)) for each in (head, filtered))
        return plain + weight * filtered

    def _sums_and_noise(self) -> tuple[Tensor, float]:
        of_features = weights_in_row(self.terms)[0]
        noise = math.sqrt(self.model["variance"]) / of_features
        return self.model["sums"][:, :-1] / of_features, noise

    def _counts(self) -> Tensor:
        """Return the classes' counts, floored at their noise so that no mean is blown up."""
        of_count = weights_in_row(self.terms)[1]
        least = max(1.0, math.sqrt(self.model["variance"]) / of_count)
        return (self.model["sums"][:, -1] / of_count).clamp(min=least)

    def _head_of_means(self) -> Tensor:
        """Return the Bayes classifier for spherical Gaussians about the classes' means."""
        counts, longest = self._counts(), math.sqrt(len(self.terms.data.columns))
        means = longest * self._sums_and_noise()[0] / counts[:, None]
        bias = (counts / counts.sum()).log() - means.square().sum(1) / (2 * _VARIANCE_IN_TABLE)
        return torch.cat([means / _VARIANCE_IN_TABLE, bias[:, None]], dim=1)

    def _head_of_directions(self) -> Tensor:
        """Return that classifier for means of equal length, which needs no noisy count."""
        model, (sums, noise) = self.terms.model, self._sums_and_noise()
        lengths = _lengths(sums, noise)
        tightness = float((lengths.sum() / self._counts().sum()).clamp(*_TIGHTNESS))
        sureness = _DIRECTIONS * tightness / (1 - tightness**2)
        of_row = math.sqrt(sums.shape[1]) if model.name == LINEAR else FIXED_LENGTH
        # Plain tensors may be of any scale, against which no bias can be set.
        bias = (lengths / lengths.sum()).log() * (model.name != LINEAR)
        return torch.cat([sureness / of_row * sums / lengths[:, None], bias[:, None]], dim=1)


def _lengths(sums: Tensor, noise: float) -> Tensor:
    """Estimate the sums' norms without noise, shrinking gaps that noise could explain."""
    of_noise = sums.shape[1] * noise**2
    squares = sums.square().sum(1) - of_noise
    if noise:
        error = noise**2 * (2 * of_noise + 4 * squares.clamp(min=0))
        between = (squares.var() - error.mean()).clamp(min=0)
        squares = torch.lerp(squares.mean(), squares, between / (between + error))
    return squares.clamp(min=max(_LEAST_SIGNAL * of_noise, _TIGHTNESS[0] ** 2)).sqrt()
