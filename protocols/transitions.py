"""Which messages are due in each phase of a sum. Sites and the coordinator both follow this table.

A sum takes one of three forms:

    five trips   The protocol of Bonawitz et al., which survives dropouts. Every back end has it.
    three trips  The same, but its first two phases ride on the sum before it. The first sum of a
                 run, and one that follows a failure or a restart, has all five.
    one trip     Pairwise masks alone, for a threshold of all sites. It takes a second trip when
                 the sites must first agree their pairwise secrets.

The form follows from the back end and the threshold that the parties agreed, and never from which
sites are present. A `Start`, which carries the broadcast, stands in for one request of the table:
see `BroadcastAt`.
"""

from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple

from secure_fed.protocols.messages import (
    Body,
    Delivery,
    Endorsement,
    KeyList,
    Keys,
    OpenRequest,
    PairKey,
    Phase,
    Prepare,
    Receipt,
    Reveal,
    Shares,
    Start,
    SurvivorList,
)
from secure_fed.protocols.wire import content


class Form(Enum):
    """How many round trips a sum takes once its keys are in place."""

    FIVE_TRIPS = auto()
    THREE_TRIPS = auto()
    ONE_TRIP = auto()


class BroadcastAt(Enum):
    """Which request of a sum carries the broadcast. Both sides of a run must use the same."""

    # Studies. A site computes before it gives any key, so only one phase needs a long deadline.
    # The position is spent from then on, whether or not the site uploads.
    START = auto()
    # The library. A client's values are needed for one request only, so they are never stored.
    # The position is spent by the upload.
    UPLOAD = auto()


class Exchange(NamedTuple):
    """One phase: what the coordinator asks, what a site answers, and which phase follows."""

    request: type[Body]
    answer: type[Body]
    then: Phase | None


_WITH_SHARES = {
    Phase.ADVERTISE_KEYS: Exchange(Prepare, Keys, Phase.SHARE_KEYS),
    Phase.SHARE_KEYS: Exchange(KeyList, Shares, Phase.MASKED_INPUT),
    Phase.MASKED_INPUT: Exchange(Delivery, Receipt, Phase.CONSISTENCY_CHECK),
    Phase.CONSISTENCY_CHECK: Exchange(SurvivorList, Endorsement, Phase.UNMASKING),
    Phase.UNMASKING: Exchange(OpenRequest, Reveal, None),
}
TRANSITIONS = {
    Form.FIVE_TRIPS: _WITH_SHARES,
    Form.THREE_TRIPS: _WITH_SHARES,
    Form.ONE_TRIP: {
        Phase.ADVERTISE_KEYS: Exchange(Prepare, PairKey, Phase.MASKED_INPUT),
        Phase.MASKED_INPUT: Exchange(KeyList, Receipt, None),
    },
}

# The phase in which each kind of answer is due, whatever the form.
PHASE_OF = {each.answer: phase for form in TRANSITIONS.values() for phase, each in form.items()}


def form_of(forms: Collection[Form], threshold: int, sites: int) -> Form:
    """Choose the shortest of a back end's `forms` that this threshold allows."""
    shortest = Form.ONE_TRIP if threshold == sites else Form.THREE_TRIPS
    return shortest if shortest in forms else Form.FIVE_TRIPS


def phases_of(request: Body) -> list[Phase]:
    """List the phases that a site misses if it does not answer this request.

    A request for the upload also stands for the phases that its form leaves out.
    """
    phases = list(Phase)
    match request:
        case Start(keys=None):
            return phases[:1]
        case Start(keys=Delivery()):
            return phases[:3]
        case Start():
            return phases
        case KeyList(keys=[first, *_]) if isinstance(content(first).body, PairKey):
            return phases[1:]
    return [phase for phase, each in _WITH_SHARES.items() if isinstance(request, each.request)]
