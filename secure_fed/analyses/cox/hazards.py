"""Proportional hazards: Cox's partial likelihood or, under DP, a hazard for each time bin."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from secure_fed.analyses.cox.counts import entries_of
from secure_fed.analyses.inference.dominance import held_down
from secure_fed.analyses.inference.likelihood import (
    Derivatives,
    Episodes,
    Likelihood,
    ModelRows,
    Scale,
)
from secure_fed.analyses.inference.limbs import Floats, Mask
from secure_fed.analyses.inference.patients import as_their_patients, by_patient
from secure_fed.data.rows import ArrayRows

_MOST_HAZARD = 1.5  # cumulative, under DP: 78% of those who are followed that far have the event
_FAINTEST = 300  # a hazard is never under e⁻³⁰⁰ of the site's highest, so no risk set is empty


def by_bin(y: Floats, ends: list[float]) -> tuple[Floats, Floats]:
    """Return each row's event and its time at risk in each bin, both as (rows, bins).

    A bin includes its end. What comes after the last bin is in neither.
    """
    times, events, starts = y[:, :1], y[:, 1:2], np.array([0, *ends[:-1]])
    is_last = np.searchsorted(ends, times) == np.arange(len(ends))
    until, since = (np.clip(each - starts, 0, ends - starts) for each in (times, y[:, 2:]))
    return events * is_last, (until - since).clip(min=0)


class ProportionalHazards(Likelihood):
    """The likelihood of Cox regression.

    A row's `y` has its time, whether that ended in the event, and its time of entry.
    """

    measure, checks, has_intercept = "Hazard ratio", "baseline", False
    held = (
        "were followed only until the model thought their event overdue, which bounds a "
        "row's part and biases nothing. Follow-up also ends with the last time bin"
    )

    def rows_to_fit(self, rows: ArrayRows, *, for_dp: bool = False) -> ArrayRows:
        repeats, join = self.terms.options.repeats, as_their_patients if for_dp else by_patient
        is_last = repeats == "last-row"
        return rows if repeats == "separate" else join(rows, self.data, last_row=is_last)

    def sample(self, rows: ArrayRows) -> tuple[ModelRows, Mask]:
        """Treat a competing event as censoring, so that the hazard is cause-specific."""
        sample, complete = super().sample(rows)
        y = np.column_stack([sample.y[:, 0], sample.y[:, 1] == 1, entries_of(self.terms, rows)])
        return sample._replace(y=y), complete

    def outcome(self, sample: ModelRows) -> Floats:
        return sample.y[:, 1]

    def exposure(self, sample: ModelRows) -> Floats:
        if not self.terms.private:
            return np.asarray(np.ptp(sample.y[:, ::2].clip(0, self.data.time_bins[-1]), axis=1))
        with np.errstate(over="ignore"):
            followed: Floats = sample.y[:, 0] - sample.y[:, 2].clip(min=0)
            return followed * np.exp(sample.offset)

    def informative_rows(self, sample: ModelRows) -> Mask:
        """Leave out the rows that were not at risk at any of the site's events."""
        times, events, entries = sample.y.T
        moments = np.sort(times[events == 1])
        return np.asarray(
            moments.searchsorted(times, "right") > moments.searchsorted(entries, "right")
        )

    def exposure_range(self) -> tuple[float, float]:
        usual = math.exp(np.clip(self.design.usual_offset(), -100, 100))
        return 0.0, self.data.time_bins[-1] * usual

    def scale(self, outcome: float, exposure: float) -> Scale:
        most = min(_MOST_HAZARD, 3 * outcome)
        variance = min(outcome, 0.75)  # of those who have an event, some are not followed that far
        return Scale(math.log(outcome / exposure), variance, math.hypot(1, most), most)

    def one_sided(self, rows: float, outcomes: float) -> str | None:
        return None if outcomes else "no events"

    def derivatives(self, sample: ModelRows, intercept: float, coefficients: Floats) -> Derivatives:
        """Differentiate the partial likelihood, and total each time bin's events and exposure."""
        predictor = sample.x @ coefficients + sample.offset
        events_by_bin, times_by_bin = by_bin(sample.y, self.data.time_bins)
        followed = times_by_bin.sum(1).clip(min=1e-300)
        exposures = held_down(
            sample.w * np.exp(predictor.clip(max=50)) * followed, self.terms.privacy.min_cell
        )
        checks = np.stack([sample.w @ events_by_bin, exposures / followed @ times_by_bin])
        return replace(self.partial(sample, coefficients, np.ones(len(followed))), checks=checks)

    def partial(self, sample: ModelRows, coefficients: Floats, emphasis: Floats) -> Derivatives:
        """Differentiate the partial likelihood, with Efron's handling of ties.

        Each event's part in the derivatives is multiplied by its row's `emphasis`, which must
        depend on the time alone. The value is of use only if that is 1.
        """
        predictor, checks = sample.x @ coefficients + sample.offset, np.zeros(0)
        is_event = sample.y[:, 1] == 1
        if not is_event.any():
            hessian = np.zeros((len(coefficients),) * 2)
            return Derivatives(0.0, np.zeros_like(sample.x), hessian, checks, 0 * predictor)
        predictor = np.maximum(predictor - predictor.max(), -_FAINTEST)
        x, hazards = sample.x - sample.x.mean(0), sample.w * np.exp(predictor)
        times, place = np.unique(sample.y[:, 0], return_inverse=True)
        own = np.sort(place[is_event])  # each event's place among the times
        ties = np.bincount(own, minlength=len(times))
        gone = ((np.arange(len(own)) - np.searchsorted(own, own)) / ties[own])[:, None]

        def by_time(places: NDArray[np.intp], values: Floats) -> Floats:
            return np.stack([np.bincount(places, each, len(times)) for each in values.T], 1)

        weighted = hazards[:, None] * np.insert(x, 0, 1, axis=1)
        first = times.searchsorted(sample.y[:, 2], "right")  # the first time that a row is at risk
        is_late, of_time = first > 0, np.zeros((len(times), 1))
        of_time[place, 0] = emphasis
        leaving = by_time(place, weighted) - by_time(first[is_late] - 1, weighted[is_late])
        at_risk = leaving[::-1].cumsum(0)[::-1]
        sets = at_risk[own] - gone * by_time(place[is_event], weighted[is_event])[own]
        # As in R, events at the same time each take their mean weight.
        shares = of_time[own] * np.bincount(place, sample.w * is_event)[own, None] / ties[own, None]
        means, jumps = sets[:, 1:] / sets[:, :1], shares * sets / sets[:, :1] / sets[:, :1]
        # For each row, over the risk sets that it is in: Σ 1/size, and Σ mean/size.
        so_far = np.insert(by_time(own, jumps).cumsum(0), 0, 0, axis=0)
        met = so_far[place + 1] - so_far[first]
        met -= is_event[:, None] * by_time(own, gone * jumps)[place]
        expected, typical = hazards * met[:, 0], by_time(own, means) / ties.clip(min=1)[:, None]
        scores = (sample.w * is_event * emphasis)[:, None] * (x - typical[place])
        scores -= expected[:, None] * x - hazards[:, None] * met[:, 1:]
        value = (sample.w * predictor)[is_event].sum() - shares[:, 0] @ np.log(sets[:, 0])
        hessian = x.T * expected @ x - means.T @ (shares * means)
        return Derivatives(value, scores, hessian, checks, expected)

    def episodes(
        self, sample: ModelRows, intercepts: Floats, effect: Floats, dispersion: float
    ) -> Episodes:
        """Censor each row when its cumulative hazard reaches a limit, to bound its part."""
        events, times = by_bin(sample.y, self.data.time_bins)
        hazards = np.exp(np.minimum(intercepts + effect[:, None], 100))
        cumulative = np.cumsum(times * hazards, 1)
        expected = np.diff(np.minimum(cumulative, _MOST_HAZARD), prepend=0)
        held = cumulative[:, -1] > _MOST_HAZARD
        to_the_end = hazards @ np.diff(self.data.time_bins, prepend=0)
        most = np.minimum(to_the_end, _MOST_HAZARD)[:, None] + 0 * times
        residuals = events * ~held[:, None] - expected
        return Episodes(residuals, expected, expected, np.hypot(1, most), most, held)

    def intercepts(self, fitted: float, checks: Floats) -> Floats:
        """Return one log hazard for each bin, with which the model predicts at a new site.

        The sites put the totals of each span that passed its test in the span's last bin. So a bin
        with no events shares the hazard of the next one that has any.
        """
        events, exposure = checks
        spans, span, held, left = np.zeros(len(events), int), 0, 0, events.round().sum()
        for place, count in enumerate(events.round()):
            spans[place], held, left = span, held + count, left - count
            if min(held, left) >= 1:
                span, held = span + 1, 0
        exposures = np.bincount(spans, exposure).clip(1e-99)
        return np.asarray(np.log(np.bincount(spans, events).clip(min=0.5) / exposures)[spans])

    def describe(self) -> str:
        data = self.data
        what = f"the time ({data.time}) to {data.label} = {' or '.join(data.positive_classes)}"
        text = (
            f"Cox regression of {what}. Each site has its own baseline hazard, and ties are "
            "handled by Efron's method."
        )
        if self.terms.private:
            text = (
                f"A proportional-hazards model of {what}, with a hazard in each of "
                f"{len(data.time_bins)} time bins. Each site's baseline has its own level, and its "
                "own trend in time."
            )
        if data.competing:
            text += (
                f" Follow-up ends at {data.label} = {' or '.join(data.competing)}, so the ratios "
                "are of cause-specific hazards."
            )
        if entry := self.formula.entry:
            text += (
                f" A row is at risk only after {entry}. One that lacks it, or whose time is not "
                "later, counts as having no outcome."
            )
        if data.patient and self.terms.options.repeats != "separate":
            text += " Each patient counts once, with the values of their first visit."
        return text
