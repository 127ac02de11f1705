"""The declaration of an analysis: a computation on tables that trains no network."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from secure_fed.plan.declaration import Declaration
from secure_fed.plan.members import Member
from secure_fed.plan.steps import Field, Step
from secure_fed.plan.terms import Terms
from secure_fed.plan.view import PROPENSITY
from secure_fed.study.keys.settings import NETWORK_SECTIONS, Settings


@dataclass(frozen=True)
class Analysis(Declaration):
    """An analysis says what a site's rows add to each sum, and has a solver for the totals.

    `site` is a subclass of `SiteHalf`, which gets a table's values in their own units, with no row
    held out. The `coordinator` of a built-in analysis is a subclass of `analyses.solver.Solver`.
    """

    sections, policy_key, verb = (), "min_cell", "run"
    scales_values, holds_out_rows, sends_results = False, False, True

    def study_conflicts(self, settings: Settings) -> Iterator[str]:
        if (kind := settings.data.kind) != "table":
            yield f"method {self.name} works on tables, and data.kind is {kind}; use another method"
        if settings.target and settings.target.adapt:
            yield "target.adapt relabels the target for a network's head of classes; remove it"

    def unused_keys(self, settings: Settings, *, is_built_in: bool) -> Iterator[str]:
        yield from (*NETWORK_SECTIONS, "evaluation.holdout", "privacy.evaluation_share")
        yield "aggregation.max_target_step"
        if is_built_in:  # a user's method may read any key
            yield from ("privacy.refreshes", "privacy.weights_share", "privacy.head_share")
            yield from ("aggregation.max_weight_ratio", "aggregation.statistics_bound")
            yield from ("seed", "aggregation.bits")

    def all_steps(self, terms: Terms, own: Sequence[Step]) -> list[Step]:
        shared = self.own_model(terms)
        if earlier := terms.view and terms.view.propensity:
            shape = (2 + len(earlier.formula.terms),)
            shared.append(Field(PROPENSITY, "the fit that gives the weights", shape, "float64"))
        return [replace(step, fields=(*shared, *step.fields)) for step in own]

    def does_the_work(self, step: str, main_step: str, *, is_sum: bool) -> bool:
        return is_sum  # an analysis needs every one of its sums

    def subject(self, terms: Terms) -> str:
        return self.name

    def work(self, terms: Terms, sites: str, rounds: str) -> str:
        fit = f"fit a regression for {terms.task.outcome}"
        return (
            f"Together, {sites} {fit if terms.formula else 'analyse their tables'}. They use "
            f"the method {self.name}, for at most {rounds}."
        )


@dataclass(frozen=True)
class Composite(Analysis):
    """The method of a study with `[[analyses]]`. Its functions find them in `Terms.members`."""

    most_rounds: Callable[[Sequence[Member]], int] = field(kw_only=True)

    def study_conflicts(self, settings: Settings) -> Iterator[str]:
        yield from super().study_conflicts(settings)
        for key in ("target", "evaluation"):
            if (holder := getattr(settings, key)) and holder.source:
                yield (
                    f"{key} has data to score, but [[analyses]] have no one model; remove it, and "
                    "afterwards run `secure-fed evaluate RUN/ANALYSIS FILE`"
                )

    def work(self, terms: Terms, sites: str, rounds: str) -> str:
        count = len(terms.members)
        analyses = f"{count} analyses" if count > 1 else "one analysis"
        return f"Together, {sites} carry out {analyses} of their tables, in at most {rounds}."
