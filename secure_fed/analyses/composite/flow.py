"""The flow of patients: how many rows each of the study's own inclusion criteria leaves out.

A row is counted under the first criterion that it fails, so the counts do not overlap, and none of
those rows is in any analysis. Each count is tested before it is summed.
"""

from collections.abc import Iterator

import numpy as np

from secure_fed.analyses.inference.count_tests import CountTest
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.expressions.compiler import condition_of
from secure_fed.expressions.nodes import ExpressionError, Node
from secure_fed.expressions.syntax import split, tokens_of, written
from secure_fed.plan.results import Result, Section, Table
from secure_fed.plan.steps import Field, Step, Summand
from secure_fed.plan.terms import Terms
from secure_fed.plan.view import nameable_columns

TESTS, COUNTS = "flow_tests", "flow"


def criteria_of(terms: Terms) -> list[tuple[str, Node]]:
    """Return the text and the condition of each part of the study's `where`, in its order."""
    if terms.private or terms.view is None or (where := terms.view.where) is None:
        return []
    text = terms.view.written["where"]
    parts = [written(own) for each in split(tokens_of(text), "&") for own in split(each, "and")]
    compiled = [_alone(part, terms) for part in parts]
    is_whole = [each for own in compiled if own for each in own.conjuncts] == where.conjuncts
    found = [(part, own) for part, own in zip(parts, compiled, strict=True) if own]
    return found if is_whole else [(text, where)]


def _alone(text: str, terms: Terms) -> Node | None:
    try:
        return condition_of(text, nameable_columns(terms.source))
    except ExpressionError:
        return None


class Flow:
    """The two sums that count the rows which the study's `where` leaves out."""

    def __init__(self, terms: Terms) -> None:
        self._terms, self.criteria = terms, criteria_of(terms)
        shape, least = (len(self.criteria),), terms.privacy.min_cell
        self.test = CountTest("excluded", shape, least, len(terms.sites), tells_empty=True)

    def steps(self) -> list[Step]:
        """Return the declarations, or none if there is nothing to count."""
        tested = "tests of whether each inclusion criterion leaves out enough patients to count"
        counted = "the rows that each inclusion criterion leaves out, where those passed"
        shown = Field("shown", "the criteria whose counts passed", self.test.shape, "uint8", high=1)
        counts = [Summand("excluded", self.test.shape, kind="count")]
        return [
            Step(TESTS, tested, self.test.summands(), rounds=(1,)),
            Step(COUNTS, counted, counts, fields=[shown], rounds=(1,)),
        ] * bool(self.criteria)

    def shown(self, tested: dict[str, Floats]) -> Floats:
        """Return which counts may be summed."""
        return np.asarray(~self.test.verdicts(tested).failed, np.float64)

    def results(self, total: dict[str, Floats]) -> Iterator[Result]:
        """Yield the report's table, from the sum of counts and its field."""
        terms, declared = self._terms, sum(site.rows for site in self._terms.sites.values())
        each = zip(self.criteria, total["excluded"], total["shown"], strict=True)
        rows = [[f"{terms.unit.capitalize()}s that the sites declare", f"{declared:,}"]]
        rows += [
            [
                f"Left out, for not meeting {text}",
                f"{count:,.0f}" if is_shown else "under the limit",
            ]
            for (text, _), count, is_shown in each
        ]
        caption = (
            "A row is counted under the first criterion that it does not meet. A count is "
            f'"under the limit" if it is of fewer than {terms.privacy.min_cell} patients, or of '
            "only one or two sites."
        )
        yield from (Section("Flow of patients"), Table(["", "Number"], rows, caption))
