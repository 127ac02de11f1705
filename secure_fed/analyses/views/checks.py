"""The tests of a view, as the plan declares them and as the coordinator reads them."""

from collections.abc import Iterator
from itertools import compress

import numpy as np

from secure_fed.analyses.inference.count_tests import CountTest
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.statistics.variables import Variables
from secure_fed.analyses.views.parts import ExpressionPart, may_be_undefined, pairs_of, parts_of
from secure_fed.analyses.views.tables import COUNTED, WeightedTable
from secure_fed.expressions.nodes import Node
from secure_fed.methods import Summand, Terms
from secure_fed.plan.view import AnalysisView
from secure_fed.study.keys.data_keys import Column

BALANCE, DESCRIBED = "balance", "described"
LADDER = 2.0 ** np.arange(-40, 41)  # the limits on a weight among which one is chosen
SHARES = 4  # the ladder counts patients in these parts


def _expressions(terms: Terms, view: AnalysisView) -> dict[str, Node]:
    """Return the expression of each column that the analysis sums over, and of its outcome."""
    names = terms.formula.columns if terms.formula else sorted(terms.data.columns)
    plain = {name: Node("column", column=name) for name in names if name in view.kept}
    found = plain | {name: own.node for name, own in sorted(view.derived.items())}
    if outcome := view.outcome:
        found[outcome.label] = outcome.value.node
        found |= {outcome.time: outcome.duration.node} if outcome.time and outcome.duration else {}
    return found


def _tables(terms: Terms, view: AnalysisView) -> Iterator[WeightedTable]:
    """Yield the table of balance, which may have no variables, and that of `statistics`."""
    own = view.balance
    arms = [f"{own.treatment}={arm}" for arm in own.arms.categories] if own else [""]
    covariates = {name: each.declared() for name, each in own.covariates.items()} if own else {}
    yield WeightedTable(BALANCE, arms, covariates, terms)
    if terms.formula is None:
        of = Variables(terms.data)
        columns = {name: Column(categories=own) for name, own in of.categories.items()}
        columns |= {name: Column(range=list(ends)) for name, ends in of.numbers.items()}
        columns |= terms.data.columns
        del columns[view.weights or ""]
        yield WeightedTable(DESCRIBED, of.headings[1:] or [""], columns, terms)


class ViewChecks:
    """The tests that a view must pass without DP.

    Attributes:
        cohort: The patients who meet `where`, and have an outcome and a weight.
        undefined: For each of `defined`, whether it has no value for a patient who lacks nothing.
        parts: For each of `expression_parts`, the patients on each side of a condition, or those
            without the usual value of a number.
        dominant: For each of `added_parts`, whether any patient dominates it. A count would not do:
            where a term is steep enough, each of many patients dominates all the smaller ones.
        pairs: For each of `expression_pairs`, the patients in whom the two differ.
        unweighted: Whether any patient who meets `where` has no weight.
        ladder: For each arm and each limit in `LADDER`, whether the weights would add up to those
            of `min_cell` patients at that limit, if they were cut down to it.
        heavy: For each arm, whether any patient weighs more than the limit that follows from that.
    """

    def __init__(self, terms: Terms) -> None:
        assert terms.view is not None
        self._view, least, sites = terms.view, terms.privacy.min_cell, len(terms.sites)
        view, expressions = terms.view, _expressions(terms, terms.view)
        self.least, self._few = least, f"fewer than {least} patients"
        self.defined = {name: node for name, node in expressions.items() if may_be_undefined(node)}
        outcome = {view.outcome.label: view.outcome.value} if view.outcome else {}
        summed = {
            name: own.node
            for name, own in sorted((view.derived | outcome).items())
            if own.range and name != view.weights and own.node.operation != "column"
        }
        parts = parts_of(expressions, summed) if least > 1 else []
        added = [part for part in parts if part.is_added]
        if terms.formula and least > 1:  # `statistics` withholds such a column's mean
            added += [ExpressionPart(node, name) for name, node in summed.items()]
        self.expression_parts, self.added_parts = parts, added
        self.expression_pairs = pairs_of(expressions) if least > 1 else []
        self.tables = list(_tables(terms, view)) if view.weights else []
        count, arms = len(self.expression_parts), self.tables[0].shape[0] if self.tables else 0

        def whether(name: str, size: int) -> CountTest:
            return CountTest(name, (size,), 1, sites, tells_empty=True)

        is_narrowed = bool(view.where or view.weights)
        self.cohort = CountTest("cohort", (int(is_narrowed),), least, sites, tells_empty=True)
        self.undefined = whether("undefined", len(self.defined))
        self.parts = CountTest("parts", (count, 2), least, sites)
        self.dominant = whether("dominant", len(added))
        self.pairs = CountTest("pairs", (len(self.expression_pairs),), least, sites)
        self.unweighted = whether("unweighted", int(bool(view.weights)))
        shape = (arms * (least > 1), len(LADDER))
        self.ladder = CountTest("ladder", shape, SHARES * least, sites, by_site=False, strict=True)
        self.heavy = whether("heavy", shape[0])

    def summands(self) -> list[Summand]:
        """Return the summands of the step `derived`."""
        tests = self.cohort, self.undefined, self.parts, self.dominant, self.pairs, self.unweighted
        own = [each for test in (*tests, self.ladder) for each in test.summands()]
        return own + [each for table in self.tables for each in table.summands()]

    def limits(self, total: dict[str, Floats]) -> Floats:
        """Return the most that a patient of each arm may weigh: 1 to 2 in `min_cell` of the arm."""
        passed = ~self.ladder.verdicts(total).few
        return np.asarray(2 * (passed * LADDER).max(1, initial=0))

    def problem(self, total: dict[str, Floats]) -> str | None:
        """Return the first reason to refuse the analysis that the opened tests give, if any."""
        return next(self._problems(total), None)

    def _problems(self, total: dict[str, Floats]) -> Iterator[str]:
        for name, is_fine in zip(self.defined, self.undefined.verdicts(total).empty, strict=True):
            if not is_fine:
                yield self._undefined(name)
        yield from self._of_the_cohort(total)
        for part in compress(self.expression_parts, self.parts.verdicts(total).failed.sum(1)):
            yield (
                f"a part of {part.owner!r:.60} sets apart {self._few}, or those of one or two "
                "sites, so its sums could give their values away; widen its conditions, or leave "
                "that part out"
            )
        for part in compress(self.added_parts, ~self.dominant.verdicts(total).empty):
            yield (
                f"{part.owner!r:.60} has a value too large beside the rest, so that {self._few} "
                "would make up its sums; take a logarithm, or leave such rows out with where"
            )
        for (a, b), failed in zip(
            self.expression_pairs, self.pairs.verdicts(total).failed, strict=True
        ):
            both = f"{a.owner!r:.60} and {b.owner!r:.60} have parts that"
            both = both if a.owner != b.owner else f"two conditions in {a.owner!r:.60}"
            if failed:
                yield (
                    f"{both} differ for {self._few}, or at one or two sites, so the difference "
                    "would be theirs alone; use the same cut point in both, or leave one out"
                )
        for table in self.tables:
            found = table.cells.verdicts(total)
            is_missed = found.failed | (found.empty & (table.name == BALANCE))
            for place in np.flatnonzero(is_missed[:, 0, COUNTED]).tolist():
                yield (
                    f"{self._few}, or only one or two sites, carry the weight of "
                    f"{table.groups[place] or 'the cohort'}; widen where, or {self.remedy}"
                )
        if "limits" in total and not self.heavy.verdicts(total).empty.all():
            yield (
                f"the weights are extreme: {self._few} would outweigh all the others of their "
                f"group; {self.remedy}"
            )

    @property
    def remedy(self) -> str:
        """How to mend extreme weights."""
        if self._view.propensity:
            return (
                'cut them down with weighting.limit = 10, set weighting.estimand = "ATO", or keep '
                "to the patients who could have had either treatment with where"
            )
        return f'correct them, or cut them down, as in weights = "pmin({self._view.weights}, 10)"'

    def _of_the_cohort(self, total: dict[str, Floats]) -> Iterator[str]:
        found, view = self.cohort.verdicts(total), self._view
        rules = [f"meet where ({view.written['where']:.80})"] if view.where else []
        rules = [*rules, "have the outcome", *["have a weight"] * bool(view.weights)]
        what, fix = " and ".join(rules), "widen where" if view.where else "fill in the weights"
        if found.empty.any():
            yield f"the cohort is empty: no patients {what}; check its spelling and units, or {fix}"
        elif found.few.any():
            yield f"{self._few} {what}, so the sums would give their values away; {fix}"
        elif found.local.any():
            yield f"only one or two sites have patients who {what}; {fix}, or add sites"

    def _undefined(self, name: str) -> str:
        view, outcome = self._view, self._view.outcome
        if name == view.weights:
            cause, fix = "is negative or infinite", "correct it"
        elif outcome and name == outcome.time:
            cause, fix = "is a negative time", "correct it"
        elif outcome and name == outcome.label and outcome.value.categories == ("0", "1"):
            cause, fix = "is neither 0 nor 1", "compare it with a value, or set glm.family"
        elif name in view.derived and view.derived[name].categories:
            cause, fix = (
                "has no level",
                "add levels, or begin and end the cut points with -Inf and Inf",
            )
        else:
            cause, fix = "is undefined or infinite", "hold it in range, as in log(x + 1)"
        return f"{name!r:.60} {cause} for some patients; {fix}, or leave them out with where"
