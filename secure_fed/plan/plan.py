"""The plan: what the parties approve, carry out and audit against."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from secure_fed.plan import stored
from secure_fed.plan.declaration import Declaration
from secure_fed.plan.mechanisms import Mechanism, main_step, mechanisms_of
from secure_fed.plan.registry import BUILT_IN
from secure_fed.plan.steps import Field, Step
from secure_fed.plan.terms import Terms
from secure_fed.protocols.backends import BACKENDS, BackendFacts
from secure_fed.protocols.wire import MAX_ENVELOPE
from secure_fed.study.keys.backbones import trains_slowly
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.settings import Deployment

_MOST_COPIES = 4  # of its model and its totals, in the state of a method
_STATE_NAMES = 2**12  # bytes for the names of what one sum adds to a state


def canonical(agreed: Mapping[str, Any]) -> str:
    """Return the canonical JSON of an agreed study, whose SHA-256 is its digest."""
    return json.dumps(agreed, sort_keys=True, separators=(",", ":"))


def digest_of(agreed: Mapping[str, Any]) -> bytes:
    """Return the digest that a site's operator approves, and that every signature covers."""
    return hashlib.sha256(canonical(agreed).encode()).digest()


@dataclass(frozen=True)
class Plan(Terms):
    """A compiled study: its terms, its parties, and each step of a round with every bound.

    `agreed` is the contract: every setting that the run uses, every step, and the wire version.
    Ledgers, checkpoints and models store it whole. A party's own paths and hardware, and keys that
    the run never reads, are in the plan's sections but not in `agreed`.
    """

    declaration: Declaration
    steps: tuple[Step, ...]
    adapts: bool  # the coordinator adapts the head to the target after the last sum
    pins: Mapping[str, str | None]  # each party's card
    deployment: Deployment
    plugins: Mapping[str, str]  # the users' own code that a site would run: key -> name
    agreed: Mapping[str, Any]

    @cached_property
    def digest(self) -> bytes:
        """The SHA-256 of `agreed`."""
        return digest_of(self.agreed)

    @property
    def settings(self) -> dict[str, Any]:
        """The study's keys that the run uses: `agreed` without the steps."""
        return {key: value for key, value in self.agreed.items() if key != stored.KEY}

    @property
    def uses_torch(self) -> bool:
        """Whether the method computes with tensors. The built-in analyses compute in NumPy."""
        return self.declaration.scales_values or self.method not in BUILT_IN

    @property
    def main_step(self) -> Step:
        """The step that does a round's work. If its sum fails, the round has failed."""
        return main_step(self.steps)

    def mechanisms(self, site: str) -> tuple[Mechanism, ...]:
        """Return the Gaussian mechanisms that this site runs under DP."""
        return mechanisms_of(self, self.steps, site)

    def data_of(self, site: str) -> Data:
        """Return the `[data]` section, with the encoding and layout of this site's file."""
        return self.sites[site].reading(self.source)

    def backend(self, step: Step | None = None, *, in_groups: bool = False) -> BackendFacts:
        """Return the study's back end, or the one that protects this step's sum."""
        own = BACKENDS[self.aggregation.backend]
        return BACKENDS[own.unseen] if in_groups or (step and step.has_tests) else own

    @property
    def checks_totals(self) -> bool:
        """Whether the sites check each total. Only the plans of earlier releases did not."""
        return stored.TOLERANCE in self.agreed.get(stored.KEY, {})

    @property
    def is_replayed(self) -> bool:
        """Whether the sites work out each broadcast, and the final model, for themselves."""
        return bool(self.agreed.get(stored.KEY, {}).get(stored.REPLAYED))

    @property
    def has_target_steps(self) -> bool:
        """Whether the coordinator may train the shared model on the target, between sums."""
        return "max_target_step" in self.agreed.get("aggregation", {})

    @property
    def unchecked(self) -> list[str]:
        """What the coordinator sends that no site can check."""
        if not self.is_replayed:
            return ["every broadcast", "the final model"]
        found = ["the start model"] * bool(self.model.start)
        found += ["its step on the target"] * self.has_target_steps
        told = (f for f in self.fields.values() if f.from_target and f.part != "model")
        return found + [field.meaning or field.name for field in told]

    @property
    def tolerance(self) -> float:
        """By how much of a tensor's largest value the coordinator may differ from a replay."""
        return float(self.agreed[stored.KEY][stored.TOLERANCE])

    @property
    def needs_every_sum(self) -> bool:
        """Whether a sum that fails ends the run, since asking again would average its blur away."""
        is_exact_analysis = self.declaration.sends_results and not self.private
        return (
            self.is_replayed and is_exact_analysis and self.aggregation.threshold == len(self.sites)
        )

    @property
    def keeps_own_model(self) -> bool:
        """Whether the coordinator's model is made after the sites have signed theirs."""
        return self.private_target or (self.adapts and self.checks_totals)

    @property
    def has_groups(self) -> bool:
        """Whether any sum may be split into groups."""
        return any(step.group_sums for step in self.steps)

    @property
    def backends(self) -> list[BackendFacts]:
        """Every backend that the run may use."""
        used = (self.backend(step, in_groups=bool(step.group_sums)) for step in self.steps)
        return list(dict.fromkeys([self.backend(), *used]))

    @property
    def fields(self) -> dict[str, Field]:
        """Every tensor that the coordinator may broadcast, by name."""
        return {declared.name: declared for step in self.steps for declared in step.fields}

    @property
    def largest_results(self) -> int:
        """The most bytes of result tables in the final model."""
        most = min(2**22 + 512 * len(canonical(self.agreed)), 2**26)  # Table 1 grows with the plan
        return most if self.declaration.sends_results else 0

    @property
    def largest_request(self) -> int:
        """An upper bound on the bytes of an honest broadcast, total or final model."""
        broadcast = max(sum(declared.nbytes for declared in step.fields) for step in self.steps)
        total = math.ceil(self.backend().request_bytes * max(step.size for step in self.steps))
        notes = 4 * len(canonical(self.agreed))  # the final model holds the plan, as escaped text
        notes += self.largest_results
        broadcast += self._largest_evidence(broadcast)
        return max(broadcast, total) + self.network.front_bytes + notes + 3 * MAX_ENVELOPE

    def _largest_evidence(self, broadcast: int) -> int:
        """The most bytes of the last total, two states and the steps on the target."""
        totals = [8 * sum(each.size for each in s.group_sums or s.sums) for s in self.steps]
        state = _MOST_COPIES * (broadcast + max(totals))
        if self.declaration.sends_results:  # an analysis keeps every sum, with its fields
            state += sum(
                (total + sum(each.nbytes for each in step.fields) + _STATE_NAMES)
                * (self.rounds if step.rounds is None else len(step.rounds))
                for step, total in zip(self.steps, totals, strict=True)
            )
        return max(totals) + 3 * state * self.is_replayed

    def warnings(self) -> Iterator[str]:
        """Yield what the study's settings leave unprotected, the most serious first."""
        sites, threshold = len(self.sites), self.aggregation.threshold
        yield from self.backend().caveats
        if not self.private and threshold < sites:
            yield (
                f"There is no DP, and a sum opens with {threshold} of {sites} sites, so one "
                "dropout, staged or not, shows the coordinator that site's update. "
                "Remove aggregation.threshold, or set privacy.epsilon."
            )
        if self.checks_totals and not self.is_replayed:
            yield (
                f"The method {self.method} does not declare its update, so the sites cannot check "
                "what the coordinator sends them."
            )
        if not self.private and self.unchecked:
            yield (
                "There is no DP, and the sites cannot check all that the coordinator sends, so a "
                "crafted broadcast can single out rows. Set privacy.epsilon."
            )
        elif not self.private and not self.declaration.sends_results:
            yield "There is no DP, so the sums and the model can leak rows. Set privacy.epsilon."
        if self.shares_noise:
            yield (
                "The noise is shared, so ε rests on secure aggregation, and holds only while at "
                f"most {self.privacy.colluders} of the {sites} sites collude with the coordinator, "
                "are run by it, or add no noise."
            )
        if self.private and (start := self.model.start) and start.privacy != "dp":
            had = "had no DP" if start.privacy == "none" else "has no record of DP"
            yield f"The start model {had}, so no ε covers the rows that it was trained on."
        if self.private and self.data.patient:
            yield "ε is for one patient at one site. One who is at k sites gets about k·ε or worse."
        if self.aggregation.bits == 16 and not (self.private or self.is_replayed):
            yield "At 16 bits a site clips its update to bounds that the coordinator chooses."
        yield from self.declaration.warnings(self)
        if trains_slowly(self.model.sha256, self.model.freeze):
            yield (
                "timm's weights hardly train at the usual rates, and their statistics can pass "
                'aggregation.statistics_bound. Set model.pretraining = "torchvision".'
            )
        if threshold < sites:
            colluders = 2 * threshold - sites
            yield f"The survivor list holds against fewer than {colluders} colluding sites."
        if self.shared_target_rows:
            yield "target.share sends the target's rows to every site."
        elif self.declaration.needs_target:
            yield "The adapted model, and any centroids, go to the sites and can leak the target."
        elif self.adapts and not self.keeps_own_model:
            yield "The adapted model goes to the sites and can leak the target. Set target.private."
        if self.private_target and self.data.kind == "table" and not self.data.reviewed:
            yield "The target is private, but ranges or categories that were read from it are not."
        if self.data.is_unreviewed:
            yield "Ranges, categories or scales are unreviewed: if from data, they are outside ε."
        if any(column.categories for column in self.data.columns.values()):
            yield "A category or a class that only one site has is that site's own in the sum."
