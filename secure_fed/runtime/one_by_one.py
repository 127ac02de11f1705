"""Call a user's function on one row at a time under DP, so that no row depends on another."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from secure_fed.data.rows import Rows
from secure_fed.data.units import Units
from secure_fed.privacy.bounding import Contributions, Values
from secure_fed.privacy.memory import is_out_of_memory, stopping_without_memory


def one_by_one(
    each_row: Callable[[Rows], Contributions], rows: Rows
) -> Iterator[tuple[Contributions, Tensor]]:
    """Yield each row's contribution with its weight.

    A row on which the function fails counts as zero, since refusing the step would tell of it.
    """
    blank = Rows(torch.zeros_like(rows.x[:1]), torch.zeros_like(rows.y[:1]))
    shape, weights = each_row(blank).total().shape, Units.of(rows).weights
    yield Values(torch.zeros(0, *shape)), weights[:0]
    for index in torch.arange(len(rows))[:, None]:
        try:
            own = each_row(rows.take(index)).total()
        except Exception as error:
            if is_out_of_memory(error):  # if a blank row fails too, the machine is at fault
                with stopping_without_memory(1):
                    each_row(blank)
            continue
        if own.shape == shape:
            yield Values(own[None]), weights[index]
