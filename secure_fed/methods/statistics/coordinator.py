"""Statistics at the coordinator."""

from collections.abc import Sequence

from secure_fed.errors import InputError
from secure_fed.methods import Result, Round
from secure_fed.methods.inference.halves import RecordingHalf
from secure_fed.methods.statistics.exact import ExactStatistics
from secure_fed.methods.statistics.noisy import NoisyStatistics
from secure_fed.methods.statistics.published import Published
from secure_fed.methods.statistics.ranges import listing_of
from secure_fed.runtime.coordinator_half import Stage


class StatisticsCoordinator(RecordingHalf):
    def script(self) -> list[Stage]:
        return [self.summary, self.histogram]

    def summary(self, round_: Round) -> None:
        if not self.opened("summary"):
            self.ask(round_, "summary")

    def histogram(self, round_: Round) -> None:
        if (known := self._known()) and not known.is_over:
            self.ask(round_, "histogram", {"intervals": known.intervals()})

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
        published = Published(self.terms, summary)
        ranges = listing_of(self.terms.data, published.ranges)
        return [*published.results(), *summary.notes, *ranges, *self.absences()]
