"""Answer the calls of nodes and analysts, and find the run that a site's stream is for."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import msgspec

from secure_fed.consortium import calls
from secure_fed.consortium.calls import CONCLUDED, News, Offer, Poll, ResultFile, Update
from secure_fed.consortium.proposals import SHORT, ProposalError, Sealed, open_decision
from secure_fed.consortium.studies import STUDY_FILE
from secure_fed.coordinator.standing.register import Presence, Register, Submission
from secure_fed.coordinator.standing.supervisor import ServeSupervisor
from secure_fed.errors import InputError
from secure_fed.extras import release
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.text import printable
from secure_fed.transport.rpc.admission import Allowance
from secure_fed.transport.rpc.frames import CHUNK, Hello, Welcome
from secure_fed.transport.rpc.hub import RunSocket

_MOST_LISTED = 200

log = logging.getLogger("secure_fed")


class StandingSwitchboard:
    """The hub's `Switchboard`. The hub has authenticated each caller."""

    def __init__(self, register: Register, supervisor: ServeSupervisor) -> None:
        self._register, self._supervisor = register, supervisor
        self._release = release()
        self._lines: dict[str, Allowance] = {}

    def answer(self, caller: str, frame: bytes, *, may_wait: bool) -> Iterable[bytes] | None:
        """Return the frames of the reply, or None if a poll has nothing new yet."""
        register, call = self._register, calls.decode_call(frame)
        is_site = register.consortium.role_of(caller) == "site"
        reply: object
        match call:
            case calls.CatchUp():
                reply = register.enactment_after(call.consortium)
            case Poll() if is_site:
                news = msgspec.msgpack.encode(self._news(caller, call))
                return None if may_wait and calls.mark_of(news) == call.seen else [news]
            case _ if is_site:
                raise InputError(f"{caller} is a site; only an analyst or the coordinator proposes")
            case calls.Submit():
                reply = register.status(self._submit(caller, call.proposal))
            case calls.Look():
                found = [register.find(call.id, caller)] if call.id else register.store.latest()
                own = [each for each in found if caller in (COORDINATOR, each.author)]
                reply = [register.status(each) for each in own[:_MOST_LISTED]]
            case calls.Cancel():
                reply = register.status(register.cancel(call.id, caller))
            case calls.Fetch():
                return self._files(register.find(call.id, caller))
            case _:
                raise InputError(f"{caller} is not a site; start a node with a site's identity")
        return [msgspec.msgpack.encode(reply)]

    def _submit(self, caller: str, sealed: Sealed) -> Submission:
        try:
            return self._register.submit(sealed, caller)
        except ProposalError as error:
            if self._lines.setdefault(caller, Allowance(60, 0.1)).spend():
                extra = {"event": "refused", "proposal": sealed.id, "code": error.code}
                text, why = "%s: refused (%s), from %s: %s", printable(str(error))
                log.warning(text, sealed.id[:SHORT], error.code, caller, why, extra=extra)
            raise

    def _news(self, site: str, poll: Poll) -> News:
        register = self._register
        register.presence[site] = Presence(
            time.monotonic(), poll.runs_at_once, frozenset(poll.open)
        )
        for sealed in poll.decisions:
            if (decision := open_decision(sealed, register.consortium)) and decision.site == site:
                register.record(decision, sealed)
        with register.store.transaction():
            offer, enactment = None, register.enactment_after(poll.consortium)
            for each in register.store.open() if poll.has_room and not enactment else ():
                is_asked = each.state == "waiting" and site in each.sites
                if is_asked and site not in each.decisions and each.id not in poll.open:
                    offer = Offer(each.id, register.store.sealed(each.id))
                    break
            updates = {id_: self._update(site, register.store.get(id_)) for id_ in poll.open}
            return News(register.consortium.digest, poll.decisions, updates, offer, enactment)

    @staticmethod
    def _update(site: str, submission: Submission | None) -> Update:
        if submission is None or site not in submission.sites:
            return Update("expired")
        decisions = submission.decisions
        answers = {name: decision.verdict for name, (decision, _) in decisions.items()}
        if submission.state == "running" or site in submission.owed:
            return Update("running", answers, submission.approvals)
        return Update(submission.state, answers)

    def _files(self, submission: Submission) -> Iterator[bytes]:
        if not (files := self._register.results(submission)):
            raise InputError(f"{submission.short} is {submission.state}, and has no results")
        files[STUDY_FILE] = self._register.keys.folder_of(submission.id) / STUDY_FILE
        with ExitStack() as stack:  # an open file keeps its size, since files are replaced whole
            opened = {name: stack.enter_context(path.open("rb")) for name, path in files.items()}
            listing = [ResultFile(name, file.seek(0, 2)) for name, file in opened.items()]
            yield msgspec.msgpack.encode(listing)
            for file in opened.values():
                file.seek(0)
                while chunk := file.read(CHUNK):
                    yield chunk

    def route(self, caller: str, hello: Hello) -> RunSocket | Welcome:
        """Find a site's run by its id or, before the site has learnt that, by its study."""
        store = self._register.store
        running = (s for s in store.open() if s.state == "running" and s.digest == hello.study)
        submission = store.get(hello.run) if hello.run else next(running, None)
        if submission is None or caller not in submission.sites:
            raise InputError("it asks for a run that is not served here; use `secure-fed node`")
        if submission.state in CONCLUDED and caller not in submission.owed:
            return Welcome(submission.id, self._release)
        if submission.state not in ("running", *CONCLUDED):
            raise InputError(f"the study {submission.short} is {submission.state}")
        return self._supervisor.socket_of(submission)
