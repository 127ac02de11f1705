"""DP-SGD: Poisson samples of rows or of whole patients, clipped gradients, Gaussian noise."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor

from secure_fed import plugins
from secure_fed.data.rows import Rows, as_input
from secure_fed.data.units import Units
from secure_fed.learning.machine import pick_device
from secure_fed.learning.objective import Objective
from secure_fed.learning.patches import Patches
from secure_fed.learning.trainer import OnBatch, TrainingJob, ignore_batch, new_optimiser
from secure_fed.plan.terms import Recipe
from secure_fed.privacy.account import Account
from secure_fed.privacy.bounding import Contributions
from secure_fed.privacy.clipped_sum import ClippedSum
from secure_fed.privacy.fixed_batches import FixedBatches, batch_size_for
from secure_fed.privacy.gradients import gradient_of_one, gradients_of_batch


class PrivateTrainer:
    def __init__(
        self,
        recipe: Recipe,
        declared_rows: float,
        account: Account,
        on_batch: OnBatch = ignore_batch,
    ) -> None:
        self._recipe, self._account, self._on_batch = recipe, account, on_batch
        self._rows, self._device = declared_rows, pick_device(recipe.device)

    def fit(self, job: TrainingJob, objective: Objective, rows: Rows) -> None:
        """Run DP-SGD. The steps, rate and divisor follow from the study, never from `rows`."""
        release, random = self._account.spend(job.name, job.round), self._account.random
        parameters, units = objective.parameters(), Units.of(rows)
        clipped_sum = self._clipper(objective, rows, units, release.sensitivity)
        optimiser = new_optimiser(self._recipe, job, parameters, objective.head)
        for _ in range(release.per_round):
            sample = units.rows_of(random.poisson_sample(units.count, release.sampling_rate))
            # An empty sample takes its step of noise too.
            for parameter, total in zip(parameters, clipped_sum(sample), strict=True):
                random.add_noise(total, release.noise_multiplier * release.sensitivity)
                total.div_(release.sampling_rate * self._rows)
                parameter.grad = total.to(parameter.dtype, copy=True)
            if objective.penalty:
                torch.autograd.backward(objective.penalty(parameters))
            optimiser.step()
            optimiser.zero_grad()
            self._on_batch(job, len(sample))

    def gradient(self, job: TrainingJob, objective: Objective, rows: Rows) -> Tensor:
        """Return the flat sum of all clipped gradients. The caller must add the noise."""
        bound = self._account.plan[job.name].sensitivity
        totals = self._clipper(objective, rows, Units.of(rows), bound)(torch.arange(len(rows)))
        self._on_batch(job, len(rows))
        return torch.cat([total.flatten() for total in totals]).cpu()

    def _clipper(
        self, objective: Objective, rows: Rows, units: Units, bound: float
    ) -> Callable[[Tensor], list[Tensor]]:
        """Return a function that sums the chosen rows' clipped gradients, for each parameter."""
        recipe, task, extractor = self._recipe, self._recipe.task, objective.extractor
        users_code: list[object] = []
        if extractor and extractor.trains_users_module:
            users_code.append(extractor.module)
        has_views = objective.views != "plain" or task.has_masks
        if extractor and recipe.training.strong_view and has_views:
            users_code.append(plugins.find(recipe.training.strong_view, "training.strong_view"))
        has_adapters = extractor is not None and extractor.has_adapters
        most = 1 if has_adapters else recipe.physical_batch_size
        fixed = FixedBatches(batch_size_for(rows.x.shape[1:], self._device, most), users_code)
        parameters, patches = objective.parameters(), Patches(recipe)

        def compute(batch: Rows, wanted: Tensor, generator: Generator) -> list[Contributions]:
            x, y = patches(as_input(batch.x.to(self._device)), batch.y.to(self._device), generator)
            views = objective.views_of(x, generator)
            if has_adapters or (extractor and extractor.trains_users_module):
                return gradient_of_one(objective, task, views, y)
            return gradients_of_batch(objective, task, views, y, wanted)

        def clipped_sum(chosen: Tensor) -> list[Tensor]:
            total = ClippedSum(parameters, bound)
            for indices, parts in fixed.run(compute, rows, chosen):
                total.add(parts, units.weights[indices])
            totals = total.finish()
            if total.left_out:
                fixed.warn("gave a gradient that is not finite")
            return totals

        return clipped_sum
