"""FedSGD at the coordinator: one step of the model for each sum of gradients."""

import torch
from torch import Tensor

from secure_fed.learning.trainer import decay_in
from secure_fed.methods import CoordinatorMethod, Round, Sum
from secure_fed.methods.fedsgd import CENTRE, GRADIENT, MOMENTS, SCALE, standardises
from secure_fed.methods.fedsgd.columns import SHRINKAGE, Moments, Standardisation
from secure_fed.plan.steps import EXTRACTOR
from secure_fed.runtime.coordinator_half import Stage

_MEMORY_OF_SCALE = 0.9
_NOISE_TO_SLOW = 4.0  # a gradient within this many deviations of the noise takes a shorter step


class FedSgdCoordinator(CoordinatorMethod):
    def script(self) -> list[Stage]:
        if standardises(self.terms):
            return [self.moments, self.standardised_gradient]
        return [self.gradient]

    def gradient(self, round_: Round) -> None:
        """Step along the mean gradient, at a rate that decays."""
        if not (total := round_.secure_sum(GRADIENT)):
            return
        training = self.terms.training
        names = [*(EXTRACTOR + name for name, _ in self.terms.network.parameters), "head"]
        parameters = [self.model[name].flatten() for name in names]
        mean = total.values[GRADIENT] / self._rows_in(total)
        direction = self._direction(mean + training.weight_decay * torch.cat(parameters))
        step = -training.learning_rate * decay_in(self.terms, round_.number) * direction
        step[-len(parameters[-1]) :] *= training.head_rate_factor
        for name, part in zip(names, torch.split(step, [len(p) for p in parameters]), strict=True):
            self.add(name, part.view_as(self.model[name]))

    def moments(self, round_: Round) -> None:
        """Settle the centre and the scale of a table's features, in round 1."""
        if round_.number > 1:
            return
        if self.terms.model.start is None:  # noise leaves too few steps to undo a random start
            self.model["head"] = self.extractor.task.first_head(0 * self.model["head"])
        moments = Moments(self.terms.data)
        standard = moments.assumed()
        if total := round_.secure_sum(MOMENTS):
            noise = self.noise_in(total, MOMENTS)
            standard = moments.estimated(total.values[MOMENTS], noise, self._rows_in(total))
        self.model |= {CENTRE: standard.centre, SCALE: standard.scale}

    def standardised_gradient(self, round_: Round) -> None:
        """Step at a constant rate, and end on a mean of all rounds' heads.

        A decaying rate would leave the last model to the last few sums. The mean takes in every
        sum, so more of their noise cancels. It weights each head by its step's number.
        """
        state, training = self.model, self.terms.training
        if total := round_.secure_sum(GRADIENT):
            standard, rows = Standardisation(state[CENTRE], state[SCALE]), self._rows_in(total)
            head = standard.standard_head(state["head"])
            mean = total.values[GRADIENT].view_as(head) / rows
            mean += SHRINKAGE * training.weight_decay * head
            direction = self._direction(mean, self.noise_in(total, GRADIENT) / rows)
            rate = SHRINKAGE * training.learning_rate * training.head_rate_factor
            rate *= decay_in(self.terms, round_.number) if training.decay_every else 1
            self.add("head", standard.plain_head(-rate * direction))
            earlier = state.get("mean_head", state["head"])
            state["mean_head"] = earlier.lerp(state["head"], 2 / (int(state["steps"]) + 1))
        if round_.number == self.terms.rounds:
            state["head"] = state.pop("mean_head", state["head"])

    def _rows_in(self, total: Sum) -> float:
        return sum(map(self.terms.training_rows, total.survivors))

    def _direction(self, gradient: Tensor, noise: float = 0.0) -> Tensor:
        """Return Adam's direction, with one scale for all values so as not to amplify noise.

        So the learning rate is about how far a typical parameter moves, whatever the features.
        """
        state, momentum = self.model, self.terms.training.momentum
        steps = state["steps"] = state.get("steps", torch.tensor(0)) + 1

        def running_mean(name: str, value: Tensor, memory: float) -> Tensor:
            state[name] = memory * state.get(name, 0) + (1 - memory) * value
            return state[name] / (1 - memory ** int(steps))

        square = running_mean("scale", gradient.square().mean(), _MEMORY_OF_SCALE)
        scale = (square + (_NOISE_TO_SLOW * noise) ** 2).sqrt()
        return running_mean("velocity", gradient, momentum) / scale.clamp(min=1e-12)
