"""Try a user's network on made-up rows, to see that clipping treats each row by itself."""

import torch
from torch import Tensor, nn

from secure_fed.data.read import input_shape
from secure_fed.data.rows import Rows
from secure_fed.errors import InputError
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.objective import Objective
from secure_fed.learning.trainer import seeded
from secure_fed.privacy.clipping import add_clipped_gradients
from secure_fed.study.settings import Settings

_ROWS = 5
_NORM = 1e-3  # so small that every row is clipped


def check_independent(settings: Settings) -> None:
    """Refuse it unless a batch's clipped gradient is the sum of its rows' own.

    That fails if `forward` mixes rows, or if a layer's first axis is not the rows.
    """
    extractor = Extractor(settings.model_copy(update={"device": "cpu", "precision": "full"}))
    for layer in extractor.module.modules():
        if isinstance(layer, nn.modules.dropout._DropoutNd):
            layer.eval()
    objective = Objective(extractor, extractor.trainable(extractor.initial_head))
    x = torch.rand(_ROWS, *input_shape(settings.data), generator=seeded(0)) * 2 - 1

    def clipped(batches: list[Rows]) -> Tensor:
        sums = [torch.zeros_like(parameter) for parameter in objective.parameters()]
        for parameter, total in zip(objective.parameters(), sums, strict=True):
            parameter.grad = total
        for rows in batches:
            add_clipped_gradients(objective, [extractor.prepare(rows.x)], rows.y, _NORM)
        return torch.cat([total.flatten() for total in sums])

    rows = Rows(x, torch.arange(_ROWS) % 2)
    try:
        apart = clipped([rows.take(one) for one in torch.arange(_ROWS)[:, None]])
        sound = bool(torch.dist(clipped([rows]), apart) < 1e-3 * _NORM)
    except RuntimeError:
        sound = False
    if not sound:
        raise InputError(
            f"model.extractor {settings.model.extractor} gives a row another gradient in a batch "
            "than alone, which DP cannot cover; keep rows apart and on each layer's first axis, "
            "and draw randomness through nn.Dropout only"
        )
