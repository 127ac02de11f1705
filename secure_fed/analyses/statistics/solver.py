"""The solver of `statistics`."""

from collections.abc import Sequence
from typing import ClassVar

from secure_fed.analyses.solver import Request, Solver
from secure_fed.analyses.statistics import exact
from secure_fed.analyses.statistics.noisy import NoisyStatistics
from secure_fed.analyses.statistics.published import PublishedStatistics
from secure_fed.analyses.statistics.ranges import listing_of
from secure_fed.errors import InputError
from secure_fed.methods import Result


class StatisticsSolver(Solver):
    """Turns exact or noised sums into one `Summary`, and publishes the tables from that."""

    steps: ClassVar[tuple[str, ...]] = ("summary", "histogram", *exact.STEPS)
    _latest: tuple[int, exact.ExactStatistics] | None = None  # kept until another sum opens

    def request(self, step: str) -> Request:
        if not self.terms.private:
            return self._exact().request(step)
        if step == "summary":
            return None if self.opened(step) else {}
        known = self._noisy()
        return {"intervals": known.intervals()} if known and not known.is_over else None

    def _exact(self) -> exact.ExactStatistics:
        if self._latest is None or self._latest[0] != len(self.model):
            self._latest = len(self.model), exact.ExactStatistics(self.terms, self.opened)
        return self._latest[1]

    def _noisy(self) -> NoisyStatistics | None:
        histograms = self.opened("histogram")
        return next(
            (NoisyStatistics(self.terms, s, histograms) for s in self.opened("summary")), None
        )

    def _known(self) -> exact.ExactStatistics | NoisyStatistics | None:
        return self._exact() if self.opened("cells") else self._noisy()

    @property
    def finished(self) -> bool:
        return (known := self._known()) is not None and known.is_over

    def results(self) -> Sequence[Result]:
        if (known := self._known()) is None:
            raise InputError("the first sum never opened; see that every site takes part")
        summary = known.summary()
        published = PublishedStatistics(self.terms, summary)
        ranges = listing_of(self.terms.data, published.ranges)
        return [*published.results(), *summary.notes, *ranges, *self.absences()]
