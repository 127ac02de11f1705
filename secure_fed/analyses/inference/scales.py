"""Guess the terms' scales from the study alone, as the start of a fit under DP.

An interaction such as age × stage is nearly collinear with stage, since ages are far from 0. So
the scales here are those of products of centred columns, which are nearly uncorrelated.
"""

import math
from collections.abc import Mapping

import numpy as np
import scipy

from secure_fed.analyses.inference.baseline import TimeBases
from secure_fed.analyses.inference.interactions import at_values
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.plan.formula import Factor, is_indicator, range_of

_OF_A_CATEGORY = 0.45  # the usual standard deviation of a yes or no


class Scales:
    """The guessed scales. Matrices cover any shared shape of the hazard, and then the terms."""

    def __init__(self, likelihood: Likelihood) -> None:
        self._formula, data = likelihood.formula, likelihood.data
        self._shared = TimeBases.of(data).shared
        names = {factor.column for term in self._formula.terms for factor in term}
        columns = {name: data.columns[name] for name in names}
        self._numbers = {
            name
            for name, column in columns.items()
            if not column.categories and not is_indicator((Factor(name),), data)
        }
        self._centres = {
            name: 1 / len(column.categories) if column.categories else sum(range_of(column)) / 2
            for name, column in columns.items()
        }
        self._spreads = dict.fromkeys(names, _OF_A_CATEGORY) | {
            name: float(np.ptp(range_of(columns[name]))) / 4 for name in self._numbers
        }

    @property
    def means(self) -> Floats:
        """A guess at each term's mean."""
        terms = self._formula.terms
        return np.array([math.prod(self._centres[f.column] for f in term) for term in terms])

    def covariance(self) -> Floats:
        """Return a guess at the covariance of the terms."""
        steps = self._steps(self._centres, self._spreads)
        return np.asarray(scipy.linalg.block_diag(np.eye(self._shared.shape[1]), steps.T @ steps))

    def categories(self, means: Floats, covariance: Floats) -> Floats:
        """Return a row for each category and time bin, which says how the terms differ there.

        Where the category has an interaction with a number, another row says how they differ at
        one standard deviation of that number. `means` and `covariance` are the latest estimates.
        """
        terms, first = self._formula.terms, self._shared.shape[1]
        deviations = np.sqrt(np.diag(covariance))[first:]
        alone = {n: terms.index((Factor(n),)) for n in self._numbers if (Factor(n),) in terms}
        centres = {name: means[place] for name, place in alone.items()}
        spreads = {
            n: deviations[alone[n]] if n in alone else self._spreads[n] for n in self._numbers
        }
        steps = self._steps(centres, dict.fromkeys(self._spreads, 1.0) | spreads)
        crossed = [tuple(factor.column for factor in term) for term in terms]
        rows = []
        for names in dict.fromkeys(each for each in crossed if set(each) - self._numbers):
            own = steps[[each == names for each in crossed]]
            own = np.vstack([own, np.zeros(len(terms))])  # the last is the reference category
            rows += list(own - own.mean(0))
        bins = self._shared if first else np.zeros((0, 0))
        return np.asarray(scipy.linalg.block_diag(bins, np.reshape(rows, (-1, len(terms)))))

    def _steps(self, centres: Mapping[str, float], spreads: Mapping[str, float]) -> Floats:
        """Return how all terms change as each term's product of centred columns does."""
        return np.array(
            [
                at_values(self._formula, term, centres) * math.prod(spreads[f.column] for f in term)
                for term in self._formula.terms
            ]
        )
