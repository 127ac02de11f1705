"""Have single sites decrypt a CKKS total, without trusting any one of them.

Openers are asked until two give the same answer: the same integers, or `BAD_SUM`. A bad total does
not say whose upload spoilt it, so later sums leave some suspects out, as `exclusions.py` describes.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.coordinator_sum import CoordinatorSum
from secure_fed.protocols.errors import AttemptFailedError, BadTotalError, Code
from secure_fed.protocols.faults import Evidence, Fault
from secure_fed.protocols.messages import Signed
from secure_fed.protocols.wire import Outgoing

_AGREEING = 2


def in_turn(spec: SumSpec, sites: Collection[str]) -> list[str]:
    """Put `sites` in an order that moves on from sum to sum, so that no site keeps a role."""
    roster = spec.context.sites
    first = (spec.position.round + spec.position.step) % len(roster)
    return [site for site in roster[first:] + roster[:first] if site in sites]


class Openers:
    """The votes of the sites that were asked to open one total. `turn` picks the first to ask."""

    def __init__(self, sites: Sequence[str], turn: int) -> None:
        first = turn % len(sites)
        self._unasked = [*sites[first:], *sites[:first]]
        self.answers: dict[str, bytes | None] = {}  # None: it says that the total is bad

    def next(self) -> list[str]:
        """Return the sites to ask now, or none if two agree or all have been asked."""
        needed = max(0, _AGREEING - max(Counter(self.answers.values()).values(), default=0))
        asked, self._unasked = self._unasked[:needed], self._unasked[needed:]
        return asked

    def outvoted(self) -> list[Fault]:
        """Blame each outvoted opener, as disputed: two faulty sites can outvote an honest one."""
        votes = Counter(self.answers.values())
        if max(votes.values(), default=0) < _AGREEING:
            return []
        outvoted = (site for site, answer in self.answers.items() if votes[answer] < _AGREEING)
        did = {site: "refused" if self.answers[site] is None else "opened" for site in outvoted}
        what = "{} {} a total, and two other openers contradict it"
        return [Fault(site, what.format(site, did[site]), Evidence.DISPUTED) for site in did]

    def result(self) -> dict[str, bytes]:
        """Return the total on which two openers agree, under the name of one of them."""
        votes = Counter(self.answers.values())
        if votes[None] >= _AGREEING:
            raise BadTotalError("two openers found that the total was not the survivors' true sum")
        for site, answer in self.answers.items():
            if answer is not None and votes[answer] >= _AGREEING:
                return {site: answer}
        answered = ", ".join(self.answers) or "none"
        raise AttemptFailedError(
            f"no two sites agree on the total in the unmasking phase ({answered} answered)"
        )


class SumWithOpeners(CoordinatorSum):
    """A sum in five trips whose last phase repeats until two openers agree."""

    _openers: Openers | None = None

    def note_refusal(self, site: str, code: Code) -> None:
        """Record why a site will be a dropout. From an opener, `BAD_SUM` is an answer."""
        is_due = site in self._asked and site not in self._answers
        if is_due and code is Code.BAD_SUM and self._openers:
            self._openers.answers[site] = None
            self._asked = tuple(other for other in self._asked if other != site)
        super().note_refusal(site, code)

    def _begin_unmasking(self, endorsements: Mapping[str, Signed]) -> dict[str, Outgoing]:
        position = self.spec.position
        self._openers = Openers(list(endorsements), position.round + position.step)
        return self._ask_to_open(self._openers.next())

    def _take_reveal(self, site: str, reveal: bytes) -> None:
        assert self._openers is not None
        self._openers.answers[site] = reveal

    def _continue_unmasking(self) -> dict[str, Outgoing]:
        assert self._openers is not None
        self._close_phase(0)
        return self._ask_to_open(self._openers.next())

    def _end_unmasking(self) -> Mapping[str, bytes]:
        assert self._openers is not None
        self._close_phase(0)
        self.blame.faults += self._openers.outvoted()
        total = self._openers.result()
        position, survivors = self.spec.position, self._proof.survivors
        self.blame.faults += self._exclusions.note_good_total(position, survivors)
        return total
