"""What the coordinator's halves of all methods share.

A method is a script of stages. A stage asks for at most one secure sum, and all that it
leaves for later stages is in `model` and `carry`, which are checkpointed after it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from secure_fed.learning.extractor import PREFIX, Extractor, Tensors
from secure_fed.learning.trainer import SgdTrainer
from secure_fed.study.settings import Settings


@dataclass(frozen=True)
class Sum:
    values: Tensors
    survivors: tuple[str, ...]
    group_sizes: tuple[float, float] | None = None

    def mean(self, name: str) -> Tensor:
        return self.values[name] / len(self.survivors)


class Round(Protocol):
    """What a stage can do with the sites."""

    @property
    def number(self) -> int: ...

    def secure_sum(
        self,
        step: str,
        notes: Mapping[str, Tensor] | None = None,
        *,
        target: Tensor | None = None,
        present: Sequence[str] = (),
    ) -> Sum | None:
        """Broadcast the model and `notes`, and sum the step's tensors.

        None if the sum fails, or if the study leaves the step out of this round.
        """

    def report(self, name: str, value: Any) -> None: ...


Stage = Callable[[Round], None]


class Method:
    def __init__(self, settings: Settings, target: Tensor | None, trainer: SgdTrainer) -> None:
        """`target` is the target's inputs alone: no method ever holds its labels."""
        self.settings, self.trainer, self._target = settings, trainer, target
        self.sites = len(settings.sites)
        self.extractor = Extractor(settings)
        self.model: Tensors = self.extractor.state() | {"head": self.extractor.initial_head}
        self.carry: Tensors = {}  # emptied at the end of each round

    @property
    def target(self) -> Tensor:
        assert self._target is not None
        return self._target

    def script(self) -> list[Stage]:
        raise NotImplementedError

    def add_to_extractor(self, total: Sum, total_weight: float | None = None) -> None:
        """G += Σ u·ΔG / contributors, or over `total_weight` where the weights are public."""
        contributors = len(total.survivors)
        divisor = total_weight or contributors
        for name, summed in total.values.items():
            if name.startswith(PREFIX):
                unweighted = name in self.extractor.statistics
                self.add(name, summed / (contributors if unweighted else divisor))
                if name.endswith("running_var"):  # rounding can take a tiny variance below zero
                    self.model[name].clamp_(min=0)

    def add(self, name: str, delta: Tensor) -> None:
        self.model[name] = (self.model[name] + delta).float()
