"""DP-SGD: Poisson samples, clipped rows, Gaussian noise."""

from collections.abc import Callable

import torch

from secure_fed.data.rows import Rows, as_input
from secure_fed.learning.objective import Objective
from secure_fed.learning.trainer import (
    Phase,
    new_optimiser,
    pick_device,
    seeded,
    seeding_users_code,
)
from secure_fed.privacy.account import Account
from secure_fed.privacy.clipping import add_clipped_gradients
from secure_fed.privacy.releases import training_rows
from secure_fed.study.settings import Settings


class PrivateTrainer:
    def __init__(
        self,
        settings: Settings,
        site: str,
        account: Account,
        on_batch: Callable[[Phase, int], None] = lambda phase, rows: None,
    ) -> None:
        self._settings, self._account, self._on_batch = settings, account, on_batch
        self._rows, self._device = training_rows(settings, site), pick_device(settings.device)

    def fit(self, phase: Phase, objective: Objective, rows: Rows) -> None:
        with seeding_users_code(self._settings, seeded(None)):
            self._fit(phase, objective, rows)

    def _fit(self, phase: Phase, objective: Objective, rows: Rows) -> None:
        """The steps, the rate and the divisor follow from the study, never from `rows`."""
        release, random = self._account.spend(phase.name, phase.round), self._account.random
        parameters, generator = objective.parameters(), seeded(None)  # for augmenting only
        optimiser = new_optimiser(self._settings, phase, parameters)
        sums = [torch.zeros_like(parameter) for parameter in parameters]
        for parameter, total in zip(parameters, sums, strict=True):
            parameter.grad = total
        for _ in range(release.per_round):
            sample = random.poisson_sample(len(rows), release.sampling_rate)
            for indices in torch.split(sample, self._settings.privacy.physical_batch_size):
                if len(indices):
                    taken = rows.take(indices)
                    views = objective.views_of(as_input(taken.x.to(self._device)), generator)
                    y = taken.y.to(self._device)
                    add_clipped_gradients(objective, views, y, release.sensitivity)
            for total in sums:  # an empty sample takes its step of noise too
                random.add_noise(total, release.noise_multiplier * release.sensitivity)
                total.div_(release.sampling_rate * self._rows)
            optimiser.step()
            optimiser.zero_grad(set_to_none=False)
            self._on_batch(phase, len(sample))
        optimiser.zero_grad()
