"""The base class of a built-in analysis at the coordinator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from secure_fed.analyses.inference.halves import NOISE, Arrays, floats
from secure_fed.analyses.inference.limbs import join
from secure_fed.methods import CoordinatorHalf, Round, Section
from secure_fed.plan.plan import Plan
from secure_fed.plan.view import PROPENSITY
from secure_fed.runtime.coordinator_half import OpenedSum, Stage

Request = Mapping[str, ArrayLike] | None  # a step's fields, or None if its sum is not needed

_EARLIER = "earlier fit"


class Solver(CoordinatorHalf, ABC):
    """Works out, from the sums that have opened, what to ask for next and what to publish.

    A subclass keeps no state of its own, so a run resumes from the sums that are saved in `model`.
    It defines `request`, `finished` and `results`.
    """

    steps: ClassVar[tuple[str, ...]]  # a round's, in order; those that the plan lacks are skipped

    def __init__(self, plan: Plan, target: Any) -> None:
        super().__init__(plan, target)
        fields, self._declared = plan.declaration.own_model(plan), {s.name for s in plan.steps}
        self.model = floats({field.name: np.zeros(field.shape) for field in fields})

    def weigh_by(self, earlier: "Solver") -> None:
        """Take the fit of the logistic regression that `weights` names, once it has converged.

        Call it before this analysis's first sum. Each broadcast then carries the fit to the sites.
        """
        cohort, sites = earlier.opened("cohort")[0], len(self.terms.sites)
        count, treated, _ = join(cohort["moments"], sites)[-2]
        model = earlier.model
        intercept = model["intercepts"][0] - model["means"] @ model["coefficients"]
        fitted = [float(treated / count), intercept, *model["coefficients"]]
        self.model |= floats({_EARLIER: fitted})

    @abstractmethod
    def request(self, step: str) -> Request:
        """Return the fields to broadcast for this step's next sum, or None to leave it out."""

    def local_releases(self, step: str) -> Sequence[str]:
        """Return the step's releases that stay at the sites. Their noise is recorded too."""
        return ()

    def model_after(self, step: str, *, is_last_round: bool) -> Arrays:
        """Return the formula's tensors, if they are settled once this step has been asked for."""
        return {}

    def absences(self) -> list[Section]:
        """Return a section for the report if a sum lacked a site, as one may under DP."""
        fewest = min(int(total["sites"]) for step in self.steps for total in self.opened(step))
        sites = len(self.terms.sites)
        text = (
            f"A sum opened with only {fewest} of the {sites} sites, and the results stand "
            "for the sites that were in each sum. See Dropouts, below."
        )
        return [Section("Absent sites", [text])] if fewest < sites else []

    def script(self) -> list[Stage]:
        return [self._stage(step) for step in self.steps if step in self._declared]

    def _stage(self, step: str) -> Stage:
        def stage(round_: Round) -> None:
            if (fields := self.fields_for(step)) is not None:
                self.carry = fields
                if total := round_.secure_sum(step):
                    self.keep_sum(step, fields, total, partial(self.noise_in, total))
                self.settle(step, round_.number)

        stage.__name__ = step  # the metrics and the progress display show it
        return stage

    def fields_for(self, step: str) -> Arrays | None:
        """Return the `request` as it is broadcast, with any fit that gives the weights."""
        if (fields := self.request(step)) is None:
            return None
        is_weighted = self.terms.view and self.terms.view.propensity
        return floats(fields) | ({PROPENSITY: self.model[_EARLIER]} if is_weighted else {})

    def keep_sum(
        self, step: str, fields: Arrays, total: OpenedSum, noise_in: Callable[[str], float]
    ) -> None:
        """Save an opened sum in `model`. `noise_in` gives the deviation of a release's noise."""
        noised = [*total.values, *self.local_releases(step)] if self.terms.private else []
        more = {name + NOISE: noise_in(name) for name in noised}  # summands are named for releases
        found = fields | total.values | floats(more | {"sites": len(total.survivors)})
        number = len(self.opened(step))
        self.model |= {f"{step}/{number}/{name}": np.array(v) for name, v in found.items()}

    def settle(self, step: str, round_: int) -> None:
        """Update the fitted model, after this step has been asked for."""
        self.model |= floats(self.model_after(step, is_last_round=round_ == self.terms.rounds))

    def opened(self, step: str) -> list[Arrays]:
        """Return a step's sums in order, each with its fields, noise and number of `sites`."""
        found: dict[int, Arrays] = {}
        for key, value in self.model.items():
            if key.startswith(f"{step}/"):
                _, number, name = key.split("/")
                found.setdefault(int(number), {})[name] = value
        return [found[number] for number in sorted(found)]
