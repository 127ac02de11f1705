"""Proportional hazards: Cox's partial likelihood or, under DP, a hazard for each time bin."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from secure_fed.analyses.cox.counts import entries_of
from secure_fed.analyses.inference.cross_products import cross_products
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
    (times, events, entries), starts = np.ascontiguousarray(y.T), np.array([0, *ends[:-1]])[:, None]
    is_last = np.searchsorted(ends, times) == np.arange(len(ends))[:, None]
    followed = np.minimum(times, np.array(ends)[:, None])
    followed -= np.maximum(entries, starts)
    return (events * is_last).T, followed.clip(min=0, out=followed).T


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

    def labels(self, rows: ArrayRows) -> Floats:
        """Treat a competing event as censoring, so that the hazard is cause-specific."""
        return np.array(
            [rows.y[:, 0], rows.y[:, 1] == 1, entries_of(self.terms, rows)], np.float64
        ).T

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
        (x, _, y, w), count = sample, len(coefficients)
        predictor, checks, is_event = x @ coefficients + sample.offset, np.zeros(0), y[:, 1] == 1
        if not is_event.any():
            none, hessian = 0 * predictor, np.zeros((count, count))
            return Derivatives(0.0, np.zeros(count), hessian, checks, none, none, lambda: 0 * x)
        predictor = np.maximum(predictor - predictor.max(), -_FAINTEST)
        centre, hazards = x.mean(0), w * np.exp(predictor)
        times, place = np.unique(y[:, 0], return_inverse=True)
        events = np.flatnonzero(is_event)
        own = np.sort(event_places := place[events])  # each event's place among the times
        ties = np.bincount(own, minlength=len(times))
        gone = (np.arange(len(own)) - (ties.cumsum() - ties)[own]) / ties[own]
        first = times.searchsorted(y[:, 2], "right")  # the first time that a row is at risk
        late, of_time = np.flatnonzero(first), np.zeros(len(times))
        of_time[place] = emphasis

        def by_time(places: NDArray[np.intp], values: Floats) -> Floats:
            return np.asarray(np.bincount(places, values, len(times)), np.float64)

        def in_risk_sets(values: Floats) -> Floats:
            """Return the total of the rows' values in each event's risk set."""
            leaving = by_time(place, values) - by_time(first[late] - 1, values[late])
            at_risk = leaving[::-1].cumsum()[::-1]
            return np.asarray(at_risk[own] - gone * by_time(event_places, values[events])[own])

        def met(jumps: Floats) -> Floats:
            """Return, for each row, the total of the `jumps` of the risk sets that it is in."""
            so_far = np.insert(by_time(own, jumps).cumsum(), 0, 0)
            found = so_far[1:][place] - so_far[first]
            found[events] -= by_time(own, gone * jumps)[event_places]
            return np.asarray(found)

        sizes = in_risk_sets(hazards)
        means = np.array([in_risk_sets(hazards * (x[:, n] - centre[n])) for n in range(count)])
        means /= sizes
        # As in R, events at the same time each take their mean weight.
        shares = (of_time * by_time(event_places, w[events]))[own] / ties[own]
        expected, observed = hazards * met(shares / sizes), w * is_event * emphasis

        def score(term: int) -> Floats:
            values, typical = (
                x[:, term] - centre[term],
                by_time(own, means[term]) / ties.clip(min=1),
            )
            at_risk = expected * values - hazards * met(shares / sizes * means[term])
            return np.asarray(observed * (values - typical[place]) - at_risk)

        def scores() -> Floats:
            return np.array(list(map(score, range(count)))).T

        value = w[events] @ predictor[events] - shares @ np.log(sizes)
        of_events, products = cross_products(x, centre, observed, expected)
        gradient, hessian = (
            of_events[1:] - means @ shares,
            products[1:, 1:] - means * shares @ means.T,
        )
        return Derivatives(value, gradient, hessian, checks, expected, observed - expected, scores)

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
