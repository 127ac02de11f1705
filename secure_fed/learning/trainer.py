"""The seam between a method, which says what to minimise, and how a party descends."""

import math
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Generator, Tensor

from protocols.derive import digest
from secure_fed.data.rows import Rows, as_input
from secure_fed.errors import InputError
from secure_fed.learning.augment import strong_view
from secure_fed.study.settings import Settings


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


@dataclass(frozen=True)
class Batch:
    x: Tensor
    y: Tensor
    generator: Generator

    def strong(self) -> Tensor:
        return strong_view(self.x, self.generator)

    def half_strong(self) -> Tensor:
        half = len(self.x) // 2
        return torch.cat([self.x[:half], strong_view(self.x[half:], self.generator)])


@dataclass(frozen=True)
class Phase:
    """One spell of training within a round."""

    name: str
    round: int
    epochs: int


class Trainer(Protocol):
    def fit(
        self,
        phase: Phase,
        parameters: Iterable[Tensor],
        loss: Callable[[Batch], Tensor],
        rows: Rows,
    ) -> None:
        """Lower `loss` on `rows` by changing `parameters` in place."""


class SgdTrainer:
    """SGD with momentum. The rate follows a cosine over the rounds."""

    def __init__(
        self,
        settings: Settings,
        party: str,
        seed: int | None,
        on_batch: Callable[[Phase, int], None] = lambda phase, rows: None,
    ) -> None:
        self._settings, self._party, self._seed = settings, party, seed
        self._device = pick_device(settings.device)
        self._on_batch = on_batch

    def fit(
        self,
        phase: Phase,
        parameters: Iterable[Tensor],
        loss: Callable[[Batch], Tensor],
        rows: Rows,
    ) -> None:
        training = self._settings.training
        decay = (1 + math.cos(math.pi * (phase.round - 1) / self._settings.rounds)) / 2
        optimiser = torch.optim.SGD(
            parameters,
            lr=training.learning_rate * decay,
            momentum=training.momentum,
            weight_decay=training.weight_decay,
            foreach=True,
        )
        generator = seeded(self._seed, self._party, phase.name, phase.round)
        for _ in range(phase.epochs):
            order = torch.randperm(len(rows), generator=generator)
            # Even batches: a last one of a row or two would give a wild step.
            for indices in order.tensor_split(math.ceil(len(rows) / training.batch_size)):
                taken = rows.take(indices)
                x, y = as_input(taken.x.to(self._device)), taken.y.to(self._device)
                optimiser.zero_grad()
                torch.autograd.backward(loss(Batch(x, y, generator)))
                optimiser.step()
                self._on_batch(phase, len(indices))
