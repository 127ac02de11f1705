"""The solver of `statistics`: one sum of totals, and then histograms for the quartiles."""

from collections.abc import Sequence

from secure_fed.analyses.solver import Request, Solver
from secure_fed.analyses.statistics.exact import ExactStatistics
from secure_fed.analyses.statistics.noisy import NoisyStatistics
from secure_fed.analyses.statistics.published import PublishedStatistics
from secure_fed.analyses.statistics.ranges import listing_of
from secure_fed.errors import InputError
from secure_fed.methods import Result


class StatisticsSolver(Solver):
    """Turns exact or noised sums into one `Summary`, and publishes the tables from that."""

    steps = ("summary", "histogram")

    def request(self, step: str) -> Request:
        if step == "summary":
            return None if self.opened(step) else {}
        known = self._known()
        return {"intervals": known.intervals()} if known and not known.is_over else None

    def _known(self) -> ExactStatistics | NoisyStatistics | None:
        kind = NoisyStatistics if self.terms.private else ExactStatistics
        found = (kind(self.terms, s, self.opened("histogram")) for s in self.opened("summary"))
        return next(found, None)

    @property
    def finished(self) -> bool:
        return (known := self._known()) is not None and known.is_over

    def results(self) -> Sequence[Result]:
        if (known := self._known()) is None:
            raise InputError("the summary sum never opened; see that every site takes part")
        summary = known.summary()
        published = PublishedStatistics(self.terms, summary)
        ranges = listing_of(self.terms.data, published.ranges)
        return [*published.results(), *summary.notes, *ranges, *self.absences()]
