"""The two halves of each built-in analysis, with the steps of its view before its own."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from secure_fed.analyses.cox.halves import CoxSite, CoxSolver
from secure_fed.analyses.glm.families import GlmSite, GlmSolver
from secure_fed.analyses.inference.halves import Arrays, floats
from secure_fed.analyses.inference.limbs import Mask
from secure_fed.analyses.inference.patients import by_patient
from secure_fed.analyses.inference.site import RegressionSite
from secure_fed.analyses.solver import Request, Solver
from secure_fed.analyses.statistics.site import StatisticsSite
from secure_fed.analyses.statistics.solver import StatisticsSolver
from secure_fed.analyses.views import MEAN_WEIGHT, STEPS, view_in_words
from secure_fed.analyses.views.answers import ViewAnswers
from secure_fed.analyses.views.checks import ViewChecks
from secure_fed.analyses.views.published import (
    WeightedFigures,
    balance_of,
    sizes_of,
    weighted_statistics,
)
from secure_fed.data.rows import ArrayRows
from secure_fed.errors import InputError
from secure_fed.methods import Result, Section, SiteHalf, StepInput

_UNEVEN, _EXTREME = 4, 50  # a group's rows, over its effective size
_FEWEST = 10  # an effective size

log = logging.getLogger("secure_fed")


class ViewSite(SiteHalf, ABC):
    """Answers the steps of a view. In the analysis's own steps, the weights have a mean of 1."""

    _has_scaled = False

    @abstractmethod
    def select(self, rows: ArrayRows) -> tuple[ArrayRows, Mask]:
        """Return the rows that the analysis works on, and which of them are complete."""

    @cached_property
    def _answers(self) -> ViewAnswers:
        return ViewAnswers(self.terms, self.rows.as_read, self.rows.plain, self.select)

    def prepare(self, given: StepInput) -> None:
        super().prepare(given)
        if MEAN_WEIGHT in given.notes and not self._has_scaled:
            self.rows.set_weights(self._answers.blurred_weights / float(given.notes[MEAN_WEIGHT]))
            self._has_scaled = True

    def derived(self, given: StepInput, memory: Arrays) -> Arrays:
        return floats(self._answers.tests())

    def heavy_weights(self, given: StepInput, memory: Arrays) -> Arrays:
        return floats(self._answers.heavy(given.notes))

    def weighted_moments(self, given: StepInput, memory: Arrays) -> Arrays:
        return floats(self._answers.moments(given.notes))


class ViewSolver(Solver):
    """Asks for the sums of a view, and for none of the analysis's own until those have passed."""

    @cached_property
    def _checks(self) -> ViewChecks:
        return ViewChecks(self.terms)

    def _view_totals(self) -> Arrays:
        return {k: v for step in STEPS for total in self.opened(step) for k, v in total.items()}

    def _figures(self, place: int = 0) -> WeightedFigures:
        table, sites = self._checks.tables[place], len(self.terms.sites)
        return WeightedFigures(table, self._view_totals(), sites, with_overall=place > 0)

    def _waiting(self) -> list[str]:
        return [step for step in STEPS if step in self._declared and not self.opened(step)]

    def _refusal(self) -> str | None:
        if not self.opened("derived"):
            return None
        problem = self._checks.problem(self._view_totals())
        if problem or not self.opened("weighted_moments"):
            return problem
        figures = self._figures()
        rows, sizes = figures.counts[:, 0], figures.effective_sizes
        if not np.all(sizes >= np.maximum(rows / _EXTREME, np.minimum(_FEWEST, rows / _UNEVEN))):
            return f"the weights are extreme: {self._worth(figures)}; {self._checks.remedy}"
        return None

    @staticmethod
    def _worth(figures: WeightedFigures) -> str:
        rows, sizes = figures.counts[:, 0], np.nan_to_num(figures.effective_sizes)
        worst = int(np.argmin(sizes / rows))
        group = figures.table.groups[worst] or "the cohort"
        return f"the {rows[worst]:,.0f} rows of {group} count as only {sizes[worst]:,.0f}"

    def request(self, step: str) -> Request:
        waiting = self._waiting()
        is_early = (step in STEPS or waiting) and [step] != waiting[:1]
        if is_early or self._refusal():
            return None
        if step == "derived":
            return {}
        if step == "heavy_weights":
            return {"limits": self._checks.limits(self._view_totals())}
        if step == "weighted_moments":
            return {f"{t.name}_rows": t.to_sum(self._view_totals()) for t in self._checks.tables}
        fields = super().request(step)  # type: ignore[safe-super]
        if fields is None or "weighted_moments" not in self._declared:
            return fields
        figures = self._figures()
        return {**fields, MEAN_WEIGHT: figures.weights[:, 0].sum() / figures.counts[:, 0].sum()}

    @property
    def _has_own_steps(self) -> bool:
        return bool(self._declared - set(STEPS))

    @property
    def finished(self) -> bool:
        if self._refusal():
            return True
        return not self._waiting() and (not self._has_own_steps or super().finished)

    def results(self) -> Sequence[Result]:
        if problem := self._refusal():
            raise InputError(problem)
        if waiting := self._waiting():
            raise InputError(f"the sum {waiting[0]} never opened; see that every site takes part")
        if not self._has_own_steps:
            return [*weighted_statistics(self.terms, self._figures(1)), *self._of_the_view()]
        try:
            return [*super().results(), *self._of_the_view()]
        except InputError as error:
            raise InputError(*map(self._in_terms_of_the_formula, error.problems)) from None

    def _in_terms_of_the_formula(self, problem: str) -> str:
        """Have a fix name `formula`, where that takes the place of the keys that it names."""
        if self.terms.view and self.terms.view.formula:
            for key in ("columns", "interactions"):
                problem = problem.replace(f"with {self.terms.method}.{key}", "in formula")
                problem = problem.replace(f"{self.terms.method}.{key}", "formula")
        return problem.replace("out in formula", "out of formula")

    def _of_the_view(self) -> Iterator[Result]:
        lines = list(view_in_words(self.terms))
        if not self.opened("weighted_moments"):
            yield from [Section("Cohort and variables", lines)] if lines else []
            return
        figures, cautions = self._figures(), list[str]()
        if not self._checks.unweighted.verdicts(self._view_totals()).empty.all():
            cautions.append("Some rows have no weight above 0, and were left out.")
        if np.any(figures.effective_sizes * _UNEVEN < figures.counts[:, 0]):
            cautions.append(
                f"The weights are uneven: {self._worth(figures)}; {self._checks.remedy}."
            )
        for line in cautions:
            log.warning("%s", line)
        yield from (Section("Cohort and weights", [*lines, *cautions]), sizes_of(figures))
        yield from balance_of(figures) if figures.table.columns else ()


class _RegressionViewSite(ViewSite, RegressionSite):
    def select(self, rows: ArrayRows) -> tuple[ArrayRows, Mask]:
        likelihood = self.likelihood(self.terms)
        own = likelihood.rows_to_fit(rows)
        return own, likelihood.complete(own)


class GlmViewSite(_RegressionViewSite, GlmSite):
    """`glm` at a site."""


class GlmViewSolver(ViewSolver, GlmSolver):
    """`glm` at the coordinator."""

    steps = (*STEPS, *GlmSolver.steps)


class CoxViewSite(_RegressionViewSite, CoxSite):
    """`cox` at a site."""


class CoxViewSolver(ViewSolver, CoxSolver):
    """`cox` at the coordinator."""

    steps = (*STEPS, *CoxSolver.steps)


class StatisticsViewSite(ViewSite, StatisticsSite):
    """`statistics` at a site."""

    def select(self, rows: ArrayRows) -> tuple[ArrayRows, Mask]:
        own = by_patient(rows, self.terms.data)
        return own, np.ones(len(own), bool)


class StatisticsViewSolver(ViewSolver, StatisticsSolver):
    """`statistics` at the coordinator."""

    steps = (*STEPS, *StatisticsSolver.steps)
