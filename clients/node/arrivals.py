"""What a node does with the coordinator's news, none of which it takes on trust.

A proposal must carry its author's signature. A run begins only on the signed approvals of all its
sites, and the consortium changes only on the signed consent of all other sites. What the
coordinator says without proof can only close a proposal, or stop a run.
"""

import logging
import shutil
import time

from secure_fed.clients.node.inbox import NODE, Inbox
from secure_fed.clients.node.items import ACTIVE, Item
from secure_fed.consortium.calls import CONCLUDED, NOT_BEGUN, News, Offer, Update
from secure_fed.consortium.proposals import (
    DAY,
    SHORT,
    Enactment,
    ProposalBody,
    ProposalError,
    RefusalCode,
    all_approve,
    check_in_date,
    enact,
    open_proposal,
)
from secure_fed.storage import MODEL_FILE

MAX_UNFINISHED = 100
MAX_A_DAY = 500
MIN_FREE_BYTES = 2**29

_WHY_CLOSED = {
    "declined": "another site declined it",
    "cancelled": "its author or the coordinator cancelled it",
    "expired": "it expired",
    "failed": "it failed at the coordinator",
}

log = logging.getLogger("secure_fed")


def has_room(inbox: Inbox) -> bool:
    """Return whether the node takes another proposal now. If not, it stays at the coordinator."""
    unfinished = sum(item.state in ACTIVE for item in inbox.store.open())
    return (
        unfinished < MAX_UNFINISHED
        and inbox.store.arrivals(time.time() - DAY) < MAX_A_DAY
        and shutil.disk_usage(inbox.keys.state).free > MIN_FREE_BYTES
    )


def take_news(inbox: Inbox, news: News) -> None:
    """Act on one reply of the coordinator. Raises `InputError` if it breaks the protocol."""
    if news.enactment:
        _enact(inbox, news.enactment)
    with inbox.store.transaction():
        for item in inbox.store.open():
            item.is_recorded = item.is_recorded or item.decision in news.recorded
            if item.state in ACTIVE and (update := news.updates.get(item.id)):
                _update(inbox, item, update)
            inbox.store.put(item)
        if news.offer and has_room(inbox):
            _receive(inbox, news.offer)


def _enact(inbox: Inbox, enactment: Enactment) -> None:
    change, changed = enact(inbox.consortium, enactment)
    with inbox.store.transaction():
        inbox.adopt(changed, "consortium changed", NODE, change.title)
        if item := inbox.store.get(enactment.proposal.id):
            item.state, item.answers = "finished", dict.fromkeys(item.sites, "approved")
            inbox.store.put(item)
    changed.write(inbox.keys.consortium)
    log.info("the consortium has changed: %s", change.title, extra={"event": "consortium"})


def _update(inbox: Inbox, item: Item, update: Update) -> None:
    item.at_coordinator = state = update.state
    item.answers = {site: update.answers[site] for site in item.sites if site in update.answers}
    why = _WHY_CLOSED.get(state, "it ended without this site")
    if item.state == "withdrawing" or state in NOT_BEGUN:
        return
    if item.state == "running":
        has_ending = (inbox.run_folder(item) / MODEL_FILE).exists()
        if state not in ("running", *CONCLUDED) and not has_ending:
            inbox.end(item, "closed", f"its run was stopped, since {why}")
    elif state != "running":
        inbox.end(item, "closed", why)
    elif (
        item.state == "approved"
        and not item.change
        and time.time() < item.expires
        and all_approve(item.id, item.sites, update.approvals, inbox.consortium)
    ):
        item.state, item.began = "running", time.time()
        inbox.journal.append("began", NODE, item.id, "every site has signed its approval")


def _receive(inbox: Inbox, offer: Offer) -> None:
    now, known = time.time(), inbox.store.get(offer.id)
    inbox.store.count_arrival(now, now - DAY)
    item = Item(id=offer.id, received=now, state="checking")
    try:
        if offer.proposal.id != offer.id:
            raise ProposalError(RefusalCode.CHANGED, "it is not the proposal that its id names")
        if inbox.store.beginning(offer.id[:SHORT]):
            raise ProposalError(RefusalCode.REPEATED, "this site has had it before")
        _fill(inbox, item, open_proposal(offer.proposal, inbox.consortium))
    except ProposalError as error:
        if known and (known.decision or known.state in ACTIVE):  # what was decided stands
            inbox.journal.append("refused", NODE, offer.id, f"{error.code}: {error}")
            extra = {"event": "refused", "proposal": offer.id}
            log.warning("%s: refused (%s): %s", known.short, error.code, error, extra=extra)
            item, known.is_recorded = known, False
        else:
            inbox.refuse(item := known or item, error.code, str(error))
        inbox.store.put(item)
        return
    inbox.store.put(item, offer.proposal)
    extra = {"event": "proposal", "proposal": item.id}
    log.info("%s: a proposal has come from %s", item.short, item.author, extra=extra)


def _fill(inbox: Inbox, item: Item, body: ProposalBody) -> None:
    item.author, item.expires, item.change = body.author, body.expires, body.change
    item.sites = body.asked(inbox.consortium)
    check_in_date(body)
    if inbox.name not in item.sites:
        raise ProposalError(RefusalCode.INVALID, "it does not ask this site")
    if (study := body.study) is None:
        item.state = "waiting"
        return
    item.dataset, item.digest = study.datasets[inbox.name], study.digest
    if item.dataset not in inbox.keys.datasets:
        text = f"it names the data set {item.dataset}, which node.toml does not list"
        raise ProposalError(RefusalCode.DATASET, text)
    for other in () if study.again else inbox.store.latest():
        is_same = (other.digest, other.dataset) == (item.digest, item.dataset)
        if is_same and (other.began or other.state in ACTIVE):
            raise ProposalError(RefusalCode.REPEATED, f"it is the same study as {other.short}")
