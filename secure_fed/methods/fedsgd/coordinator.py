"""FedSGD at the coordinator: one step of the model for each sum of gradients."""

import torch
from torch import Tensor

from secure_fed.learning.trainer import decay_in
from secure_fed.methods import CoordinatorMethod, Round
from secure_fed.methods.fedsgd import GRADIENT
from secure_fed.plan.steps import EXTRACTOR
from secure_fed.runtime.coordinator_half import Stage

_MEMORY_OF_SCALE = 0.9


class FedSgdCoordinator(CoordinatorMethod):
    def script(self) -> list[Stage]:
        return [self.gradient]

    def gradient(self, round_: Round) -> None:
        if not (total := round_.secure_sum(GRADIENT)):
            return
        training = self.terms.training
        names = [*(EXTRACTOR + name for name, _ in self.terms.network.parameters), "head"]
        parameters = [self.model[name].flatten() for name in names]
        mean = total.values[GRADIENT] / sum(map(self.terms.training_rows, total.survivors))
        direction = self._direction(mean + training.weight_decay * torch.cat(parameters))
        step = -training.learning_rate * decay_in(self.terms, round_.number) * direction
        step[-len(parameters[-1]) :] *= training.head_rate_factor
        for name, part in zip(names, torch.split(step, [len(p) for p in parameters]), strict=True):
            self.add(name, part.view_as(self.model[name]))

    def _direction(self, gradient: Tensor) -> Tensor:
        """Adam's, but with one scale for all values, so that it does not blow up their noise.

        So the learning rate is about how far a typical parameter moves, whatever the features.
        """
        state, momentum = self.model, self.terms.training.momentum
        steps = state["steps"] = state.get("steps", torch.tensor(0)) + 1

        def running_mean(name: str, value: Tensor, memory: float) -> Tensor:
            state[name] = memory * state.get(name, 0) + (1 - memory) * value
            return state[name] / (1 - memory ** int(steps))

        scale = running_mean("scale", gradient.square().mean(), _MEMORY_OF_SCALE).sqrt()
        return running_mean("velocity", gradient, momentum) / scale.clamp(min=1e-12)
