"""The declaration of the log-rank tests, which travel in the steps `curve_tests` and `curves`."""

import math
from collections.abc import Sequence

from secure_fed.analyses.inference.cells import is_flag
from secure_fed.analyses.inference.count_tests import CountTest
from secure_fed.analyses.inference.limbs import exact_summand
from secure_fed.analyses.inference.study import spelt
from secure_fed.methods import Field, Summand, Terms

MAX_CURVES = 20  # for one column


class Comparison:
    """One column whose groups the log-rank test compares.

    Attributes:
        name: The name of its summand, and of the field that says which groups passed.
        column: The column. A group's value in it is that group's place in `levels`.
        levels: The groups' names.
        events: The test of each group's patients with the event.
        pairs: For each two groups, the test of the patients who are at risk beside the other's.
    """

    def __init__(self, terms: Terms, number: int, column: str, levels: Sequence[str]) -> None:
        self.name, self.column, self.levels = f"log_rank_{number}", column, levels
        least, sites, count = terms.privacy.min_cell, len(terms.sites), len(levels)
        self.events = CountTest(
            f"{self.name}_events", (count,), least, sites, by_site=False, strict=True
        )
        self.pairs = CountTest(
            f"{self.name}_pairs", (math.comb(count, 2),), least, sites, strict=True
        )
        self.guards: list[Summand] = [*self.events.summands(), *self.pairs.summands()]
        self.summand = exact_summand(self.name, (1 + count, count), sites)
        meaning = f"the groups of {column!r} that passed"
        self.field = Field(f"{self.name}_groups", meaning, (count,), "uint8", high=1)


def comparisons(terms: Terms) -> list[Comparison]:
    """Return those of `cox.curves` or, if it is empty, of the model's main grouping.

    That is a `formula`'s first column with groups, and else a model's only one.
    """
    formula, columns = terms.formula, terms.data.columns
    assert formula is not None
    if terms.private or formula.weights:
        return []

    def levels(name: str) -> Sequence[str]:
        return columns[name].categories or ["0", "1"] * is_flag(name, terms.data)

    names = list(dict.fromkeys(filter(None, (spelt(n, columns) for n in terms.options.curves))))
    if not names:
        plain = (n for n in formula.variables if not formula.basis_of(n))
        grouped = [name for name in plain if 1 < len(levels(name)) <= MAX_CURVES]
        names = grouped[: bool(formula.sources) or len(grouped) == 1]
    return [Comparison(terms, place, name, levels(name)) for place, name in enumerate(names)]
