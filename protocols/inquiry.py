"""What went wrong in one sum, who is to blame, and what that means for later sums."""

from collections.abc import Collection, Iterator, Sequence

from msgspec import Struct

from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.errors import (
    BadDealingError,
    BadTotalError,
    RunEndedError,
    SumFailedError,
    ViolationError,
)
from secure_fed.protocols.faults import Complaints, Evidence, Fault
from secure_fed.protocols.messages import Phase
from secure_fed.protocols.standing import Standing

# The coordinator's own reasons for a dropout: for an earlier fault; in a search for who spoils
# totals; and because the site uploaded before a dealer was dropped.
LEFT_OUT, ON_TRIAL, SET_ASIDE = "left-out", "on-trial", "set-aside"


class Dropout(Struct, frozen=True):
    """`reason` is a fixed code, "silent", or one of the coordinator's own."""

    site: str
    phase: Phase
    reason: str


class Inquiry:
    """It ends once, by `opened` or by `failed`, and then passes its faults to `standing`."""

    def __init__(self, spec: SumSpec, standing: Standing) -> None:
        self._position, self._standing = spec.position, standing
        self._tolerated = len(spec.context.sites) - spec.threshold
        self.dropouts: list[Dropout] = []
        self.faults: list[Fault] = []
        self.complaints = Complaints(self._tolerated)
        self.lost: dict[str, bool] = {}  # as `Complaints.faults` takes it
        self.narrowed = False  # the sum failed, but it showed whom to leave out of the next

    def to_leave_out(self, *, searching: bool) -> Iterator[tuple[str, str]]:
        """Sites and reasons, the most pressing first. A search must get one place, to go on."""
        standing = self._standing
        trial = [(site, ON_TRIAL) for site in standing.on_trial() if searching]
        yield from ((site, LEFT_OUT) for site in standing.proven)
        yield from trial[:1]
        yield from ((site, LEFT_OUT) for site in standing.barred(self._position))
        yield from trial[1:]

    def bad_answer(
        self, site: str, phase: Phase, violation: ViolationError, sure: Evidence
    ) -> None:
        """Of several from one site, the first is kept."""
        if all(fault.site != site for fault in self.faults):
            what = f"{site}'s answer in the {phase} phase is bad: {violation}"
            self.faults.append(Fault(site, what, sure))

    def opened(self, survivors: Collection[str], *, searching: bool) -> None:
        """`searching` says that the total passed its openers' check."""
        if searching:
            self.faults += self._standing.note_good_total(self._position, survivors)
        self._conclude()

    def failed(
        self, error: SumFailedError, survivors: Sequence[str], revealed: Collection[str]
    ) -> SumFailedError:
        """The error to raise, which names every site that is known to be at fault."""
        findings = self._standing.findings
        if not isinstance(error, BadTotalError):
            self._blame_dropouts(error, revealed)
        elif self._tolerated:
            self.faults += self._standing.note_bad_total(self._position, survivors)
        else:
            return RunEndedError(str(error))
        self._conclude()
        self.narrowed = self._tolerated > 0 and self._standing.findings > findings
        named = [fault.what for fault in self.faults if fault.evidence is not Evidence.WEAK]
        return SumFailedError("; ".join([str(error), *named]))

    def _blame_dropouts(self, error: SumFailedError, revealed: Collection[str]) -> None:
        left = {
            d.site
            for d in self.dropouts
            if d.phase is not Phase.ADVERTISE_KEYS and d.reason != SET_ASIDE
        }
        self.lost = dict.fromkeys(left, False) | self.lost
        if isinstance(error, BadDealingError):
            self.lost |= {site: site in revealed for site in error.lacking}
            self.faults += error.faults
            return
        # Else a site could have another left out, and then stop every sum by a mere dropout.
        spared = {d.site for d in self.dropouts if d.reason in (LEFT_OUT, ON_TRIAL)}
        if not (spared.issubset(self._standing.proven) or self.complaints.overruled()):
            for site, dealers in self.complaints.by.items():
                left |= {site, *dealers}
            unnamed = left - {fault.site for fault in self.faults}
            what = "{} was in a dispute, or dropped out, when the sum had no site to spare"
            self.faults += [Fault(s, what.format(s), Evidence.WEAK) for s in sorted(unnamed)]

    def _conclude(self) -> None:
        self.faults += self.complaints.faults(self.lost)
        self._standing.note(self._position, self.faults)
