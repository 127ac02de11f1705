"""What the coordinator's halves of all methods share.

A method is a script of stages. A stage asks for at most one secure sum, and all that it
leaves for later stages is in `model` and `carry`, which are checkpointed after it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from torch import Tensor

from secure_fed.learning.collapse import sign_of_collapse
from secure_fed.learning.extractor import PREFIX, Extractor, Tensors
from secure_fed.learning.heads import ensemble_head
from secure_fed.learning.trainer import SgdTrainer
from secure_fed.schema.settings import Settings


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

    def secure_sum(self, step: str) -> Sum | None:
        """Broadcast what the step declares, from the method's `model`, `carry` and target, and sum.

        None if the sum fails, or if the study or the round's history leaves the step out.
        """

    def report(self, name: str, value: Any) -> None: ...


Stage = Callable[[Round], None]


class Method:
    def __init__(self, settings: Settings, target: Tensor | None, trainer: SgdTrainer) -> None:
        """`target` is the target's inputs alone: no method ever holds its labels."""
        self.settings, self.trainer, self.raw_target = settings, trainer, target
        self.sites = len(settings.sites)
        self.extractor = Extractor(settings)
        self.model: Tensors = self.extractor.state() | {"head": self.extractor.initial_head}
        self.carry: Tensors = {}  # emptied at the end of each round

    @cached_property
    def target(self) -> Tensor:
        assert self.raw_target is not None
        return self.extractor.prepare(self.raw_target)

    def script(self) -> list[Stage]:
        raise NotImplementedError

    def on_target(self, model: Tensors) -> Tensor:
        """A model's probabilities for the target's rows. It is left loaded."""
        self.extractor.load(model)
        return self.extractor.probabilities(self.target, ensemble_head(model, self.sites))

    def keep_target_step(self, round_: Round, before: Tensor, changes: Tensors) -> None:
        """Take the changes into the model, unless its predictions collapse from `before`."""
        if sign := self._sign_of_ruin(before, changes):
            round_.report("target_step_undone", sign)
        else:
            self.model = self.model | changes

    def _sign_of_ruin(self, before: Tensor, changes: Tensors) -> str | None:
        for name in changes.keys() - self.extractor.statistics:
            moved = changes[name] - self.model.get(name, self.model["head"])
            if (moved.abs() > self.settings.aggregation.update_bound).any():
                return "a parameter moved further than aggregation.update_bound"
        return sign_of_collapse(before, self.on_target(self.model | changes))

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
