"""Tests of hypotheses, as rows of `tests.csv` and of a report's tables."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import scipy

from secure_fed.methods import Result, Table

FILE = "tests.csv"
COLUMNS = ("test", "statistic", "df", "p")

_NOTHING = 1e-6  # of a chi-square. Less is noise or rounding, which differs between machines


def settled(number: float) -> float:
    """Drop a number's last digits, so that every machine rounds it in the same way."""
    return float(f"{number:.11g}")


def written_p(value: float | None) -> str:
    """Write a p-value as a paper would."""
    if value is None:
        return ""
    return "<0.001" if value < 0.001 else f"{value:.3f}" if value < 0.1 else f"{value:.2f}"


@dataclass(frozen=True)
class Hypothesis:
    """A test's `name` in the file, its `title` in the report, and its chi-square."""

    name: str
    title: str
    statistic: float
    df: int
    p: float

    @classmethod
    def of(
        cls, name: str, title: str, statistic: float, df: int, freedom: float | None = None
    ) -> list["Hypothesis"]:
        """Return the test, or none if it is undefined. With `freedom`, p is that of an F test."""
        if df < 1 or not math.isfinite(statistic):
            return []
        statistic = settled(statistic) if statistic > _NOTHING else 0.0
        p = (
            scipy.special.fdtrc(df, freedom, statistic / df)
            if freedom
            else scipy.special.chdtrc(df, statistic)
        )
        return [cls(name, title, statistic, df, settled(p))]

    @property
    def cells(self) -> list[str]:
        """The chi-square, the degrees of freedom and p, as the report writes them."""
        return [f"{self.statistic:,.2f}", str(self.df), written_p(self.p)]


Finding = Result | Hypothesis


def table_of(tests: Sequence[Hypothesis], heading: str, caption: str) -> list[Table]:
    """Return the report's table of these tests, if there are any."""
    rows = [[each.title, *each.cells] for each in tests]
    return [Table([heading, "Chi-square", "df", "p"], rows, caption)] if rows else []


def with_file(findings: Iterable[Finding]) -> list[Result]:
    """Return the results, with all the tests among them gathered in `tests.csv`."""
    found = list(findings)
    rows = [(t.name, t.statistic, t.df, t.p) for t in found if isinstance(t, Hypothesis)]
    return [*(r for r in found if not isinstance(r, Hypothesis)), Table(COLUMNS, rows, file=FILE)]
