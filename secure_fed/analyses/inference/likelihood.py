"""The interface through which the shared fit gets each row's part in a regression's likelihood."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from secure_fed.analyses.inference import blur
from secure_fed.analyses.inference.diagnostics import variance_count
from secure_fed.analyses.inference.limbs import Floats, Mask
from secure_fed.analyses.inference.screening import Screening
from secure_fed.analyses.inference.variances import VarianceDerivatives
from secure_fed.data.rows import ArrayRows
from secure_fed.learning.formula import Design
from secure_fed.methods import Terms
from secure_fed.plan.formula import declared_spread


class ModelRows(NamedTuple):
    """Rows as a fit takes them: the terms, the offset, the labels and the weights."""

    x: Floats
    offset: Floats
    y: Floats
    w: Floats

    def take(self, which: Mask) -> "ModelRows":
        return self if which.all() else ModelRows(*(rows_of(each, which) for each in self))


def rows_of(values: Floats, which: Mask) -> Floats:
    """Return the chosen rows, with each column in one piece, as the fits need it to be fast."""
    return values.T.take(np.flatnonzero(which), axis=-1).T


@dataclass(frozen=True)
class Derivatives:
    """A site's log-likelihood at one point, and minus its Hessian.

    `scores()` gives each row's part of the gradient, and `residuals` its part of an intercept's.
    `checks` are the likelihood's own totals. Where the site has its own intercept, the gradient and
    the Hessian are of the terms alone, the scores still begin with the intercept's, and `pooled`
    has the totals from which `pooled.py` finds one for all sites.
    `weights` has each row's weight in the Hessian, and `pooled_weights` its weight in `pooled`.
    With random intercepts, `variances` has the derivatives in the model's variances.
    """

    value: float
    gradient: Floats
    hessian: Floats
    checks: Floats
    weights: Floats
    residuals: Floats
    scores: Callable[[], Floats]
    pooled: Floats | None = None
    pooled_weights: Floats | None = None
    variances: VarianceDerivatives | None = None


@dataclass(frozen=True)
class Episodes:
    """Each row's bounded part under DP. The arrays have the shape (rows, intercepts).

    Residuals are in units of √dispersion. `reach` bounds a row's residuals and `most` its
    variances, and neither may depend on its outcome, so that weights from them bias nothing.
    """

    residuals: Floats
    variances: Floats
    slopes: Floats  # the variances, but 0 where the residual was cut
    reach: Floats
    most: Floats
    held: Mask  # (rows,): whether something was cut to keep within those


class Scale(NamedTuple):
    """A typical row's intercept, and its `variances`, `reach` and `most` as in `Episodes`."""

    intercept: float
    variance: float
    reach: float
    most: float


class Likelihood(ABC):
    """The base class of each kind of regression. `measure` names its effects in the report."""

    measure: str
    checks: str  # the name of the summand for `Derivatives.checks`
    ratios = True  # effects are shown as exp(coefficient)
    has_intercept = True  # in `coefficients.csv`
    has_events = True  # whether the outcome is an event, or a count of them
    least_dispersion: float | None = None  # None: the dispersion is 1
    held = ""  # completes "About 5 rows …", for `Episodes.held`

    def __init__(self, terms: Terms) -> None:
        assert terms.formula is not None
        self.terms, self.data, self.formula = terms, terms.data, terms.formula
        self.design = Design(terms.formula, terms.data)
        self.is_linear = terms.formula.link == "identity"
        self.variances = variance_count(terms)  # above 0 if the sites' intercepts are random

    @property
    def has_site_baselines(self) -> bool:
        """Whether each site has an intercept, or a baseline hazard, that stays with it."""
        return True

    @property
    def compares_within_sites(self) -> bool:
        """Whether the sums depend on which site each row is at."""
        return self.has_site_baselines or self.variances > 0

    def within_site(self) -> "Likelihood":
        """Return the same model with a baseline for each site, for a fit to one site's rows."""
        return self

    @cached_property
    def screening(self) -> Screening:
        """The tests for small cells that a fit without DP must pass."""
        return Screening(self.terms)

    def blur_of(self, fields: dict[str, Floats]) -> blur.Blur:
        """Return the noise that the sites add to an exact `newton` sum with these fields."""
        if fields["coarse"]:
            return blur.COARSE
        if self.variances:
            return blur.MIXED
        # Finer gradients could be solved for an entry that is blurred in the Hessian.
        if self.has_site_baselines or np.any(fields.get("small_pairs", 0)):
            return blur.FINE
        return blur.SLIGHT if self.screening.is_on else blur.NO_BLUR

    def ridge_penalty(self, intercepts: int) -> Floats:
        """Return what the penalty adds to the diagonal of minus the Hessian."""
        spreads = np.array([declared_spread(term, self.data) for term in self.formula.terms])
        return np.concatenate([np.zeros(intercepts), self.terms.options.ridge * spreads**2])

    def rows_to_fit(self, rows: ArrayRows, *, for_dp: bool = False) -> ArrayRows:
        """Return the rows to fit, complete or not. `for_dp` keeps one for each row read."""
        return rows

    def has_event(self, sample: ModelRows) -> Mask:
        """Return whether each row has the event. None has if the outcome is a measurement."""
        return (self.outcome(sample) > 0) & self.has_events

    def is_informative(self, sample: ModelRows) -> bool:
        """Return whether a site's rows say anything of the terms, beyond its own baseline."""
        if not len(sample.y):
            return False
        one_sided = self.one_sided(len(sample.y), self.has_event(sample).sum())
        return not (self.has_site_baselines and one_sided)

    def informative_rows(self, sample: ModelRows) -> Mask:
        """Return a mask of the rows that add to the gradient and to the Hessian."""
        return np.full(len(sample.y), self.is_informative(sample))

    def sample(self, rows: ArrayRows) -> tuple[ModelRows, Mask]:
        """Return all the rows, and a mask of those that have every value that the fit needs."""
        return self.model_rows(rows), self.complete(rows)

    def model_rows(self, rows: ArrayRows) -> ModelRows:
        """Return the rows as the fit takes them, with NaN for what they lack."""
        x, design = np.asfortranarray(rows.x), self.design
        return ModelRows(
            design.terms(x), design.offset(x), self.labels(rows), design.weights(x).copy()
        )

    def outcomes_of(self, rows: ArrayRows) -> ModelRows:
        """Return `model_rows` without their terms, for a question about the outcomes alone."""
        count = len(rows)
        return ModelRows(np.zeros((count, 0)), np.zeros(count), self.labels(rows), np.ones(count))

    def labels(self, rows: ArrayRows) -> Floats:
        """Return the rows' `ModelRows.y`."""
        return rows.y.astype(np.float64)

    def complete(self, rows: ArrayRows) -> Mask:
        """Return a mask of the rows whose terms and offset are all finite."""
        design, is_finite = self.design, np.isfinite(rows.x)
        found = np.isfinite(design.offset(rows.x))
        for name in self.formula.variables:
            found &= is_finite[:, design.places[name]]
        if any(len(term) > 1 for term in self.formula.terms):  # a product may overflow
            found &= np.isfinite(design.terms(rows.x)).all(1)
        return np.asarray(found)

    def outcome(self, sample: ModelRows) -> Floats:
        """Return each row's outcome, which is what the model explains."""
        return sample.y

    def exposure(self, sample: ModelRows) -> Floats:
        """Return each row's exposure or offset, whose mean `scale` takes."""
        return sample.offset

    def exposure_range(self) -> tuple[float, float]:
        """Return the usual range of `exposure`, from declared numbers."""
        usual = self.design.usual_offset()
        return usual - abs(usual), usual + abs(usual)

    def outcome_range(self) -> tuple[float, float]:
        """Return the range of `outcome`, from declared numbers."""
        low, high = self.data.label_range or (0.0, 1.0)
        return low, high

    def impossible(self, sample: ModelRows) -> Mask:
        """Return a mask of the rows whose outcome the likelihood does not allow."""
        return np.zeros(len(sample.y), bool)

    @abstractmethod
    def one_sided(self, rows: float, outcomes: float) -> str | None:
        """Return words such as "no events" if such rows have an infinite estimate, or None."""

    @abstractmethod
    def scale(self, outcome: float, exposure: float) -> Scale:
        """Return a typical row's scale, from the means of `outcome` and `exposure`."""

    @abstractmethod
    def derivatives(self, sample: ModelRows, intercept: float, coefficients: Floats) -> Derivatives:
        """Differentiate at a site's complete, centred rows. Any intercept comes first."""

    def value(
        self, sample: ModelRows, intercept: float, coefficients: Floats
    ) -> tuple[float, Floats]:
        """Return just the `value` and the `checks` of the `derivatives`."""
        found = self.derivatives(sample, intercept, coefficients)
        return found.value, found.checks

    def derivatives_at(self, sample: ModelRows, given: dict[str, Floats]) -> Derivatives:
        """Differentiate at the point that a broadcast gives."""
        return self.derivatives(sample, given["intercepts"][0], given["coefficients"])

    @abstractmethod
    def episodes(
        self, sample: ModelRows, intercepts: Floats, effect: Floats, dispersion: float
    ) -> Episodes:
        """Return the rows' parts under DP. `effect` is the predictor without the intercept."""

    def intercepts(self, fitted: float, checks: Floats) -> Floats:
        """Return the final model's intercepts, from the fit without DP."""
        return np.array([fitted])

    def dispersion(self, checks: Floats, freedom: float) -> float | None:
        """Estimate the residual variance without DP, or return None if the family fixes it."""
        return None

    @abstractmethod
    def describe(self) -> str:
        """Return sentences for the report on what is modelled."""

    def cautions(self, checks: Floats, freedom: float) -> list[str]:
        """Return the report's warnings about the fit without DP."""
        return []
