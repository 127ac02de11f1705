"""Compute on rows so that what one row gives depends on no other row.

A network that keeps rows apart in exact arithmetic does not in floating point: a kernel rounds
by the batch's size and by a row's place in it, and crafted weights can blow that up until every
row's result turns on whether one row is there. So all batches have one size, and each row draws
its own slot in the batch. A batch takes the next row of each slot, and idle slots are padded.

A user's code might mix rows, or remember them. It gets one row at a time, with randomness of its
own, and its modules are put back as they were after each.

A row that fails counts as zero, since stopping would tell of that row. A machine that fails must
stop, or it would send nothing but noise. A batch of blank rows tells the two apart: it runs before
any real row, and again whenever memory runs out.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import Generator, Tensor

from secure_fed.data.rows import Rows
from secure_fed.privacy.memory import is_out_of_memory, stopping_without_memory
from secure_fed.privacy.randomness import SecureRandom
from secure_fed.privacy.snapshot import Snapshot

Result = TypeVar("Result")

# On a CPU, a smaller batch of images costs more calls, and a larger one costs more padding.
_BATCH_OF_IMAGES, _BATCH_OF_SMALL_IMAGES = 8, 16
_SMALL_IMAGE = 3 * 32 * 32  # values
_VALUES_AT_A_TIME = 2**19

log = logging.getLogger("secure_fed")


def batch_size_for(shape: Sequence[int], device: torch.device, most: int) -> int:
    """Return the batch size for rows of this shape. It must not depend on how many there are."""
    if device.type != "cpu" or len(shape) < 3:
        return most
    values = math.prod(shape)
    quickest = _BATCH_OF_SMALL_IMAGES if values <= _SMALL_IMAGE else _BATCH_OF_IMAGES
    return max(1, min(most, quickest, _VALUES_AT_A_TIME // values))


class FixedBatches:
    """Runs a function on batches of one size. Any `users_code` is restored after each row."""

    def __init__(self, count: int, users_code: Sequence[object] = ()) -> None:
        self._count, self._users_code = 1 if users_code else count, users_code
        self._random, self._warned, self._has_run = SecureRandom(), False, False

    def run(
        self, compute: Callable[[Rows, Tensor, Generator], Result], rows: Rows, chosen: Tensor
    ) -> Iterator[tuple[Tensor, Result]]:
        """Yield the indices of each batch of the `chosen` rows, with what `compute` gave.

        `compute` gets a padded batch, the slots that are in use, and a generator. A row on which
        it raises is left out, and changes nothing for the others.

        Raises:
            InputError: If the machine has no memory for a batch of blank rows. Any other error
                on that batch is raised as it is.
        """
        snapshot = Snapshot(self._users_code)

        def attempt(batch: Rows, slots: Tensor, state: Tensor) -> Result:
            generator = Generator()
            generator.set_state(state)
            if self._users_code:
                self._random.reseed_torch()
            try:
                return compute(batch, slots, generator)
            finally:
                snapshot.restore()

        with ExitStack() as stack:
            if self._users_code:
                stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
            if not self._has_run:
                self._try_blank_rows(attempt, rows)
            waiting = [(*b, self._random.generator_state(), False) for b in self._deal(chosen)]
            while waiting:
                indices, slots, state, is_retry = waiting.pop()
                # The padding is a row of the batch, so that it cannot fail where they do not.
                taken = rows.take(indices[:1].expand(self._count).index_copy(0, slots, indices))
                try:
                    result = attempt(taken, slots, state)
                except (Exception, SystemExit) as error:
                    failure, lacks_memory = type(error).__name__, is_out_of_memory(error)
                else:
                    yield indices, result
                    continue
                if lacks_memory:  # only here has the error let go of the failed batch's tensors
                    self._try_blank_rows(attempt, rows)
                if len(indices) > 1 or (lacks_memory and not is_retry):
                    # Each row goes again in its own slot, with the same draws.
                    singly = zip(indices[:, None], slots[:, None], strict=True)
                    waiting += [(*one, state, len(indices) == 1) for one in singly]
                else:
                    self.warn(f"raised {failure}")

    def _try_blank_rows(
        self, attempt: Callable[[Rows, Tensor, Tensor], object], like: Rows
    ) -> None:
        """Compute on a full batch of zeros, whose failure cannot be any real row's fault."""
        x, y = (v.new_zeros(self._count, *v.shape[1:]) for v in (like.x, like.y))
        with stopping_without_memory(self._count):
            attempt(Rows(x, y), torch.arange(self._count), Generator().get_state())
        self._has_run = True

    def _deal(self, chosen: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        if len(chosen) == 0:
            return
        slots, order = self._random.integers(len(chosen), self._count).sort(stable=True)
        turns = torch.arange(len(slots)) - torch.searchsorted(slots, slots)
        by_turn, sizes = turns.argsort(stable=True), turns.bincount().tolist()
        indices = torch.split(chosen[order[by_turn]], sizes)
        yield from zip(indices, torch.split(slots[by_turn], sizes), strict=True)

    def warn(self, what: str) -> None:
        """Log one warning at the site. It omits the error's text, which may quote the row."""
        if not self._warned:
            log.warning("the model %s on a row; under DP, such a row counts as zero", what)
        self._warned = True
