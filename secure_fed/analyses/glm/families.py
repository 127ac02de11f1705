"""The three families with their canonical links, and the two halves that fit any of them."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy

from secure_fed.analyses.glm.random_intercepts import NODES, marginal_derivatives
from secure_fed.analyses.inference.cross_products import cross_products, weighted_centre
from secure_fed.analyses.inference.dominance import held_down
from secure_fed.analyses.inference.likelihood import (
    Derivatives,
    Episodes,
    Likelihood,
    ModelRows,
    Scale,
)
from secure_fed.analyses.inference.limbs import Floats, Mask
from secure_fed.analyses.inference.site import RegressionSite
from secure_fed.analyses.inference.solver import RegressionSolver
from secure_fed.methods import Terms

_REACH = 3.5  # of a residual under DP, in standard deviations
_ROWS_AT_A_TIME = 2**14  # so that they stay in the cache
_OVERDISPERSED = 1.5
_LARGEST_EFFECT = 1e12  # in log odds. Past it, rounding leaves no intercept to find
_LAST_STEP = 1e-6  # toward an intercept. The error that is left is about its square


def _logit(share: float) -> float:
    with np.errstate(all="ignore"):
        return float(np.log(np.divide(share, 1 - share)))


class Family(Likelihood):
    """A GLM family with its canonical link, so a row's gradient is its terms times y − mean."""

    checks = "squared_residuals"

    @abstractmethod
    def moments(self, predictor: Floats) -> tuple[Floats, Floats]:
        """Return each row's mean, and its variance at a dispersion of 1."""

    @abstractmethod
    def log_likelihoods(self, predictor: Floats, y: Floats) -> Floats:
        """Return each row's log-likelihood. A linear model's leaves out the dispersion."""

    @abstractmethod
    def reach(self, mean: Floats) -> Floats:
        """Return the largest residual that DP leaves unclipped, in units of √dispersion."""

    @abstractmethod
    def own_intercept(self, effect: Floats, y: Floats, w: Floats) -> float:
        """Return the intercept at which the rows' means add up to their outcomes."""

    @property
    def has_site_baselines(self) -> bool:
        return bool(self.terms.options.sites == "fixed")

    def within_site(self) -> Likelihood:
        options = self.terms.options.model_copy(update={"sites": "fixed"})
        return type(self)(replace(self.terms, options=options))

    def derivatives_at(self, sample: ModelRows, given: dict[str, Floats]) -> Derivatives:
        intercept, coefficients = given["intercepts"][0], given["coefficients"]
        if self.variances:
            return marginal_derivatives(self, sample, intercept, coefficients, given["variances"])
        x, offset, y, w = sample
        found = self._differentiated(sample, intercept, effect := x @ coefficients + offset)
        if not self.has_site_baselines:
            return found
        mean, weights = self.moments(intercept + effect)
        weights = weights * w
        pooled = np.array([w @ (y - mean), weights.sum(), *weights @ x])
        return replace(found, pooled=pooled, pooled_weights=weights)

    def derivatives(self, sample: ModelRows, intercept: float, coefficients: Floats) -> Derivatives:
        """Differentiate the likelihood or, if the site has its own intercept, its profile.

        Those are the usual ones, of terms that are centred on the site's weighted means.
        """
        return self._differentiated(sample, intercept, sample.x @ coefficients + sample.offset)

    def value(
        self, sample: ModelRows, intercept: float, coefficients: Floats
    ) -> tuple[float, Floats]:
        return self._fitted(sample, intercept, sample.x @ coefficients + sample.offset)[:2]

    def _fitted(
        self, sample: ModelRows, intercept: float, effect: Floats
    ) -> tuple[float, Floats, Floats, Floats]:
        """Return the `value`, `checks`, `weights` and `residuals` of the `derivatives`."""
        y, w = sample.y, sample.w
        if self.has_site_baselines:
            if not self.is_informative(sample):  # the intercept is infinite, and fits every row
                return 0.0, np.zeros(1), np.zeros(len(y)), np.zeros(len(y))
            intercept = self.own_intercept(effect, y, w)
        value, (weights, residuals, squares) = 0.0, np.empty((3, len(y)))
        for start in range(0, len(y), _ROWS_AT_A_TIME):
            rows = slice(start, start + _ROWS_AT_A_TIME)
            mean, variance = self.moments(predictor := intercept + effect[rows])
            value += float(w[rows] @ self.log_likelihoods(predictor, y[rows]))
            errors = y[rows] - mean
            weights[rows], residuals[rows] = w[rows] * variance, w[rows] * errors
            squares[rows] = np.where(variance > 0, residuals[rows] * errors / variance, 0)
        if not self.is_linear:  # they then serve only for a caution
            squares = held_down(squares, self.terms.privacy.min_cell)
        return value, np.array([squares.sum()]), weights, residuals

    def _differentiated(self, sample: ModelRows, intercept: float, effect: Floats) -> Derivatives:
        value, checks, weights, residuals = self._fitted(sample, intercept, effect)
        x, first = sample.x, int(self.has_site_baselines)
        is_centred = self.has_site_baselines and self.is_informative(sample)
        centre = weighted_centre(x, weights) if is_centred else np.zeros(x.shape[1])
        gradient, hessian = cross_products(x, centre, residuals, weights)

        def scores() -> Floats:
            return np.vstack([residuals, (x - centre).T * residuals]).T

        gradient, hessian = gradient[first:], hessian[first:, first:]
        return Derivatives(value, gradient, hessian, checks, weights, residuals, scores)

    def describe(self) -> str:
        baselines = "Each site has its own intercept, so patients are compared within their site."
        if self.variances:
            baselines = (
                "The sites' intercepts are random, with a normal distribution. The fit is by "
                f"maximum likelihood, with adaptive quadrature on {NODES} points."
            )
        elif not self.has_site_baselines:
            baselines = "All sites share one intercept, so differences between them can bias it."
        return f"{self.title()} {baselines}"

    @abstractmethod
    def title(self) -> str:
        """Return a sentence that names the kind of regression, and its outcome."""

    def episodes(
        self, sample: ModelRows, intercepts: Floats, effect: Floats, dispersion: float
    ) -> Episodes:
        mean, variance = self.moments(intercepts + effect[:, None])
        residuals, reach = (sample.y[:, None] - mean) / math.sqrt(dispersion), self.reach(mean)
        held = np.abs(residuals) > reach
        return Episodes(
            residuals.clip(-reach, reach), variance, variance * ~held, reach, variance, held[:, 0]
        )

    def _scale(self, intercept: float, predictor: float) -> Scale:
        mean, variance = self.moments(np.array(predictor))
        return Scale(intercept, float(variance), float(self.reach(mean)), float(variance))


class Binomial(Family):
    """Logistic regression. The event is the second of `data.classes`."""

    measure = "Odds ratio"

    def moments(self, predictor: Floats) -> tuple[Floats, Floats]:
        odds = np.exp(-np.abs(predictor))  # of the less likely outcome, so they cannot overflow
        likelier = 1 / (1 + odds)
        return np.maximum(odds, predictor > 0) * likelier, odds * likelier * likelier

    def log_likelihoods(self, predictor: Floats, y: Floats) -> Floats:
        against = (1 - 2 * y) * predictor
        return np.asarray(-np.maximum(against, 0) - np.log1p(np.exp(-np.abs(against))))

    def reach(self, mean: Floats) -> Floats:
        return np.maximum(mean, 1 - mean)

    def own_intercept(self, effect: Floats, y: Floats, w: Floats) -> float:
        """Find it by Newton's method, but bisect where that would leave its bounds or be slow."""
        events, middle = w @ y, _logit(w @ y / w.sum())
        low, high = middle - effect.max() - 1, middle - effect.min() + 1
        if not max(abs(low), abs(high)) < _LARGEST_EFFECT:
            return math.nan
        at, step, mean = middle - w @ effect / w.sum(), high - low, np.empty(len(y))
        with np.errstate(all="ignore"):
            while abs(step) > 1e-12 * (1 + abs(at)):
                np.exp(np.subtract(-at, effect, out=mean), out=mean)
                np.reciprocal(np.add(mean, 1, out=mean), out=mean)
                expected = w @ mean
                excess, slope = expected - events, expected - w @ np.square(mean, out=mean)
                low, high = (low, at) if excess > 0 else (at, high)
                newton = -excess / slope
                if abs(newton) < _LAST_STEP:
                    return float(at + newton)
                is_sound = low < at + newton < high and abs(newton) < abs(step) / 2
                step = newton if is_sound else (low + high) / 2 - at
                at += step
        return float(at)

    def scale(self, outcome: float, exposure: float) -> Scale:
        return self._scale(_logit(outcome) - exposure, _logit(outcome))

    def one_sided(self, rows: float, outcomes: float) -> str | None:
        event = self.data.classes[1]
        return {0: f"no events ({event!r})", rows: f"only events ({event!r})"}.get(outcomes)

    def title(self) -> str:
        other, event = self.data.classes
        return f"Logistic regression of {self.data.label} = {event} against {other}."


class Gaussian(Family):
    """Linear regression."""

    measure, ratios, has_events, least_dispersion = "Mean difference", False, False, 0.0
    held = f"had a residual of over {_REACH} standard deviations, which was cut to that"

    def moments(self, predictor: Floats) -> tuple[Floats, Floats]:
        return predictor, np.ones_like(predictor)

    def log_likelihoods(self, predictor: Floats, y: Floats) -> Floats:
        return -np.square(y - predictor) / 2

    def reach(self, mean: Floats) -> Floats:
        return np.full_like(mean, _REACH)

    def scale(self, outcome: float, exposure: float) -> Scale:
        return self._scale(outcome - exposure, outcome)

    def one_sided(self, rows: float, outcomes: float) -> str | None:
        return None

    def dispersion(self, checks: Floats, freedom: float) -> float | None:
        return None if self.variances else float(checks[0] / freedom)

    def own_intercept(self, effect: Floats, y: Floats, w: Floats) -> float:
        return float(w @ (y - effect) / w.sum())

    def title(self) -> str:
        return f"Linear regression of {self.data.label}."


class Poisson(Family):
    """Poisson regression. Under DP its errors allow for overdispersion."""

    measure, least_dispersion = "Rate ratio", 1.0
    held = Gaussian.held

    def moments(self, predictor: Floats) -> tuple[Floats, Floats]:
        mean = np.exp(predictor)
        return mean, mean

    def log_likelihoods(self, predictor: Floats, y: Floats) -> Floats:
        return np.asarray(y * predictor - np.exp(predictor) - scipy.special.gammaln(y + 1))

    def reach(self, mean: Floats) -> Floats:
        return 1 + _REACH * np.sqrt(mean)  # a small mean has a long tail

    def exposure(self, sample: ModelRows) -> Floats:
        with np.errstate(over="ignore"):
            return np.exp(sample.offset)

    def exposure_range(self) -> tuple[float, float]:
        return 0.0, 2 * math.exp(np.clip(self.design.usual_offset(), -100, 100))

    def outcome_range(self) -> tuple[float, float]:
        return 0.0, max(1.0, super().outcome_range()[1])

    def impossible(self, sample: ModelRows) -> Mask:
        return sample.y < 0

    def scale(self, outcome: float, exposure: float) -> Scale:
        return self._scale(math.log(outcome / max(exposure, 1e-30)), math.log(outcome))

    def one_sided(self, rows: float, outcomes: float) -> str | None:
        return None if outcomes else "no events"

    def own_intercept(self, effect: Floats, y: Floats, w: Floats) -> float:
        return float(np.log(w @ y) - scipy.special.logsumexp(effect, b=w))

    def title(self) -> str:
        return f"Poisson regression of {self.data.label}."

    def cautions(self, checks: Floats, freedom: float) -> list[str]:
        ratio = checks[0] / freedom
        text = (
            f"The counts vary {ratio:.1f} times as much as a Poisson model expects, so its "
            'intervals are too narrow. Set glm.errors = "robust".'
        )
        if self.variances:
            text = text.replace("Set ", 'Set glm.sites = "fixed" and ')
        return [text] if ratio > _OVERDISPERSED and self.terms.options.errors == "model" else []


def family_of(terms: Terms) -> Family:
    """Return the likelihood that the study's `glm.family` names."""
    families: dict[str, Callable[[Terms], Family]]
    families = {"binomial": Binomial, "gaussian": Gaussian, "poisson": Poisson}
    return families[terms.options.family](terms)


class GlmSite(RegressionSite):
    likelihood = staticmethod(family_of)


class GlmSolver(RegressionSolver):
    likelihood = staticmethod(family_of)
