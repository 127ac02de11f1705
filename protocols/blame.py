"""What went wrong in one sum, who is to blame, and what that means for later sums."""

from collections.abc import Collection, Sequence

from msgspec import Struct

from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.errors import (
    AttemptFailedError,
    BadDealingError,
    BadTotalError,
    RunEndedError,
    ViolationError,
)
from secure_fed.protocols.exclusions import Exclusions
from secure_fed.protocols.faults import Complaints, Evidence, Fault
from secure_fed.protocols.messages import Phase

# The coordinator itself drops a site for an earlier fault, as a suspect in the search for who
# spoils totals, or because its upload was masked with a dealer that has since been dropped.
LEFT_OUT, ON_TRIAL, SET_ASIDE = "left-out", "on-trial", "set-aside"
SILENT = "silent"  # no valid answer came in time


class Dropout(Struct, frozen=True):
    """A site that left a sum. `reason` is its refusal code, or one of the reasons above."""

    site: str
    phase: Phase
    reason: str


class Blame:
    """The dropouts and faults of one sum. It ends once, with `conclude` or with `failed`."""

    def __init__(self, spec: SumSpec, exclusions: Exclusions) -> None:
        self._position, self._exclusions = spec.position, exclusions
        self._tolerated = len(spec.context.sites) - spec.threshold
        self.dropouts: list[Dropout] = []
        self.faults: list[Fault] = []
        self.complaints = Complaints(self._tolerated)
        self.lost: dict[str, bool] = {}  # each dealer that cost the sum, and whether it stayed
        self.narrowed = False  # the sum failed, but it showed whom to leave out of the next

    def bad_answer(
        self, site: str, phase: Phase, violation: ViolationError, sure: Evidence
    ) -> None:
        """Record a site's invalid answer as a fault, unless the site already has one."""
        if all(fault.site != site for fault in self.faults):
            what = f"{site}'s answer in the {phase} phase is bad: {violation}"
            self.faults.append(Fault(site, what, sure))

    def failed(
        self, error: AttemptFailedError, survivors: Sequence[str], revealed: Collection[str]
    ) -> AttemptFailedError:
        """Assign the blame for a failed sum, and return an error that names the faulty sites."""
        findings = self._exclusions.findings
        if not isinstance(error, BadTotalError):
            self._blame_dropouts(error, revealed)
        elif self._tolerated:
            self.faults += self._exclusions.note_bad_total(self._position, survivors)
        else:
            return RunEndedError(str(error))
        self.conclude()
        self.narrowed = self._tolerated > 0 and self._exclusions.findings > findings
        named = [fault.what for fault in self.faults if fault.evidence is not Evidence.WEAK]
        return AttemptFailedError("; ".join([str(error), *named]))

    def _blame_dropouts(self, error: AttemptFailedError, revealed: Collection[str]) -> None:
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
        # Otherwise a site could get a peer excluded, and then stop every sum by dropping out.
        spared = {d.site for d in self.dropouts if d.reason in (LEFT_OUT, ON_TRIAL)}
        if not (spared.issubset(self._exclusions.proven) or self.complaints.overruled()):
            for site, dealers in self.complaints.by.items():
                left |= {site, *dealers}
            unnamed = left - {fault.site for fault in self.faults}
            what = "{} was in a dispute, or dropped out, when the sum had no site to spare"
            self.faults += [Fault(s, what.format(s), Evidence.WEAK) for s in sorted(unnamed)]

    def conclude(self) -> None:
        """Pass this sum's faults on to the exclusions. Call it once, when the sum has opened."""
        self.faults += self.complaints.faults(self.lost)
        self._exclusions.note(self._position, self.faults)
