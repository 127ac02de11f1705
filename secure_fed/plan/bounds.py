"""Work out each summand's bound, and so its fixed-point grid, from declared numbers alone."""

import math
from collections.abc import Sequence
from dataclasses import replace

from secure_fed.errors import InputError
from secure_fed.plan.mechanisms import MAX_NOISE, MIN_NOISE, sensitivity_of, update_allowance
from secure_fed.plan.steps import Step, Summand
from secure_fed.plan.terms import Terms
from secure_fed.protocols.fixed_point import steps_per_site

_SPARE_ROWS = 4  # a site may hold this many times the rows that it declares
_DEVIATIONS = 8
_LEAST_STEPS_OF_NOISE = 4  # below it, rounding could tell how a total is split among the sites


def with_bounds(terms: Terms, steps: Sequence[Step]) -> tuple[Step, ...]:
    """Return the steps with a bound on every summand."""
    moves = terms.aggregation.update_bound + update_allowance(terms, steps)
    by_kind = {
        "update": moves * math.sqrt(terms.aggregation.max_weight_ratio),
        "statistic": terms.aggregation.statistics_bound,
        "count": steps_per_site(len(terms.sites)),
        "test": steps_per_site(len(terms.sites)),
    }

    def bounded(step: Step, summand: Summand) -> Summand:
        release = step.release_of(summand)
        sensitivity = sensitivity_of(terms, release) if release else 0
        if terms.shares_noise and sensitivity and summand.kind != "test":
            # A share of the noise hides a site's part only on a grid that is much finer than it.
            bound = sensitivity * _shared_units(terms)
            return replace(summand, bound=bound, modular=True, resolution=None)
        own = sensitivity * _own_units(terms) if summand.kind == "total" else 0
        return replace(summand, bound=summand.bound or own or by_kind[summand.kind], modular=False)

    return tuple(
        replace(
            step,
            sums=tuple(bounded(step, each) for each in step.sums),
            group_sums=tuple(bounded(step, each) for each in step.group_sums),
        )
        for step in steps
    )


def _own_units(terms: Terms) -> float:
    """Return the largest that one site's total can be, as a multiple of the sensitivity."""
    rows = _SPARE_ROWS * max(site.rows for site in terms.sites.values())
    # Without DP nothing is clipped, so a row is given the room that an update has.
    return (
        rows + _DEVIATIONS * MAX_NOISE if terms.private else rows * terms.aggregation.update_bound
    )


def _shared_units(terms: Terms) -> float:
    """Return one site's part of the largest possible sum, since only the sum has to fit."""
    sites, rows = len(terms.sites), sum(site.rows for site in terms.sites.values())
    noise = _DEVIATIONS * MAX_NOISE * math.ceil(math.sqrt(sites / terms.noise_shares))
    units = (_SPARE_ROWS * rows + noise) / sites
    least_deviation = MIN_NOISE / math.sqrt(terms.noise_shares)
    if least_deviation < _LEAST_STEPS_OF_NOISE * units / steps_per_site(sites):
        raise InputError(
            f"privacy.noise is shared, but a sum of {rows:,} declared rows has too coarse a grid "
            "for one site's share of the noise; set privacy.noise to own, which at this size "
            "costs little"
        )
    return units
