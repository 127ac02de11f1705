"""The opening of a total by single sites, none of which is taken at its word.

Openers are asked until two give the same answer: the same integers, or `BAD_SUM`.
"""

from collections import Counter
from collections.abc import Sequence

from secure_fed.protocols.errors import BadTotalError, SumFailedError
from secure_fed.protocols.faults import Evidence, Fault

_AGREEING = 2


class Openers:
    """`turn` says which of `sites` is asked first, so that they share the work."""

    def __init__(self, sites: Sequence[str], turn: int) -> None:
        first = turn % len(sites)
        self._unasked = [*sites[first:], *sites[:first]]
        self.answers: dict[str, bytes | None] = {}  # None: it says that the total is bad

    def next(self) -> list[str]:
        """Whom to ask now. Nobody, once two agree or all have been asked."""
        needed = max(0, _AGREEING - max(Counter(self.answers.values()).values(), default=0))
        asked, self._unasked = self._unasked[:needed], self._unasked[needed:]
        return asked

    def outvoted(self) -> list[Fault]:
        """Two faulty openers could outvote an honest one, so this proves nothing."""
        votes = Counter(self.answers.values())
        if max(votes.values(), default=0) < _AGREEING:
            return []
        return [
            Fault(
                site,
                f"{site} {'refused' if answer is None else 'opened'} a total, "
                "and two other openers contradict it",
                Evidence.DISPUTED,
            )
            for site, answer in self.answers.items()
            if votes[answer] < _AGREEING
        ]

    def result(self) -> dict[str, bytes]:
        """The total on which two agree, under the name of one of them."""
        votes = Counter(self.answers.values())
        if votes[None] >= _AGREEING:
            raise BadTotalError("two openers found that the total was not the survivors' true sum")
        for site, answer in self.answers.items():
            if answer is not None and votes[answer] >= _AGREEING:
                return {site: answer}
        answered = ", ".join(self.answers) or "none"
        raise SumFailedError(
            f"no two sites agree on the total in the unmasking phase ({answered} answered)"
        )
