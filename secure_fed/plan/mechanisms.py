"""The Gaussian mechanisms behind a site's releases, as plain data for the privacy accountant.

The trainer, the accountant, the ledger and the report all read these.
`docs/security/differential-privacy.md` proves each sensitivity.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from secure_fed.plan.steps import Release, Step
from secure_fed.plan.terms import Terms

MIN_NOISE = 0.25  # below this multiplier the guarantee is empty
MAX_NOISE = 10_000.0  # past it, no signal is left


@dataclass(frozen=True)
class Mechanism:
    """A Gaussian mechanism, run `per_round` times in each of `rounds` on a Poisson sample."""

    name: str
    meaning: str
    step: str  # the sum that carries its result
    rounds: tuple[int, ...]
    sensitivity: float  # in L2, to adding or removing one unit; 0 if it reads no row
    share: float  # of the budget
    per_round: int = 1
    sampling_rate: float = 1.0
    noise_multiplier: float = 0.0  # the noise's standard deviation over the sensitivity
    shares: int = 1  # of that noise's variance, of which this site adds one

    @property
    def own_multiplier(self) -> float:
        """The noise multiplier of this site's share of the noise."""
        return self.noise_multiplier / math.sqrt(self.shares)

    @property
    def own_deviation(self) -> float:
        """The standard deviation of the noise that this site adds."""
        return self.own_multiplier * self.sensitivity

    @property
    def count(self) -> int:
        """The number of times that the mechanism runs in the whole run."""
        return self.per_round * len(self.rounds)


def mechanisms_of(terms: Terms, steps: Sequence[Step], site: str) -> tuple[Mechanism, ...]:
    """Return a site's mechanisms for the whole run, main ones first, with no noise set yet."""
    rate = min(1.0, terms.training.batch_size / terms.training_rows(site))
    made = [(step, release) for step in steps if step.rounds != () for release in step.releases]
    made.sort(key=lambda pair: not _takes_the_rest(pair[1]))
    main = sum(_takes_the_rest(release) for _, release in made)
    rest = 1 - sum(release.share or 0.0 for _, release in made)
    return tuple(
        Mechanism(
            release.name,
            release.meaning,
            step.name,
            step.rounds or tuple(range(1, terms.rounds + 1)),
            sensitivity_of(terms, release),
            rest / main if _takes_the_rest(release) else release.share or 0.0,
            release.epochs * max(1, round(1 / rate)) if release.epochs else 1,
            rate if release.epochs else 1.0,
            shares=1 if release.local else terms.noise_shares,
        )
        for step, release in made
    )


def sensitivity_of(terms: Terms, release: Release) -> float:
    """Return the L2 norm to which DP clips one unit's part in the release."""
    return terms.privacy.clip_norm if release.sensitivity is None else release.sensitivity


def _takes_the_rest(release: Release) -> bool:
    return release.share is None and release.sensitivity != 0


def main_step(steps: Sequence[Step]) -> Step:
    """Return the step that holds a round's main release, or else the first step."""
    return next((step for step in steps if any(map(_takes_the_rest, step.releases))), steps[0])


def update_allowance(terms: Terms, steps: Sequence[Step]) -> int:
    """Return a generous bound (8 deviations) on how far noise moves a parameter in a round.

    It needs no accountant and is a whole number, so every party derives the same bound.
    """
    if not terms.private:
        return 0
    trained = {release.name for step in steps for release in step.releases if release.epochs}
    classical, widest = math.sqrt(2 * math.log(1.25 / terms.privacy.delta)), 0.0
    for site in terms.sites:
        for each in mechanisms_of(terms, steps, site):
            if each.name in trained:
                uses = each.sampling_rate * math.sqrt(each.count / each.share)
                multiplier = 2 + 2 * classical * uses / terms.epsilon_of(site)
                rows = each.sampling_rate * terms.training_rows(site)
                step = multiplier * each.sensitivity / rows
                if terms.training.optimizer == "adam":  # it scales any noise to about 1
                    step = 1.0
                widest = max(widest, step * math.sqrt(each.per_round))
    rate = terms.training.learning_rate * terms.training.head_rate_factor
    return math.ceil(8 * widest * rate / (1 - terms.training.momentum))
