"""Compose a site's releases into one ε with dp-accounting, and calibrate the noise to meet it."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from secure_fed.errors import InputError
from secure_fed.plan.mechanisms import MAX_NOISE, MIN_NOISE, Mechanism
from secure_fed.plan.plan import Plan

Use = tuple[float, float, int]  # noise multiplier, sampling rate, count

_ORDERS = [*range(2, 33), *(2**power for power in range(6, 13))]  # of Rényi DP
_GRIDS = (0.1, 0.01)  # relative to ε: a coarse one finds its size, and a fine one its value
_MOST_TIGHT_EPSILON = 1000.0  # past it the distribution is too wide to hold, and ε means nothing
_LEAST_TIGHT_DELTA = 1e-10  # below it, the rounding errors of a Fourier transform would count
_CLOSE_ENOUGH = 0.99


def compose(uses: Iterable[Use], delta: float) -> float:
    """Return an upper bound on ε for these uses of the Poisson-sampled Gaussian mechanism.

    It is the lower of two valid bounds: that of Rényi DP, and the tighter one from the privacy loss
    distribution, which is rounded against us.
    """
    if not (history := _merged(uses)):
        return 0.0
    import dp_accounting as dp  # it loads much of SciPy, which a study without DP does not need

    def event_of(multiplier: float, rate: float, count: int) -> Any:
        noise = dp.GaussianDpEvent(multiplier)
        sampled = noise if rate == 1 else dp.PoissonSampledDpEvent(rate, noise)
        return dp.SelfComposedDpEvent(sampled, count)

    event = dp.ComposedDpEvent([event_of(*use) for use in history])
    bound = float(dp.rdp.RdpAccountant(_ORDERS).compose(event).get_epsilon(delta))
    if 0 < bound < _MOST_TIGHT_EPSILON and delta >= _LEAST_TIGHT_DELTA:
        # The rounding errors of the uses add up as their square root does.
        spread, least = min(math.sqrt(sum(count for *_, count in history)), 1000), bound / 100
        for grid in _GRIDS:
            interval = grid * max(bound, least) / spread
            losses = dp.pld.PLDAccountant(value_discretization_interval=interval).compose(event)
            bound = min(bound, float(losses.get_epsilon(delta)))
    return bound


def _merged(uses: Iterable[Use]) -> list[Use]:
    """Merge like uses, to save time. Gaussians without sampling compose exactly into one."""
    counts: Counter[tuple[float, float]] = Counter()
    precision = 0.0
    for multiplier, rate, count in uses:
        if rate == 1:
            precision += count / multiplier**2
        elif count:
            counts[multiplier, rate] += count
    whole = [(precision**-0.5, 1.0, 1)] if precision else []
    return [(multiplier, rate, count) for (multiplier, rate), count in counts.items()] + whole


def uses_of(releases: Iterable[Mechanism]) -> list[Use]:
    return [(r.noise_multiplier, r.sampling_rate, r.count) for r in releases if r.sensitivity > 0]


@dataclass(frozen=True)
class PrivacyPlan:
    """A site's releases with their noise, and what they cost in all."""

    epsilon: float
    delta: float
    releases: tuple[Mechanism, ...]

    def __getitem__(self, name: str) -> Mechanism:
        return next(release for release in self.releases if release.name == name)

    @cached_property
    def epsilon_alone(self) -> float:
        """The ε from this site's own noise, which still holds if all other sites collude."""
        if all(release.shares == 1 for release in self.releases):
            return self.epsilon
        own = (replace(r, noise_multiplier=r.own_multiplier) for r in self.releases)
        return compose(uses_of(own), self.delta)

    def summary(self) -> dict[str, Any]:
        """Return the plan in the form that `plan --json` and `metrics.json` give."""
        releases = [vars(r) | {"rounds": len(r.rounds), "count": r.count} for r in self.releases]
        return {
            "epsilon": self.epsilon,
            "epsilon_if_all_collude": self.epsilon_alone,
            "delta": self.delta,
            "releases": releases,
        }


def plan_privacy(plan: Plan, site: str) -> PrivacyPlan:
    """Calibrate a site's noise from the study alone. Raise `InputError` if none meets ε."""
    epsilon, delta = plan.epsilon_of(site), plan.privacy.delta
    found = _calibrate(plan.mechanisms(site), epsilon, delta)
    if found is None:
        raise InputError(
            f"no amount of noise can be shown to meet ε = {epsilon:g} at δ = {delta:g} with this "
            "plan; raise privacy.epsilon or privacy.delta, or lower rounds"
        )
    return found


def _with_noise(releases: tuple[Mechanism, ...], mu: float) -> tuple[Mechanism, ...]:
    """Set the noise by splitting Gaussian DP's μ² by the shares. `compose` proves the ε."""

    def multiplier(release: Mechanism) -> float:
        each = release.share * mu**2 / release.count
        if release.sampling_rate < 1:
            each = math.log1p(each / release.sampling_rate**2)
        return max(MIN_NOISE, float(f"{each**-0.5:.5g}"))

    return tuple(
        replace(r, noise_multiplier=multiplier(r)) if r.sensitivity else r for r in releases
    )


@lru_cache(maxsize=1024)
def _calibrate(releases: tuple[Mechanism, ...], epsilon: float, delta: float) -> PrivacyPlan | None:
    """Search for the least noise whose ε is at most the one asked for."""
    spread = 2 * math.log(1 / delta)
    mu = 1.2 * (math.sqrt(spread + 2 * epsilon) - math.sqrt(spread))
    best, low, high = None, 0.0, math.inf
    for _ in range(20):
        noised = _with_noise(releases, mu)
        multipliers = [multiplier for multiplier, _, _ in uses_of(noised)]
        if max(multipliers) > MAX_NOISE:
            break
        spent = compose(uses_of(noised), delta)
        if spent <= epsilon:
            best, low = PrivacyPlan(spent, delta, noised), mu
            if spent >= _CLOSE_ENOUGH * epsilon or max(multipliers) == MIN_NOISE:
                break
        else:
            high = mu
        # ε grows a little faster than μ. If that guess leaves the bracket, halve the bracket.
        mu *= min(4.0, max(0.25, 0.996 * epsilon / max(spent, 1e-9))) ** 0.87
        if not low < mu < high:
            mu = (low + high) / 2 if high < math.inf else 2 * low
    return best
