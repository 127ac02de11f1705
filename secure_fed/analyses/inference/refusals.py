"""Find, from a regression's tests and its sum `cohort`, what cannot be fitted or may not be summed.

These messages are published too. They rest on verdicts, so none of them can hold a small count.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from secure_fed.analyses.inference.cells import Cell
from secure_fed.analyses.inference.cohort import Cohort, culprit
from secure_fed.analyses.inference.diagnostics import FEWEST_RANDOM_SITES
from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.limbs import Mask
from secure_fed.analyses.inference.screening import PATIENTS_PER_PARAMETER, Group
from secure_fed.study.keys.spelling import listing


@dataclass(frozen=True)
class Obstacle:
    """A reason to refuse a fit, with the column, and perhaps its category, that is at fault."""

    cause: str
    fix: str
    column: str | None = None
    category: str | None = None

    def __str__(self) -> str:
        return f"{self.cause}; {self.fix}"


def _first(*kinds: Iterable[Obstacle]) -> list[Obstacle]:
    return next((found for kind in kinds if (found := list(dict.fromkeys(kind)))), [])


def _named(cell: Cell) -> str:
    return " with ".join(map(str, cell))


class Obstacles:
    """Reads the verdicts in the sums that have opened. Each method reports one kind of problem."""

    def __init__(self, likelihood: Likelihood, total: Arrays) -> None:
        self._likelihood, self._tests, self._total = likelihood, likelihood.screening, total
        self._section, self._label = likelihood.terms.method, likelihood.data.label
        self._few = f"fewer than {self._tests.least} patients"

    def before_any_exact_sum(self) -> list[Obstacle]:
        """Return what the first tests have found."""
        return _first(
            self._of_the_cohort(),
            self._of_single_cells(),
            self._of_crossings(),
            self._of_extremes(),
            self._of_twins(),
        )

    def before_newton(self, cohort: Cohort) -> list[Obstacle]:
        """Return what the sums before the first Newton step have found so far."""
        return self.before_any_exact_sum() or _first(
            self._of_moments(cohort),
            self._of_outcomes_in_cells(),
            self._of_constant_terms(cohort),
            self._of_influence(),
        )

    def _of_the_cohort(self) -> Iterator[Obstacle]:
        likelihood, tests, total = self._likelihood, self._tests, self._total
        groups, outcomes = tests.groups.verdicts(total), tests.outcomes.verdicts(total)
        section, label, terms = self._section, self._label, len(likelihood.formula.terms)
        blamed = culprit(likelihood, total["losses"][0])
        gaps = f", and {blamed!r} has the most gaps" if blamed else ""
        fewer, ignored = f"choose fewer with {section}.columns", 'set glm.sites = "ignored"'
        if groups.few[Group.COMPLETE] or groups.empty[Group.COMPLETE]:
            how_many = f"fewer than {tests.least}" if groups.few[Group.COMPLETE] else "none"
            cause = f"of the patients, {how_many} have every value{gaps}"
            yield Obstacle(cause, f"that is too few for {terms} terms, so {fewer}", blamed)
        elif groups.local[Group.COMPLETE]:
            cause = (
                f"only one or two sites have rows with every value{gaps}, so the sums would be "
                "theirs"
            )
            yield Obstacle(
                cause, f"leave the column out with {section}.columns, or add sites", blamed
            )
        elif not groups.empty[Group.IMPOSSIBLE]:
            how_many = f"fewer than {tests.least}" if groups.few[Group.IMPOSSIBLE] else "some"
            cause = f"{label!r} is negative in {how_many} rows, which a count cannot be"
            yield Obstacle(cause, f"correct them, or change {section}.family")
        elif lacks := self._one_sided(outcomes.empty):
            cause = (
                f"the rows that have every value have {lacks} in {label!r}, so nothing can be "
                "estimated"
            )
            yield Obstacle(cause, "check data.label and data.classes")
        elif groups.empty[Group.INFORMATIVE]:
            cause = (
                f"{label!r} is the same in all rows of each site, so the sites' own baselines "
                "explain it"
            )
            yield Obstacle(cause, f"check data.label, or {ignored}")
        elif outcomes.few.any():
            cause = (
                f"{self._few} {self._outcome(int(outcomes.few.argmax()))}, so the sums would give "
                "their values away"
            )
            yield Obstacle(
                cause,
                "merge it with another outcome, bring more patients, or lower privacy.min_cell",
            )
        elif outcomes.local.any():
            cause = (
                "only one or two sites have patients who "
                f"{self._outcome(int(outcomes.local.argmax()))}, so the sums would be those sites' "
                "own"
            )
            yield Obstacle(cause, "merge it with another outcome, or add sites")
        elif groups.local[Group.INFORMATIVE]:
            cause = (
                f"{label!r} varies within only one or two sites, so the sums would be those sites' "
                "own"
            )
            yield Obstacle(cause, f"add sites, or {ignored}")
        elif tests.enough.verdicts(total).few.any():
            cause = (
                f"a model of {terms} terms needs {tests.enough.least:,} patients who have "
                f"every value ({PATIENTS_PER_PARAMETER} for each term and for the baseline), "
                f"or its sums could be solved for their rows. There are fewer{gaps}"
            )
            yield Obstacle(cause, f"merge categories, or {fewer}", blamed)

    def _one_sided(self, empty: Mask) -> str | None:
        """Return words such as "no events", given the outcome's conditions that nobody meets."""
        return self._likelihood.one_sided(2, 0 if empty[0] else 2 if empty[-1] else 1)

    def _outcome(self, place: int) -> str:
        """Return words for the patients who meet one of the outcome's conditions."""
        if self._likelihood.data.time or self._likelihood.formula.link == "logit":
            return f"{'lack' if place else 'have'} the event in {self._label!r}"
        return f"have {self._tests.outcome_conditions[place]}"

    def _of_cell(self, cell: Cell, cause: str, more: str = "lower privacy.min_cell") -> Obstacle:
        """Return the obstacle of a cell, with the ways to merge it or to drop it."""
        (first, *others), section = cell, self._section
        if others:
            return Obstacle(cause, f"merge categories, change {section}.interactions, or {more}")
        fix = f"leave the column out with {section}.columns, or {more}"
        if first.category is not None:
            key = f"data.columns.{first.column}.categories"
            fix = (
                f"merge it with another category (remove it from {key}, and write that one as "
                f'"NAME (or any other)"), {fix}'
            )
        return Obstacle(cause, fix, first.column, first.category)

    def _of_single_cells(self) -> Iterator[Obstacle]:
        """Yield an obstacle for each category that fails, and one for each number that does."""
        likelihood, section, singles = self._likelihood, self._section, self._tests.singles
        found, named = self._tests.single.verdicts(self._total), set[tuple[str, str | None]]()
        varying = {
            cell[0].column
            for cell, empty in zip(singles, found.empty, strict=True)
            if not empty[1] and (cell[0].category or cell[0].value is None)
        }
        for cell, few, local, empty, losses in zip(
            singles, *found, self._total["losses"][1:], strict=True
        ):
            (first,), which, blamed = cell, _named(cell), culprit(likelihood, losses)
            is_unused = empty[0] and first.category is not None
            if (first.column, first.category) in named or not (
                is_unused or few.any() or local.any()
            ):
                continue
            named.add((first.column, first.category))
            if blamed and (is_unused or few[0] or local[0]):
                left = "no rows" if is_unused else self._few if few[0] else "only one or two sites"
                fix = f"fill in {blamed!r}, or leave it out with {section}.columns"
                yield Obstacle(
                    f"gaps in {blamed!r} leave {left} that have {which}",
                    fix,
                    first.column,
                    first.category,
                )
            elif is_unused:
                yield Obstacle(
                    f"{which} has no rows",
                    "remove it from the column's categories",
                    first.column,
                    first.category,
                )
            elif few[0]:
                yield self._of_cell(
                    cell, f"{self._few} have {which}, so its sums would give their values away"
                )
            elif likelihood.has_site_baselines and first.column not in varying:
                yield constant_within_sites(likelihood, first.column)
            elif local[0]:
                yield self._of_cell(
                    cell,
                    f"only one or two sites have {which}, so its sums would be those sites' own",
                    "add sites",
                )
            else:
                yield self._within_sites(cell, is_few=few[1])

    def _within_sites(self, cell: Cell, *, is_few: bool) -> Obstacle:
        cause = f"{_named(cell)} varies, together with {self._label!r}, "
        if is_few:
            return self._of_cell(
                cell,
                f"{cause}in {self._few} within their sites, so its sums would give their "
                "values away",
            )
        return self._of_cell(
            cell,
            f"{cause}within only one or two sites, so its sums would be those sites' own",
            "add sites",
        )

    def _of_crossings(self) -> Iterator[Obstacle]:
        found, named = self._tests.crossed.verdicts(self._total), set[object]()
        for cell, few, local, _ in zip(self._tests.crossings, *found, strict=True):
            key = tuple((each.column, each.category) for each in cell)
            if key in named or not (few.any() or local.any()):
                continue
            named.add(key)
            if few[0]:
                yield self._of_cell(
                    cell,
                    f"{self._few} have {_named(cell)}, so its sums would give their values away",
                )
            else:
                yield self._within_sites(cell, is_few=few[1])

    def _of_extremes(self) -> Iterator[Obstacle]:
        formula, products = self._likelihood.formula, self._tests.products
        names = [*map(":".join, products), self._label, formula.offset or formula.exposure]
        for place in np.flatnonzero(self._tests.extremes.verdicts(self._total).few):
            cause = (
                f"{names[place]!r} has a value too large, or too small, beside the rest: "
                f"{self._few} would make up nearly all of its sums"
            )
            fix = "correct it, list it as missing if it is a code, or use the logarithm"
            yield Obstacle(cause, fix, names[place] if place < len(products) else None)

    def _of_twins(self) -> Iterator[Obstacle]:
        found, cells = self._tests.twins.verdicts(self._total), self._tests.comparable
        for place in np.flatnonzero(found.failed):
            first, second = (cells[own[place]][0] for own in self._tests.twin_pairs)
            both = " and ".join(
                str(each) if each.category else repr(each.column) for each in (first, second)
            )
            where = f"for {self._few}" if found.few[place] else "at one or two sites"
            cause = (
                f"{both} say the same except {where}, so the difference of their sums would be "
                "theirs alone"
            )
            yield Obstacle(cause, f"leave one out with {self._section}.columns", second.column)

    def _of_moments(self, cohort: Cohort) -> Iterator[Obstacle]:
        likelihood, names = self._likelihood, self._likelihood.formula.names
        baselines = cohort.sites if likelihood.has_site_baselines else 1
        if cohort.used <= (1 if likelihood.terms.options.ridge else len(names) + baselines):
            cause = (
                f"only {cohort.used:,} rows have every value, which is too few for {len(names)} "
                "terms"
            )
            yield Obstacle(cause, f"choose fewer with {self._section}.columns")
        elif likelihood.variances and self._tests.is_on and cohort.sites < FEWEST_RANDOM_SITES:
            cause = (
                f"only {cohort.sites} sites have rows with every value, so random intercepts "
                "could be solved for each site's own"
            )
            yield Obstacle(cause, 'set glm.sites = "fixed"')
        elif cohort.outcome_deviation == 0 and likelihood.least_dispersion == 0:
            yield Obstacle(
                f"{self._label!r} is {cohort.outcome:g} in every row", "check data.label"
            )
        else:
            offset = likelihood.formula.offset or likelihood.formula.exposure
            spreads = zip([*names, offset], [*cohort.deviations, cohort.exposure], strict=True)
            for name in (name for name, spread in spreads if math.isnan(spread)):
                yield Obstacle(
                    f"{name!r} has a value too large to compute with", "correct it, or rescale it"
                )

    def _of_outcomes_in_cells(self) -> list[Obstacle]:
        """Return the cells with too few of an outcome. Single columns come first."""
        tests, found = self._tests, dict[object, Obstacle]()
        verdicts = tests.within.verdicts(self._total)
        for cell, few, _, empty in zip(tests.singles + tests.crossings, *verdicts, strict=True):
            if len(cell) > 1 and any(each.column for each in found.values()):
                break
            key, which = tuple((each.column, each.category) for each in cell), _named(cell)
            may_separate = (
                len(cell) == 1 and cell[0].category and not self._likelihood.terms.options.ridge
            )
            if few.any():
                cause = (
                    f"among those with {which}, {self._few} {self._outcome(int(few.argmax()))}, so "
                    "the sums would give their outcomes away"
                )
                found.setdefault(key, self._of_cell(cell, cause))
            elif may_separate and (lacks := self._one_sided(empty)):
                cause = (
                    f"{which} has {lacks} in {self._label!r}, so its estimate is infinite (perfect "
                    "separation)"
                )
                found.setdefault(key, self._of_cell(cell, cause, f"set {self._section}.ridge"))
        return list(found.values())

    def _of_constant_terms(self, cohort: Cohort) -> Iterator[Obstacle]:
        formula, section = self._likelihood.formula, self._section
        for number in np.flatnonzero(cohort.deviations == 0):
            name, value = formula.names[number], cohort.means[number]
            if len(formula.terms[number]) > 1 and value == 0:
                yield Obstacle(
                    f"no row has {name!r}", f"merge categories, or change {section}.interactions"
                )
            else:
                cause = (
                    f"{name!r} is {value:g} in every row that is used, so its effect cannot be "
                    "estimated"
                )
                yield Obstacle(cause, f"leave it out with {section}.columns")

    def _of_influence(self) -> Iterator[Obstacle]:
        """Yield one obstacle for the terms that rest on few once the others are allowed for."""
        formula, whole = self._likelihood.formula, self._tests.combinations.verdicts(self._total)
        few = self._tests.influence.verdicts(self._total).few | whole.few
        if len(places := np.flatnonzero(few if few.any() else whole.local)):
            names = listing([formula.names[n] for n in places])
            whom = self._few if few.any() else "one or two sites"
            cause = (
                f"once the other terms are known, {names} rests on {whom}, so the sums would "
                "be theirs alone"
            )
            fix = (
                "look for extreme values, or for columns that nearly determine one another, and "
                f"leave one out with {self._section}.columns"
            )
            yield Obstacle(cause, fix, formula.terms[places[-1]][0].column)


def constant_within_sites(likelihood: Likelihood, name: str) -> Obstacle:
    """Return the obstacle of a column or a term that only tells the sites apart."""
    whom = "those at risk" if likelihood.data.time else "the patients"
    cause = (
        f"{name!r} does not differ among {whom} within any one site, and each site has a baseline "
        "of its own"
    )
    ignored = ', or set glm.sites = "random" or "ignored"' * likelihood.has_intercept
    return Obstacle(cause, f"leave it out with {likelihood.terms.method}.columns{ignored}", name)
