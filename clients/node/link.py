"""The node's own connection to the coordinator. All that it sends is the `Poll` that is built here.

A poll holds the consortium's digest, the limit of runs, whether the inbox has room, the ids of the
open proposals, and signed decisions that are already in the site's log. The outcome of a data check
is in none of these. A run's messages pass the gate of that run's own process, and not this link.
"""

import logging
import random
import threading
import time

from msgspec.structs import replace

from secure_fed.clients.node.arrivals import has_room, take_news
from secure_fed.clients.node.inbox import Inbox
from secure_fed.clients.node.items import ACTIVE
from secure_fed.consortium.calls import (
    CONCLUDED,
    MAX_OPEN,
    News,
    Poll,
    decode_reply,
    encode_call,
    mark_of,
)
from secure_fed.errors import SecureFedError
from secure_fed.protocols.identity import Card
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.transport.rpc.admission import Allowance
from secure_fed.transport.rpc.caller import Caller, InterruptedCallError
from secure_fed.transport.rpc.route import Route

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 4.0
_POLLS_AT_ONCE, _POLLS_A_SECOND = 15, 3  # this leaves the runs some of the calls that are allowed
_SECONDS_BETWEEN_WARNINGS = 60

log = logging.getLogger("secure_fed")


class NodeLink:
    """Keeps polling on a thread of its own, and dials again whenever the link fails."""

    def __init__(self, inbox: Inbox, route: Route) -> None:
        self._inbox, self._route = inbox, route
        self._caller = Caller(inbox.identity, self._pinned(), route)
        self._sent: Poll | None = None
        self._stopped = threading.Event()
        self.thread = threading.Thread(target=self._keep_polling, daemon=True)
        self.is_up = False
        self.trouble: str | None = "it has not reached the coordinator yet"

    def refresh(self) -> None:
        """Poll again at once if there is something new to say, such as a decision."""
        if (sent := self._sent) and sent != self._poll():
            self._caller.interrupt()

    def close(self) -> None:
        """Stop polling."""
        self._stopped.set()
        self._caller.interrupt()

    def _poll(self) -> Poll:
        inbox, items = self._inbox, self._inbox.store.open()[:MAX_OPEN]
        return Poll(
            consortium=inbox.consortium.digest,
            runs_at_once=inbox.keys.limits.runs_at_once,
            has_room=has_room(inbox),
            # Once a run is over, the time that the site takes over its report is its own affair.
            open=[i.id for i in items if i.state in ACTIVE and i.at_coordinator not in CONCLUDED],
            decisions=[i.decision for i in items if i.decision and not i.is_recorded],
        )

    def _pinned(self) -> list[Card]:
        """Return the coordinator's card, and any new one to which this site has consented."""
        changes = (item.change for item in self._inbox.store.open() if item.state == "approved")
        new = [Card.from_pin(c.card) for c in changes if c and c.role == "coordinator"]
        return [self._inbox.consortium.cards[COORDINATOR], *new]

    def _keep_polling(self) -> None:
        allowance, seen, pause = Allowance(_POLLS_AT_ONCE, _POLLS_A_SECOND), "", _FIRST_PAUSE
        warned_at = -float(_SECONDS_BETWEEN_WARNINGS)
        while not self._stopped.is_set():
            if not allowance.spend():
                self._stopped.wait(0.1)
                continue
            before = self.trouble
            try:
                seen, pause = self._exchange(seen), _FIRST_PAUSE
            except InterruptedCallError:
                continue
            except (SecureFedError, OSError) as error:
                self.is_up, self.trouble, seen = False, str(error), ""
                self._stopped.wait(pause * random.uniform(0.5, 1))  # noqa: S311
                pause = min(2 * pause, _LONGEST_PAUSE)
            is_due = before is None or time.monotonic() > warned_at + _SECONDS_BETWEEN_WARNINGS
            if self.trouble not in (None, before) and is_due:
                warned_at = time.monotonic()
                log.warning("%s", self.trouble, extra={"event": "disconnected"})

    def _exchange(self, seen: str) -> str:
        if (pinned := self._pinned()) != self._caller.pinned:
            self._caller.close()
            self._caller = Caller(self._inbox.identity, pinned, self._route)
        self._sent = poll = self._poll()
        try:
            reply = self._caller.ask(encode_call(replace(poll, seen=seen)))
        finally:
            self._sent = None
        take_news(self._inbox, news := decode_reply(reply, News))
        if not self.is_up:
            log.info("connected to %s", self._route.coordinator, extra={"event": "connected"})
        self.is_up, self.trouble = True, None
        if not news.enactment and news.consortium != self._inbox.consortium.digest:
            self.trouble = (
                "the coordinator's consortium differs from the one that this site has consented "
                "to, and this site keeps to its own; ask the coordinator's operator why"
            )
        elif not poll.has_room:
            self.trouble = (
                "it takes no more proposals for now, because its inbox is full, too many have come "
                "today, or its disk is nearly full"
            )
        return mark_of(reply)
