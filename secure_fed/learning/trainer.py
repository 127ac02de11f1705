"""The seam between a method, which says what to minimise, and how a party descends."""

import math
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Generator, Tensor
from torch.optim import SGD

from secure_fed.data.rows import Rows, as_input
from secure_fed.errors import InputError
from secure_fed.learning.heads import logits
from secure_fed.learning.objective import Objective
from secure_fed.protocols.derive import digest
from secure_fed.schema.settings import Settings


def pick_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device is cuda, but torch finds no GPU; use --set device=auto")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def seeded(seed: int | None, *context: object) -> Generator:
    """A stream for one use, so that no use depends on what ran before it. None: unrepeatable."""
    number = secrets.randbits(63)
    if seed is not None:
        number = int.from_bytes(digest("learning", seed, *context)[:7], "big")
    return Generator().manual_seed(number)


@contextmanager
def seeding_users_code(settings: Settings, generator: Generator) -> Iterator[None]:
    """A user's dropout and augmentation draw from torch's global stream, so seed that too."""
    if not settings.trains_users_code:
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


def new_optimiser(settings: Settings, job: TrainingJob, parameters: Iterable[Tensor]) -> SGD:
    """SGD with momentum. Over the rounds, the rate follows a cosine or falls by tenths."""
    training = settings.training
    rate = training.target_learning_rate if job.name == "target" else training.learning_rate
    decay = (1 + math.cos(math.pi * (job.round - 1) / settings.rounds)) / 2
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
        settings: Settings,
        party: str,
        seed: int | None,
        on_batch: Callable[[TrainingJob, int], None] = lambda job, rows: None,
    ) -> None:
        self._settings, self._party, self._seed = settings, party, seed
        self._device = pick_device(settings.device)
        self._on_batch = on_batch

    def fit(self, job: TrainingJob, objective: Objective, rows: Rows) -> None:
        def loss(x: Tensor, y: Tensor, generator: Generator) -> Tensor:
            features = objective.views_of(x, generator)
            if objective.extractor:
                features = [objective.extractor(view) for view in features]
            return objective.loss(logits(features[0], objective.head), features[-1], y)

        self.descend(job, objective.parameters(), loss, rows)

    def descend(
        self,
        job: TrainingJob,
        parameters: Iterable[Tensor],
        loss: Callable[[Tensor, Tensor, Generator], Tensor],
        rows: Rows,
    ) -> None:
        """Lower any `loss(x, y, generator)`, even one that ties a batch's rows together."""
        training = self._settings.training
        size = training.target_batch_size if job.name == "target" else training.batch_size
        optimiser = new_optimiser(self._settings, job, parameters)
        generator = seeded(self._seed, self._party, job.name, job.round)
        with seeding_users_code(self._settings, generator):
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
