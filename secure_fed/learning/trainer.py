"""The seam between a method, which says what to minimise, and how a party descends."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Generator, Tensor
from torch.optim import SGD

from secure_fed.data.rows import Rows, as_input
from secure_fed.learning.heads import logits
from secure_fed.learning.machine import pick_device, seeded
from secure_fed.learning.objective import Objective
from secure_fed.learning.tasks import task_of
from secure_fed.plan.terms import Recipe


@contextmanager
def seeding_users_code(recipe: Recipe, generator: Generator) -> Iterator[None]:
    """A user's dropout and augmentation draw from torch's global stream, so seed that too."""
    if not recipe.trains_users_code:
        yield
        return
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(int(torch.randint(2**62, (), generator=generator)))
        yield


@dataclass(frozen=True)
class TrainingJob:
    """One spell of training within a round. `target` is the coordinator's."""

    name: str
    round: int
    epochs: int


class Trainer(Protocol):
    def fit(self, job: TrainingJob, objective: Objective, rows: Rows) -> None:
        """Lower the objective on `rows`, by changing its parameters in place."""


def new_optimiser(recipe: Recipe, job: TrainingJob, parameters: Iterable[Tensor]) -> SGD:
    """SGD with momentum. Over the rounds, the rate follows a cosine or falls by tenths."""
    training = recipe.training
    rate = training.target_learning_rate if job.name == "target" else training.learning_rate
    decay = (1 + math.cos(math.pi * (job.round - 1) / recipe.rounds)) / 2
    if training.decay_every:
        decay = 0.1 ** ((job.round - 1) // training.decay_every)
    return SGD(
        parameters,
        rate * decay,
        training.momentum,
        weight_decay=training.weight_decay,
        foreach=True,
    )


class SgdTrainer:
    """Shuffled batches, and no privacy."""

    def __init__(
        self,
        recipe: Recipe,
        party: str,
        seed: int | None,
        on_batch: Callable[[TrainingJob, int], None] = lambda job, rows: None,
    ) -> None:
        self._recipe, self._party, self._seed = recipe, party, seed
        self._device = pick_device(recipe.device)
        self._on_batch = on_batch

    def fit(self, job: TrainingJob, objective: Objective, rows: Rows) -> None:
        def loss(x: Tensor, y: Tensor, generator: Generator) -> Tensor:
            features = objective.views_of(x, generator)
            if objective.extractor:
                features = [objective.extractor(view) for view in features]
            own = logits(features[0], objective.head)
            of_rows = objective.loss(task.loss, own, features[-1], y)
            return of_rows + objective.penalty(parameters) if objective.penalty else of_rows

        task, parameters = task_of(self._recipe.data), objective.parameters()
        self.descend(job, parameters, loss, rows)

    def descend(
        self,
        job: TrainingJob,
        parameters: Iterable[Tensor],
        loss: Callable[[Tensor, Tensor, Generator], Tensor],
        rows: Rows,
    ) -> None:
        """Lower any `loss(x, y, generator)`, even one that ties a batch's rows together."""
        training = self._recipe.training
        size = training.target_batch_size if job.name == "target" else training.batch_size
        optimiser = new_optimiser(self._recipe, job, parameters)
        generator = seeded(self._seed, self._party, job.name, job.round)
        with seeding_users_code(self._recipe, generator):
            for _ in range(job.epochs):
                order = torch.randperm(len(rows), generator=generator)
                # Even batches: a last one of a row or two would give a wild step.
                for indices in order.tensor_split(math.ceil(len(rows) / size)):
                    taken = rows.take(indices)
                    x, y = as_input(taken.x.to(self._device)), taken.y.to(self._device)
                    torch.autograd.backward(loss(x, y, generator))
                    optimiser.step()
                    optimiser.zero_grad()
                    self._on_batch(job, len(indices))
