"""The faults that the coordinator finds in sites, and the strength of its evidence."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum


class Evidence(StrEnum):
    """The strength of the evidence for a fault. `exclusions.py` says what follows from each."""

    PROVEN = "proven"  # the site signed something that no honest site would
    STRONG = "strong"  # the word of its peers, or a search, points at this site
    WEAK = "weak"  # it may be an accident
    DISPUTED = "disputed"  # one site's word against another's


@dataclass(frozen=True)
class Fault:
    """A finding against one site. `what` is a sentence for the operator that names the site."""

    site: str
    what: str
    evidence: Evidence


class Complaints:
    """The complaints, within one sum, that a dealer's encrypted share does not open.

    Only the recipient's channel key could show who lies, and that key is never revealed. So
    complaints are counted: an honest site is at odds with none but faulty ones, and the
    threshold allows for `tolerated` of those.
    """

    def __init__(self, tolerated: int) -> None:
        self.by: dict[str, tuple[str, ...]] = {}  # recipient -> the dealers that it accuses
        self._tolerated = max(1, tolerated)

    def against(self, dealer: str) -> list[str]:
        """List the sites that accuse this dealer."""
        return sorted(site for site, dealers in self.by.items() if dealer in dealers)

    def overruled(self) -> dict[str, int]:
        """Return each site that disputes more peers than can be faulty, with their number."""
        opponents: defaultdict[str, set[str]] = defaultdict(set)
        for site, dealers in self.by.items():
            for dealer in dealers:
                opponents[site].add(dealer)
                opponents[dealer].add(site)
        counts = {site: len(opponents[site]) for site in sorted(opponents)}
        return {site: count for site, count in counts.items() if count > self._tolerated}

    def faults(self, lost: Mapping[str, bool]) -> list[Fault]:
        """Judge the complaints. `lost` says whether each dealer that cost the sum stayed in it."""
        overruled = self.overruled()
        faults = [self._overruled(site, count) for site, count in overruled.items()]
        for dealer in sorted({dealer for dealers in self.by.values() for dealer in dealers}):
            accusers = [site for site in self.against(dealer) if site not in overruled]
            if accusers and dealer not in overruled:
                # To stay just within what is tolerated, a dealer must withhold its own share.
                strong = dealer in lost and (len(accusers) > 1 or not lost[dealer])
                faults.append(_accused(dealer, accusers, strong=strong))
        return faults

    def _overruled(self, site: str, count: int) -> Fault:
        accusers = len(self.against(site))
        if accusers >= len(self.by.get(site, ())):
            return Fault(site, f"{site}'s shares do not open at {accusers} sites", Evidence.STRONG)
        what = f"{site} disputes the shares of {count} sites, more than can be faulty"
        return Fault(site, what, Evidence.STRONG)


def _accused(dealer: str, accusers: Collection[str], *, strong: bool) -> Fault:
    if strong:
        return Fault(dealer, f"too few of {dealer}'s shares open", Evidence.STRONG)
    what = f"either {dealer} sent bad shares, or the complaint of {', '.join(accusers)} is false"
    return Fault(dealer, what, Evidence.DISPUTED)
