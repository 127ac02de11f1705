"""The three families, each with its canonical link."""

import math
from abc import abstractmethod
from collections.abc import Callable

import numpy as np
from scipy.special import expit, logit

from secure_fed.methods import Terms
from secure_fed.methods.inference.likelihood import (
    Derivatives,
    Episodes,
    Likelihood,
    Mask,
    Sample,
    Scale,
)
from secure_fed.methods.inference.limbs import Floats

_REACH = 3.5  # of a residual under DP, in standard deviations
_OVERDISPERSED = 1.5


class Family(Likelihood):
    """With a canonical link, a row's gradient is its terms times y − mean."""

    checks = "squared_residuals"

    @abstractmethod
    def moments(self, predictor: Floats) -> tuple[Floats, Floats]:
        """Each row's mean, and its variance at a dispersion of 1."""

    @abstractmethod
    def log_likelihoods(self, predictor: Floats, y: Floats) -> Floats:
        """Each row's, but for a constant."""

    @abstractmethod
    def reach(self, mean: Floats) -> Floats:
        """The largest residual that is taken whole under DP, in units of √dispersion."""

    def derivatives(self, sample: Sample, intercept: float, coefficients: Floats) -> Derivatives:
        predictor = intercept + sample.x @ coefficients + sample.offset
        x, (mean, variance) = np.insert(sample.x, 0, 1, axis=1), self.moments(predictor)
        value, residuals = self.log_likelihoods(predictor, sample.y).sum(), sample.y - mean
        pearson = np.sum(residuals**2 / variance, where=variance > 0)
        return Derivatives(value, x * residuals[:, None], x.T * variance @ x, np.array([pearson]))

    def episodes(
        self, sample: Sample, intercepts: Floats, effect: Floats, dispersion: float, most: float
    ) -> Episodes:
        mean, variance = self.moments(intercepts + effect[:, None])
        residuals, reach = (sample.y[:, None] - mean) / math.sqrt(dispersion), self.reach(mean)
        held = np.abs(residuals) > reach
        return Episodes(
            residuals.clip(-reach, reach), variance * ~held, reach, variance, held[:, 0]
        )

    def _scale(self, intercept: float, predictor: float) -> Scale:
        mean, variance = self.moments(np.array(predictor))
        return Scale(intercept, float(variance), float(self.reach(mean)), float(variance))


class Binomial(Family):
    """Logistic regression. The event is the second of `data.classes`."""

    measure = "Odds ratio"

    def moments(self, predictor: Floats) -> tuple[Floats, Floats]:
        mean = expit(predictor)
        return mean, mean * expit(-predictor)

    def log_likelihoods(self, predictor: Floats, y: Floats) -> Floats:
        return -np.logaddexp(0, (1 - 2 * y) * predictor)

    def reach(self, mean: Floats) -> Floats:
        return np.maximum(mean, 1 - mean)

    def scale(self, outcome: float, exposure: float) -> Scale:
        return self._scale(logit(outcome) - exposure, logit(outcome))

    def one_sided(self, rows: float, outcomes: float) -> str | None:
        event = self.data.classes[1]
        return {0: f"no events ({event!r})", rows: f"only events ({event!r})"}.get(outcomes)

    def describe(self, outcomes: float | None) -> str:
        other, event = self.data.classes
        count = "" if outcomes is None else f", with {outcomes:,.0f} events"
        return f"Logistic regression of {self.data.label} = {event} against {other}{count}."


class Gaussian(Family):
    """Linear regression."""

    measure, ratios, least_dispersion = "Mean difference", False, 0.0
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
        return float(checks[0] / freedom)

    def describe(self, outcomes: float | None) -> str:
        return f"Linear regression of {self.data.label}."


class Poisson(Family):
    """Poisson regression. Under DP its errors allow for overdispersion."""

    measure, least_dispersion = "Rate ratio", 1.0
    held = Gaussian.held

    def moments(self, predictor: Floats) -> tuple[Floats, Floats]:
        mean = np.exp(predictor)
        return mean, mean

    def log_likelihoods(self, predictor: Floats, y: Floats) -> Floats:
        return y * predictor - np.exp(predictor)

    def reach(self, mean: Floats) -> Floats:
        return 1 + _REACH * np.sqrt(mean)  # a small mean has a long tail

    def exposure(self, sample: Sample) -> Floats:
        with np.errstate(over="ignore"):
            return np.exp(sample.offset)

    def exposure_range(self) -> tuple[float, float]:
        return 0.0, 2 * math.exp(np.clip(self.design.usual_offset(), -100, 100))

    def outcome_range(self) -> tuple[float, float]:
        return 0.0, max(1.0, super().outcome_range()[1])

    def impossible(self, sample: Sample) -> Mask:
        return sample.y < 0

    def scale(self, outcome: float, exposure: float) -> Scale:
        return self._scale(math.log(outcome / max(exposure, 1e-30)), math.log(outcome))

    def one_sided(self, rows: float, outcomes: float) -> str | None:
        return None if outcomes else "no events"

    def describe(self, outcomes: float | None) -> str:
        return f"Poisson regression of {self.data.label}."

    def cautions(self, checks: Floats, freedom: float) -> list[str]:
        ratio = checks[0] / freedom
        text = (
            f"The counts vary {ratio:.1f} times as much as a Poisson model expects, so its "
            'intervals are too narrow. Set glm.errors = "robust".'
        )
        return [text] if ratio > _OVERDISPERSED and self.terms.options.errors == "model" else []


FAMILIES: dict[str, Callable[[Terms], Family]] = {
    "binomial": Binomial,
    "gaussian": Gaussian,
    "poisson": Poisson,
}
