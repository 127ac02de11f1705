"""Predict the width of each interval under DP from the study alone.

The real fit, with the real clipping and the study's noise, is run on made-up rows. Those are few,
so each stands for several of the declared ones. The draws are seeded, since they protect nothing.
"""

import logging
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
from msgspec import Struct

from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.made_up import made_up_rows
from secure_fed.analyses.solver import Solver
from secure_fed.analyses.statistics.columns import Columns
from secure_fed.analyses.statistics.variables import Variables
from secure_fed.analyses.widths import SPAN, Interval, intervals_in, mean_of
from secure_fed.arrays import Kind, as_array, like
from secure_fed.data.rows import ArrayRows, Rows
from secure_fed.errors import InputError
from secure_fed.learning.analysis_rows import analysis_rows
from secure_fed.plan.plan import Plan
from secure_fed.privacy.account import Account, PartAccount
from secure_fed.privacy.accounting import PrivacyPlan, plan_privacy
from secure_fed.runtime.assembly import site_half
from secure_fed.runtime.broadcasts import StepInput
from secure_fed.runtime.coordinator_half import OpenedSum

_RUNS = 3
_MOST_ROWS, _ROWS_FOR_A_TERM = 4000, 50  # that are made up, over all sites


class ExpectedWidth(Struct, frozen=True):
    """The predicted width of one 95% interval, in the units of `coefficients.csv`.

    `width` is None if the noise will probably leave the term with no interval.
    """

    analysis: str
    term: str
    epsilon: float
    width: float | None
    width_without_dp: float | None


class _StandInAccount(Account):
    """Counts each made-up row `times` times, and adds the site's noise from a seeded generator."""

    def __init__(self, plan: PrivacyPlan, times: float, random: np.random.Generator) -> None:
        super().__init__(plan)
        self._times, self._draws = times, random

    def noised(self, name: str, round_: int, exact: Callable[[], Kind]) -> Kind:
        total = exact()
        noise = self._draws.normal(0, self.plan[name].own_deviation, tuple(total.shape))
        return like(total, as_array(total) * self._times + noise)


def forecast(plan: Plan) -> list[ExpectedWidth]:
    """Return the predicted widths for a built-in analysis under DP, or for each of several."""
    whole = {site: Account(plan_privacy(plan, site)) for site in plan.sites}
    own = [(m.name, m.plan, m.prefix) for m in plan.members] or [(plan.method, plan, "")]
    found = []
    for name, analysis, prefix in own:
        noise = {site: PartAccount(account, prefix).plan for site, account in whole.items()}
        runs = [_Rehearsal(analysis, noise, seed) for seed in range(_RUNS)]
        widths = [{each.term: each.width for each in run.intervals()} for run in runs]
        for term, exact in runs[0].exact_widths().items():
            middle = statistics.median(each.get(term) or math.inf for each in widths)
            width = middle if middle < math.inf else None
            found.append(ExpectedWidth(name, term, plan.privacy.epsilon or 0, width, exact))
    return found


@contextmanager
def _hushed() -> Iterator[None]:
    """Drop the fit's warnings, which would be about the made-up rows."""
    log = logging.getLogger("secure_fed")
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


class _Rehearsal:
    """One run of an analysis on made-up rows, with each site's part simply added up."""

    def __init__(self, plan: Plan, noise: dict[str, PrivacyPlan], seed: int) -> None:
        self._plan, self._noise, self._random = plan, noise, np.random.default_rng(seed)
        most = max(_MOST_ROWS, _ROWS_FOR_A_TERM * len(plan.formula.terms if plan.formula else ()))
        each = max(_ROWS_FOR_A_TERM, most // len(plan.sites))
        self._rows: dict[str, ArrayRows] = {
            name: made_up_rows(plan, min(site.rows, each), self._random)
            for name, site in plan.sites.items()
        }

    def _times(self, site: str) -> float:
        return self._plan.sites[site].rows / len(self._rows[site])

    def _deviation(self, release: str) -> float:
        return math.hypot(*(own[release].own_deviation for own in self._noise.values()))

    def intervals(self) -> Sequence[Interval]:
        """Run the analysis, and return its intervals. There are none if it does not converge."""
        plan, sites = self._plan, []
        for name, rows in self._rows.items():
            account = _StandInAccount(self._noise[name], self._times(name), self._random)
            sites.append((site_half(plan, name, (rows, rows), account, None), Arrays()))
        solver: Solver = plan.declaration.half("coordinator")(plan, None)
        for round_ in range(1, plan.rounds + 1):
            for step in (step for step in plan.steps if step.is_due(round_)):
                if (fields := solver.fields_for(step.name)) is None:
                    continue
                solver.carry = fields
                given = StepInput.of(solver.broadcast(step), round_, b"", {}, None)
                parts = [site.contribute(step.name, given, memory) for site, memory in sites]
                total = {s.name: np.stack([p[s.name] for p in parts]).sum(0) for s in step.sums}
                opened = OpenedSum(total, tuple(plan.sites))
                solver.keep_sum(step.name, fields, opened, self._deviation)
                solver.settle(step.name, round_)
        with _hushed(), suppress(InputError):
            return intervals_in(solver.results())
        return []

    def exact_widths(self) -> dict[str, float | None]:
        """Return each term's width without DP, or None if the made-up rows cannot give it."""
        plan = self._plan
        rows = {name: analysis_rows(plan, own) for name, own in self._rows.items()}
        rows = {name: own for name, own in rows.items() if len(own)}
        if plan.formula is None:
            names, count = (
                Variables(plan.data),
                sum(len(v) * self._times(k) for k, v in rows.items()),
            )
            if not rows:
                return dict.fromkeys(map(mean_of, names.numbers))
            spreads = np.nanstd(Columns(names, Rows.join(rows.values())).numbers, 0)
            each = zip(names.numbers, (SPAN * spreads / math.sqrt(count)).tolist(), strict=True)
            return {mean_of(name): width for name, width in each}
        likelihood, terms = plan.declaration.half("site").likelihood(plan), plan.formula.names
        hessian, outcomes = 0.0, []
        for name, own in rows.items():
            sample, complete = likelihood.sample(own)
            if len((sample := sample.take(complete)).y):
                outcomes += list(likelihood.outcome(sample))
                means = likelihood.outcome(sample).mean(), likelihood.exposure(sample).mean()
                with np.errstate(all="ignore"):
                    start = float(np.clip(likelihood.scale(*means).intercept, -30, 30))
                found = likelihood.derivatives(sample, start, np.zeros(len(terms)))
                hessian = hessian + found.hessian * self._times(name)
        with suppress(np.linalg.LinAlgError):
            variances = np.diag(np.linalg.inv(hessian))[-len(terms) :]
            variances = variances * (np.var(outcomes) if likelihood.is_linear else 1)
            each = zip(terms, variances.tolist(), strict=True)
            return {term: SPAN * math.sqrt(v) if v > 0 else None for term, v in each}
        return dict.fromkeys(terms)
