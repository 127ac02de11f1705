"""The interface of a trainer, which minimises a method's objective, and the one without DP."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Generator, Tensor
from torch.optim import SGD, AdamW, Optimizer

from secure_fed.data.rows import Rows, as_input
from secure_fed.data.units import Units
from secure_fed.learning.losses import balanced
from secure_fed.learning.machine import pick_device, seeded
from secure_fed.learning.objective import Objective, RowLoss
from secure_fed.learning.patches import Patches
from secure_fed.plan.terms import Recipe

_FLAT_ROWS_AT_A_TIME = 4096
_ADAM_SECOND_MOMENT = 0.999
_VERY_UNEVEN = 5  # the largest class over the smallest


@contextmanager
def seeding_users_code(recipe: Recipe, generator: Generator) -> Iterator[None]:
    """Seed torch's global generator, from which a user's dropout and augmentation draw."""
    if not recipe.trains_users_code:
        yield
        return
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(int(torch.randint(2**62, (), generator=generator)))
        yield


@dataclass(frozen=True)
class TrainingJob:
    """One call to train within a round. The coordinator's is named `target`."""

    name: str
    round: int
    epochs: int


OnBatch = Callable[[TrainingJob, int], None]  # is told the number of rows after each batch


def ignore_batch(job: TrainingJob, rows: int) -> None:
    pass


class Trainer(Protocol):
    def fit(self, job: TrainingJob, objective: Objective, rows: Rows) -> None:
        """Minimise the objective on `rows`, changing its parameters in place."""

    def gradient(self, job: TrainingJob, objective: Objective, rows: Rows) -> Tensor:
        """Return the summed gradient of the losses, flat and in float64, without a penalty."""


def decay_in(recipe: Recipe, round_: int) -> float:
    """Return the learning rate's factor in this round, on a cosine or a step schedule."""
    if every := recipe.training.decay_every:
        return 0.1 ** ((round_ - 1) // every)
    return (1 + math.cos(math.pi * (round_ - 1) / recipe.rounds)) / 2


def new_optimiser(
    recipe: Recipe, job: TrainingJob, parameters: Iterable[Tensor], head: Tensor | None = None
) -> Optimizer:
    """Return the study's optimiser at this round's rate. The `head` gets a rate of its own.

    Its running means start anew in each job, so that none of them needs to be stored or summed.
    """
    training = recipe.training
    rate = training.target_learning_rate if job.name == "target" else training.learning_rate
    rate *= decay_in(recipe, job.round)
    groups: list[dict[str, Any]] = [{"params": [p for p in parameters if p is not head]}]
    if head is not None:
        groups.append({"params": [head], "lr": rate * training.head_rate_factor})
    if training.optimizer == "adam":
        betas = training.momentum, _ADAM_SECOND_MOMENT
        return AdamW(groups, rate, betas, weight_decay=training.weight_decay, foreach=True)
    return SGD(groups, rate, training.momentum, weight_decay=training.weight_decay, foreach=True)


class SgdTrainer:
    """Trains by SGD or Adam on shuffled batches, without DP."""

    def __init__(
        self, recipe: Recipe, party: str, seed: int | None, on_batch: OnBatch = ignore_batch
    ) -> None:
        self._recipe, self._party, self._seed = recipe, party, seed
        self._device = pick_device(recipe.device)
        self._on_batch, self._patches = on_batch, Patches(recipe)

    def fit(self, job: TrainingJob, objective: Objective, rows: Rows) -> None:
        def loss(x: Tensor, y: Tensor, generator: Generator) -> Tensor:
            of_rows = objective.on_batch(form, of_task, x, y, generator)
            return of_rows + objective.penalty(parameters) if objective.penalty else of_rows

        of_task, parameters = self._loss(job, rows), objective.parameters()
        size, form = self._batch_size(job), self._recipe.task.head
        if objective.half is not None:
            # The halves never change: sums over changing halves would be equations in the rows.
            order = torch.randperm(len(rows), generator=seeded(self._recipe.seed, "halves"))
            # A site's only row goes into both halves.
            rows, size = rows.take(order.tensor_split(2)[objective.half % len(rows)]), size / 2
        if form.ignores_features(objective.head):
            # Take at least two steps from a head that ignores the features. One step would be
            # the classes' exact shares of the rows, for which a total of small sites can be solved.
            size = min(size, len(rows) / 2)
        self.descend(job, parameters, loss, rows, objective.head, size)

    def _loss(self, job: TrainingJob, rows: Rows) -> RowLoss:
        """Return the task's loss, adjusted for the site's class counts, which stay local."""
        recipe, plain = self._recipe, self._recipe.task.loss
        is_wanted = recipe.training.balance_classes and recipe.task.has_classes
        if not is_wanted or job.name == "target":
            return plain
        counts = torch.bincount(rows.y, minlength=recipe.outputs)
        # A head on frozen features converges, and so would learn even a slight imbalance.
        matters = recipe.model.freeze == "all" or counts.max() > _VERY_UNEVEN * counts.min()
        return balanced(plain, counts) if matters else plain

    def _batch(self, rows: Rows, generator: Generator) -> tuple[Tensor, Tensor]:
        return self._patches(as_input(rows.x.to(self._device)), rows.y.to(self._device), generator)

    def _batch_size(self, job: TrainingJob) -> float:
        training = self._recipe.training
        return training.target_batch_size if job.name == "target" else training.batch_size

    def gradient(self, job: TrainingJob, objective: Objective, rows: Rows) -> Tensor:
        task, parameters = self._recipe.task, objective.parameters()
        total = torch.zeros(sum(p.numel() for p in parameters), dtype=torch.float64)
        weights, generator = Units.of(rows).weights, seeded(self._seed, self._party, job.round)
        size = self._recipe.training.batch_size if rows.x.ndim > 2 else _FLAT_ROWS_AT_A_TIME
        with seeding_users_code(self._recipe, generator):
            # A batch has one loss, so its rows must weigh alike.
            for weight in torch.unique(weights):
                for indices in torch.split((weights == weight).nonzero()[:, 0], size):
                    x, y = self._batch(rows.take(indices), generator)
                    mean = objective.on_batch(task.head, task.loss, x, y, generator)
                    found = torch.autograd.grad(mean, parameters, materialize_grads=True)
                    flat = torch.cat([each.to_dense().flatten() for each in found]).cpu()
                    total += weight * len(indices) * flat.double()
                    self._on_batch(job, len(indices))
        return total

    def descend(
        self,
        job: TrainingJob,
        parameters: Iterable[Tensor],
        loss: Callable[[Tensor, Tensor, Generator], Tensor],
        rows: Rows,
        head: Tensor | None = None,
        batch_size: float | None = None,
    ) -> None:
        """Minimise any `loss(x, y, generator)`, even one that ties a batch's rows together."""
        size = max(1, batch_size or self._batch_size(job))
        optimiser = new_optimiser(self._recipe, job, parameters, head)
        generator = seeded(self._seed, self._party, job.name, job.round)
        with seeding_users_code(self._recipe, generator):
            for _ in range(job.epochs):
                order = torch.randperm(len(rows), generator=generator)
                # Even batches: a last one of a row or two would give a wild step.
                for indices in order.tensor_split(math.ceil(len(rows) / size)):
                    x, y = self._batch(rows.take(indices), generator)
                    torch.autograd.backward(loss(x, y, generator))
                    optimiser.step()
                    optimiser.zero_grad()
                    self._on_batch(job, len(indices))
