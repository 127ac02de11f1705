"""A site's parts of a regression's sums, without DP."""

import math
from fractions import Fraction
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from secure_fed.analyses.inference import blur, combinations
from secure_fed.analyses.inference.cells import middle
from secure_fed.analyses.inference.census import Census
from secure_fed.analyses.inference.halves import Arrays, floats, unusable_cells, without_outcome
from secure_fed.analyses.inference.likelihood import Derivatives, Likelihood, ModelRows
from secure_fed.analyses.inference.limbs import Floats, moments, split
from secure_fed.analyses.inference.pair_blur import PairBlur
from secure_fed.analyses.inference.screening import Group
from secure_fed.runtime.rows import SiteRows

# Standard deviations of the noise in a total over all sites, for what is only needed roughly
_IN_A_COUNT = 2.0  # patients
_IN_A_SPAN = 1.0  # events
_IN_SQUARES, _IN_EXPOSURE = 0.02, 0.01  # shares of a site's own total
_IN_WEIGHTED_TERMS = 0.2  # of their root sum of squares

_EXPLAINED = 0.05  # a residual below this, in a logistic model, adds next to nothing to a sum


def _fourth_moments(x: Floats, most_squares: Floats) -> Floats:
    """Return each term's sum of fourth powers, after limiting its squares. A limit of 0 gives 0."""
    found = np.zeros(len(most_squares))
    for place in np.flatnonzero(most_squares):
        squares = np.fmin(np.square(x[:, place]), most_squares[place])
        found[place] = squares @ squares
    return found


class ExactSite:
    """Computes a site's exact sums. Incomplete rows are left out, and nothing is clipped."""

    def __init__(self, likelihood: Likelihood, rows: SiteRows) -> None:
        self._likelihood, self._screening = likelihood, likelihood.screening
        self._census = Census(likelihood, rows.plain)
        self._sample, self._patients = self._census.sample, self._census.patients

    @property
    def census(self) -> Census:
        """The site's rows as the fit takes them."""
        return self._census

    def cells(self) -> Arrays:
        """Return the tests that come before any exact sum."""
        return floats(self._census.first_answers())

    def cohort(self, given: Arrays) -> Arrays:
        """Return the summands of the step `cohort`. A count that failed its test is sent as 0."""
        likelihood, sample, census = self._likelihood, self._sample, self._census
        patients = census.among(np.ones(len(sample.y), bool))
        flow = [
            without_outcome(census.read),
            len(census.read) - len(census.rows),
            len(census.rows) - len(sample.y),
            len(sample.y) - patients,
            patients - census.among(likelihood.has_event(sample)),
        ]
        sole = census.gaps & (census.gaps.sum(1) == 1)[:, None]
        gaps = np.array([census.gaps.sum(0), sole.sum(0)])
        if np.count_nonzero(given["shown_gaps"].any(0)) > 1 or given["hides_gaps"]:
            gaps = gaps + self._noise(_IN_A_COUNT, *gaps.shape)  # they overlap one another
        misfits = np.array(unusable_cells(census.read, likelihood.formula.columns))
        misfits = misfits + self._noise(_IN_A_COUNT, *misfits.shape)
        counts: dict[str, ArrayLike] = {
            "flow": given["shown"] * np.array(flow),
            "site_counts": [len(sample.y) > 0, likelihood.is_informative(sample)],
        }
        summarised = [*sample.x.T, likelihood.outcome(sample), likelihood.exposure(sample)]
        exact = {
            "moments": np.array(self._moments(summarised, given["shown"]), object),
            "gaps": given["shown_gaps"] * gaps,
            "misfits": given["shown_misfits"] * misfits,
        }
        tests = census.second_answers()
        if self._screening.is_on:
            exact["covariances"] = self._covariances()
        else:
            tests |= census.first_answers()
        return floats(counts) | floats(tests) | self._in_limbs(exact)

    def _covariances(self) -> Floats:
        """Return the rough covariances. With no verdict yet, the site blurs by its own counts."""
        census = self._census
        with np.errstate(all="ignore"):
            x, few = combinations.centred(census), self._pairs.few_here
            rough, weights = (
                combinations.rough_covariances(census, x),
                census.informative.astype(np.float64),
            )
            noise = self._pairs.noise("cohort", x, weights, few, is_first=True)
        return np.asarray((rough + noise)[np.triu_indices(len(rough))])

    def _noise(self, deviation: float, *shape: int) -> Floats:
        """Return this site's share of noise that has this deviation in the total."""
        own = deviation * self._screening.is_on / math.sqrt(len(self._likelihood.terms.sites))
        return own * blur.normal(*shape)

    def _moments(self, columns: list[Floats], shown: Floats) -> list[list[Fraction | float]]:
        """Return each column's count, sum and sum of squares, blurred where they would tell more.

        With the sum, exact squares would count the few patients who have a third value. Survival
        curves are of all patients, so beside them exact sums would describe the few left out.
        """
        found = [moments(values) for values in columns]
        if not self._screening.is_on or not len(self._patients):
            return found
        has_curves, outcome = bool(self._likelihood.data.time), len(columns) - 2
        hides_rows = has_curves and not shown[Group.LEFT_OUT]
        rows = Fraction(self._noise(_IN_A_COUNT * hides_rows, 1)[0])
        for place, (values, own) in enumerate(zip(columns, found, strict=True)):
            if math.isnan(own[2]):
                continue
            centre = middle(values)
            away, usual = values - centre, Fraction(centre)
            part = Fraction(
                math.sqrt(away @ away / max(1, int(np.count_nonzero(values != centre))))
            )
            is_exact = not has_curves or (place == outcome and shown[Group.WITHOUT_EVENT])
            moved = 0 if is_exact else Fraction(self._noise(_IN_A_COUNT, 1)[0])
            spread = _IN_SQUARES * blur.normal(1)[0] * len(values) * np.var(away)
            own[0] += rows
            own[1] += rows * usual + moved * part
            own[2] += rows * usual**2 + moved * part * (2 * usual + part) + Fraction(spread)
        return found

    def newton(self, given: Arrays, memory: Arrays) -> Arrays:
        """Return the derivatives. A value that overflows is sent as too large, never refused.

        So is every value if one row's weight would dominate, and the fit then takes a shorter step.
        """
        likelihood = self._likelihood
        with np.errstate(all="ignore"):
            centred = self._census.about(given["means"])
            found = likelihood.derivatives_at(centred, given)
            sums = {
                "log_likelihood": np.array([found.value]),
                "gradient": found.gradient,
                "hessian": found.hessian,
                likelihood.checks: found.checks,
                "fourth_moments": _fourth_moments(centred.x, given["most_squares"]),
            }
            if likelihood.terms.options.errors == "robust":
                scores = self._census.by_patient(found.scores())
                sums["score_products"] = scores.T @ scores * (not given["coarse"])  # not yet needed
            if found.pooled is not None:
                sums["pooled"] = found.pooled
            if found.variances is not None:
                by = likelihood.blur_of(given)
                sums["variance_derivatives"] = found.variances.blurred(by, found.hessian)
            sums |= self._blurred(sums, found, centred, given)
            if self._screening.is_on:
                sums |= self._without_small_cells(sums, found, centred, given)
        for name in sums.keys() & {"hessian", "score_products"}:
            sums[name] = sums[name][np.triu_indices(len(sums[name]))]
        test = self._screening.unexplained
        unexplained = self._census.among(np.abs(found.residuals) > _EXPLAINED)
        return self._in_limbs(sums) | floats(test.answer(np.full(test.shape, unexplained)))

    def _blurred(
        self, sums: Arrays, found: Derivatives, centred: ModelRows, given: Arrays
    ) -> Arrays:
        """Return noised copies of the sums whose last digits could be solved for more."""
        likelihood, by = self._likelihood, self._likelihood.blur_of(given)
        if by is blur.NO_BLUR:
            return {}
        dispersion = likelihood.dispersion(found.checks, max(1, len(found.residuals)))
        dispersion = 1.0 if dispersion is None else dispersion
        draws: Floats = blur.square_root(found.hessian) @ blur.normal(len(found.hessian))
        value = sums["log_likelihood"] + by.log_likelihood * dispersion * blur.normal(1)
        noised = {
            "log_likelihood": value,
            "gradient": sums["gradient"] + by.gradient * math.sqrt(dispersion) * draws,
        }
        for name in sums.keys() & {"hessian", "score_products"}:
            noised[name] = blur.blurred(sums[name], by.matrix)
        if likelihood.has_intercept:  # these are squared residuals
            noised[likelihood.checks] = found.checks * (1 + by.matrix * blur.normal(1))
        if found.pooled is not None and found.pooled_weights is not None and self._screening.is_on:
            lengths = [np.linalg.norm(found.pooled_weights * own) for own in centred.x.T]
            of_residuals = by.gradient * np.sqrt(dispersion * found.pooled[1])
            of_terms = _IN_WEIGHTED_TERMS * np.array(lengths)
            deviations = np.array([of_residuals, by.matrix * found.pooled[1], *of_terms])
            noised["pooled"] = found.pooled + deviations * blur.normal(len(deviations))
        return noised

    def _without_small_cells(
        self, sums: Arrays, found: Derivatives, centred: ModelRows, given: Arrays
    ) -> Arrays:
        """Return safe copies of the sums that would rest on a few patients."""
        weights = [each for each in (found.weights, found.pooled_weights) if each is not None]
        if not all(np.all(each <= given["most_weight"] * centred.w) for each in weights):
            return {name: np.full_like(values, np.nan) for name, values in sums.items()}
        changed, is_first = {}, not given["coefficients"].any()
        small, terms = given.get("small_pairs", np.zeros(0)) > 0, slice(-centred.x.shape[1], None)
        for name in sums.keys() & {"hessian", "score_products"} if small.any() else ():
            # In the scores' products, a row's weight is its squared residual.
            ratios = np.diag(sums[name])[terms] / np.diag(found.hessian)[terms]
            ratios = ratios[np.isfinite(ratios)]
            noise = self._pairs.noise(name, centred.x, found.weights, small, is_first=is_first)
            noise *= middle(ratios)
            changed[name] = sums[name] + np.pad(noise, (len(sums[name]) - len(noise), 0))
        if "spans" in given:
            events, exposure = (np.bincount(given["spans"], of, len(of)) for of in found.checks)
            blurred = exposure * (1 + _IN_EXPOSURE * blur.normal(len(exposure)))
            is_last = given["spans"] == np.arange(len(events))
            changed["baseline"] = np.stack([events + is_last * self._noise_in_events, blurred])
        return changed

    @cached_property
    def _pairs(self) -> PairBlur:
        return PairBlur(self._census, self._likelihood)

    @cached_property
    def _noise_in_events(self) -> Floats:
        """The noise that keeps each span's events apart from those of the curves' own spans.

        It is drawn once, since fresh noise on the same counts could be averaged away.
        """
        return self._noise(_IN_A_SPAN, len(self._likelihood.data.time_bins))

    def influence(self, given: Arrays) -> Arrays:
        """Return the tests of what is left of each term, given the others."""
        return floats(combinations.influence(self._census, self._screening, given))

    def _in_limbs(self, values: Arrays) -> Arrays:
        sites = len(self._likelihood.terms.sites)
        return floats({name: split(each, sites) for name, each in values.items()})
