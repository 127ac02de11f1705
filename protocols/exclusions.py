"""Which sites the coordinator leaves out of a sum, for what they did in earlier ones.

    proven fault     left out for the rest of the run
    strong evidence  left out for 16 rounds, and twice as long each further time
    weak evidence    the same, if it recurs within 4 rounds
    disputed         never left out

Only its own signature puts a site out for good, so no accuser can. Nobody is left out of a sum
that would fall below its threshold for it. To the other sites, all this is a dropout.

A total that fails its tags does not say whose upload spoilt it. The survivors are then the
suspects, and later sums leave some of them out until one remains.
"""

from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct

from secure_fed.protocols.faults import Evidence, Fault
from secure_fed.protocols.messages import Position

FIRST_TERM = 16  # rounds
_WARNING = 4  # rounds


class Exclusions(Struct):
    """The coordinator's record of the sites' faults, which is kept in its checkpoint."""

    proven: list[str] = []
    back_in: list[tuple[str, int]] = []  # the round in which a suspension ends; newest first
    terms: dict[str, int] = {}  # how many suspensions each site has had
    strikes: dict[str, int] = {}  # how many faults each site has had, weak ones included
    warned_in: dict[str, int] = {}  # the round of each site's last fault
    suspects: list[str] = []  # one of these spoils totals
    spoilt_steps: list[int] = []  # the step of each bad total in this search
    confirming: bool = False  # the last suspect is let in again, to see whether the fault recurs
    findings: int = 0  # how often a fault or a search has changed what the next sum will do

    def barred(self, position: Position) -> list[str]:
        """List the sites to leave out of this sum, by priority, as far as the threshold allows."""
        serving = [site for site, end in self.back_in if position.round < end]
        serving.sort(key=lambda site: -self.strikes[site])
        return list(dict.fromkeys([*self.proven, *serving]))

    def on_trial(self) -> list[str]:
        """List the suspects to leave out too, so as to halve the search for a faulty site."""
        return [] if self.confirming else self.suspects[: -(-len(self.suspects) // 2)]

    def note(self, position: Position, faults: Iterable[Fault]) -> None:
        """Record the faults of one sum, and suspend or bar the sites that they point to."""
        for fault in faults:
            site, evidence = fault.site, fault.evidence
            if evidence is Evidence.DISPUTED or site in self.proven:
                continue
            self.findings += bool(self.suspects) or site not in self.barred(position)
            recurs = site in self.warned_in and position.round - self.warned_in[site] <= _WARNING
            self.strikes[site], self.warned_in[site] = self.strikes.get(site, 0) + 1, position.round
            if evidence is Evidence.PROVEN:
                self.proven.append(site)
            elif evidence is Evidence.STRONG or recurs:
                self._suspend(site, position.round)

    def _suspend(self, site: str, round_: int) -> None:
        self._conclude()  # the sum may not be able to spare both this site and the suspects
        end = dict(self.back_in).get(site, 0)
        if end <= round_:
            end = round_ + (FIRST_TERM << self.terms.get(site, 0))
            self.terms[site] = self.terms.get(site, 0) + 1
        self.back_in = [(site, end), *(term for term in self.back_in if term[0] != site)]

    def note_bad_total(self, position: Position, survivors: Sequence[str]) -> list[Fault]:
        """Begin or narrow the search after a bad total. Return the fault once one site is left."""
        before, self.suspects = self.suspects, [s for s in self.suspects if s in survivors]
        if self.suspects and self.confirming:
            return self._conclude()
        if self.suspects:
            self.findings += self.suspects != before
        else:
            # A spoiler can frame a site, by behaving only while that one is out. So whoever was
            # found before is tried last, and the spoiler's own turn comes.
            self._conclude()
            self.suspects = sorted(survivors, key=lambda site: self.terms.get(site, 0))
            self.findings += not before
        self.spoilt_steps.append(position.step)
        return []

    def note_good_total(self, position: Position, survivors: Collection[str]) -> list[Fault]:
        """Clear the survivors of a good total. Return the fault once one suspect is left."""
        if position.step not in self.spoilt_steps:  # the spoiler may not care about this step
            return []
        self.suspects = [site for site in self.suspects if site not in survivors]
        # One bad total may be an accident, after which any sum would pass.
        self.confirming = len(self.suspects) == len(self.spoilt_steps) == 1
        return [] if self.confirming or len(self.suspects) > 1 else self._conclude()

    def _conclude(self) -> list[Fault]:
        found, self.suspects, self.spoilt_steps, self.confirming = self.suspects, [], [], False
        what = "totals fail their check with {0} in the sum, and pass it without {0}"
        return [Fault(site, what.format(site), Evidence.STRONG) for site in found]
