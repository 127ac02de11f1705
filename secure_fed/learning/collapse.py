"""Detect, without labels, that training on the target is making a model collapse."""

import torch
from torch import Tensor

from secure_fed.learning.criteria import diversity, information

_LEAST_KEPT = 0.6  # of either measure, in one step
_LEAST_OF_BEST = 0.75, 0.6  # of the run's best diversity, and of its best information
_SLACK = 0.01  # nats: a model that knows nothing yet has nothing to lose


def measures_of(probabilities: Tensor) -> Tensor:
    """Return the diversity and the information of a model's predictions."""
    return torch.tensor([diversity(probabilities), information(probabilities)])


def sign_of_collapse(before: Tensor, after: Tensor, best: Tensor | None = None) -> str | None:
    """Return the sign of collapse between two models' probabilities, or None if there is none.

    `best` holds the highest `measures_of` that the run has had, from the unadapted model on.
    A step may not lower a measure that is far below its best, however small the step is.
    """
    if not after.isfinite().all():
        return "its predictions were not finite"
    was, now = measures_of(before), measures_of(after)
    floor = _LEAST_KEPT * was
    if best is not None:
        floor = floor.maximum(was.minimum(torch.tensor(_LEAST_OF_BEST) * best))
    is_crowded, is_vague = (now < floor - _SLACK).tolist()
    if is_crowded:
        return "its predictions crowded into few classes"
    return "its predictions came to depend little on the row" if is_vague else None
