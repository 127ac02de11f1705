"""The coordinator's register: every change to the state of a proposal, and who may see it."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from secure_fed.consortium.calls import CONCLUDED, NOT_BEGUN, SiteAnswer, StudyState, StudyStatus
from secure_fed.consortium.members import Change, Consortium
from secure_fed.consortium.proposals import (
    DAY,
    MEANINGS,
    SHORT,
    Decision,
    Enactment,
    ProposalBody,
    ProposalError,
    RefusalCode,
    Sealed,
    check_in_date,
    enact,
    open_proposal,
)
from secure_fed.consortium.store import ProposalStore
from secure_fed.consortium.studies import RUN_FOLDER, Outline
from secure_fed.coordinator.standing.keys import ServeKeys
from secure_fed.coordinator.withdrawals import read_notices
from secure_fed.errors import InputError
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.study.identities import load_identity
from secure_fed.study.live import read_live
from secure_fed.transport.rpc.frames import Deadlines

STORE_FILE = "serve.sqlite"
MAX_OPEN_BY_ONE = 50
MAX_A_DAY_BY_ONE = 200

_SECONDS_ONLINE = 45  # a node polls at least every 20 s

log = logging.getLogger("secure_fed")


class Submission(Struct, kw_only=True):
    """One proposal, as the coordinator knows it."""

    id: str
    author: str
    received: float
    expires: float
    state: StudyState
    sites: list[str]  # those that must approve it
    note: str = ""
    change: Change | None = None
    datasets: dict[str, str] = {}
    digest: str = ""
    outline: Outline | None = None
    decisions: dict[str, tuple[Decision, Sealed]] = {}
    approvals: list[Sealed] = []  # as they stood when the run began
    deadlines: Deadlines | None = None
    began: float = 0
    seconds_run: float = 0
    owed: list[str] = []  # the sites that were away when the result was delivered
    deliveries: int = 0

    @property
    def short(self) -> str:
        """The id, as people see it."""
        return self.id[:SHORT]

    @property
    def is_open(self) -> bool:
        """Whether the coordinator still has something to do about it."""
        return self.state in (*NOT_BEGUN, "running") or bool(self.owed)

    @property
    def is_spare(self) -> bool:
        """Whether it came to nothing."""
        return not (self.is_open or self.began or self.state == "finished")


class Presence(NamedTuple):
    """When a node last polled, and what it said."""

    at: float
    runs_at_once: int
    open: frozenset[str]


class Register:
    """Opens the coordinator's store. The service's threads may all use it at once."""

    def __init__(self, keys: ServeKeys) -> None:
        self.keys, self.identity = keys, load_identity(keys.identity)
        self.consortium = Consortium.read(keys.consortium)
        self.consortium.check_member(self.identity, keys.consortium, "coordinator")
        self.store = ProposalStore(keys.state / STORE_FILE, Submission)
        self.presence: dict[str, Presence] = {}
        self.apply_changes()

    def is_online(self, site: str) -> bool:
        """Return whether a site's node has polled lately."""
        seen = self.presence.get(site)
        return seen is not None and time.monotonic() - seen.at < _SECONDS_ONLINE

    def run_folder(self, submission: Submission) -> Path:
        """Return the folder of a proposal's run, which `status` and `audit` take."""
        return self.keys.folder_of(submission.id) / RUN_FOLDER

    @contextmanager
    def changing(self, typed: str, caller: str = COORDINATOR) -> Iterator[Submission]:
        """Yield a submission to change. Nobody else can change any until the block ends."""
        with self.store.transaction():
            yield (submission := self.find(typed, caller))
            self.store.put(submission)

    def find(self, typed: str, caller: str) -> Submission:
        """Return a submission. An analyst is shown only their own."""
        submission = self.store.find(typed)
        if caller not in (COORDINATOR, submission.author):
            raise InputError(f"{submission.short} is not a proposal of {caller}; ask its author")
        return submission

    def submit(self, sealed: Sealed, caller: str) -> Submission:
        """Take in a proposal, or raise `ProposalError`."""
        with self.store.transaction():
            body, now = open_proposal(sealed, self.consortium), time.time()
            if body.author != caller:
                raise ProposalError(RefusalCode.STRANGER, f"it is {body.author}'s, not {caller}'s")
            check_in_date(body)
            self._refuse_a_repeat(sealed.id, body)
            own = sum(each.author == caller and not each.began for each in self.store.open())
            if own >= MAX_OPEN_BY_ONE or self.store.arrivals(now - DAY, caller) >= MAX_A_DAY_BY_ONE:
                raise ProposalError(
                    RefusalCode.TOO_LARGE,
                    f"one author may have {MAX_OPEN_BY_ONE} proposals waiting, and submit "
                    f"{MAX_A_DAY_BY_ONE} in a day; cancel some, or try again later",
                )
            self.store.count_arrival(now, now - DAY, caller)
            submission = Submission(
                id=sealed.id,
                author=caller,
                received=now,
                expires=body.expires,
                state="checking" if body.study else "waiting",
                sites=body.asked(self.consortium),
                change=body.change,
                datasets=body.study.datasets if body.study else {},
                digest=body.study.digest if body.study else "",
            )
            self.store.put(submission, sealed)
            extra = {"event": "submitted", "proposal": sealed.id}
            log.info("%s: submitted by %s", submission.short, caller, extra=extra)
            self._advance(submission)
            self.store.put(submission)
        self.apply_changes()
        return submission

    def _refuse_a_repeat(self, id_: str, body: ProposalBody) -> None:
        if self.store.beginning(id_[:SHORT]):
            raise ProposalError(RefusalCode.REPEATED, f"{id_[:SHORT]} has been submitted before")
        study = body.study
        for other in self.store.latest():
            if body.change and other.change and other.is_open:
                text = f"the change {other.short} is still open; wait for it, or cancel it"
                raise ProposalError(RefusalCode.REPEATED, text)
            is_same = study and (study.digest, study.datasets) == (other.digest, other.datasets)
            if study and is_same and not study.again and (other.is_open or other.began):
                raise ProposalError(
                    RefusalCode.REPEATED,
                    f"this is the same study as {other.short}, which is {other.state}; to run it "
                    "once more, at the same cost in privacy, add --again",
                )

    def record(self, decision: Decision, sealed: Sealed) -> None:
        """Record a site's decision, whose signature has been checked."""
        with self.store.transaction():
            submission, site = self.store.get(decision.proposal), decision.site
            if submission is None or site not in submission.sites:
                return
            earlier = submission.decisions.get(site)
            if earlier and (earlier[0] == decision or earlier[0].verdict != "approved"):
                return
            submission.decisions[site] = decision, sealed
            extra = {"event": decision.verdict, "proposal": submission.id, "site": site}
            log.info("%s: %s by %s", submission.short, decision.verdict, site, extra=extra)
            if decision.verdict == "approved":
                self._advance(submission)
            else:
                self._go_without(submission, decision)
            self.store.put(submission)
        self.apply_changes()

    def _advance(self, submission: Submission) -> None:
        if submission.state != "waiting" or len(submission.decisions) < len(submission.sites):
            return
        if submission.change is None:
            self.move(submission, "queued")
            return
        consents = [sealed for _, sealed in submission.decisions.values()]
        enactment = Enactment(self.store.sealed(submission.id), consents)
        self.store.keep_note(f"after {submission.change.base}", msgspec.json.encode(enactment))
        self.move(submission, "finished")

    def _go_without(self, submission: Submission, decision: Decision) -> None:
        site = decision.site
        submission.owed = [each for each in submission.owed if each != site]
        if submission.state in NOT_BEGUN:
            why = f": {MEANINGS[decision.code]}" if decision.code else ""
            self.move(submission, "declined", f"{site} {decision.verdict} it{why}")
        elif submission.state == "running":
            notices = read_notices(self.run_folder(submission) / COORDINATOR)
            if site not in notices:  # with its notice, the run ends by itself at its last model
                self.move(submission, "failed", f"{site} withdrew, or could not run it")

    def enactment_after(self, consortium: str) -> Enactment | None:
        """Return the change that followed this state of the consortium, if there was one."""
        stored = self.store.note(f"after {consortium}")
        return msgspec.json.decode(stored, type=Enactment) if stored else None

    def apply_changes(self) -> None:
        """Bring the consortium and its file up to the last change that has every consent."""
        with self.store.transaction():
            if (enactment := self.enactment_after(self.consortium.digest)) is None:
                return
            change, changed = enact(self.consortium, enactment)
            for each in self.store.open():
                is_named = change.name in (COORDINATOR, each.author, *each.sites)
                if each.state in NOT_BEGUN and is_named:
                    self.move(each, "cancelled", f"the card of {change.name} is no longer pinned")
                    self.store.put(each)
            changed.write(self.keys.consortium)
            self.consortium = changed
        log.info("the consortium has changed: %s", change.title, extra={"event": "consortium"})
        if change.role == "coordinator":
            log.warning("the sites now pin the new key; start `serve` again with that identity")
        self.store.on_change()
        self.apply_changes()

    def cancel(self, typed: str, caller: str, by: str = "") -> Submission:
        """Take a proposal back, or stop its run."""
        with self.changing(typed, caller) as submission:
            if submission.state not in (*NOT_BEGUN, "running"):
                raise InputError(
                    f"{submission.short} is {submission.state}, and cannot be cancelled"
                )
            self.move(submission, "cancelled", f"{by or caller} cancelled it")
        return submission

    def move(self, submission: Submission, state: StudyState, note: str = "") -> None:
        """Change a submission's state, and log it."""
        submission.state, submission.note = state, note
        level = logging.WARNING if state in ("failed", "refused") else logging.INFO
        extra = {"event": state, "proposal": submission.id}
        log.log(level, "%s: %s%s", submission.short, state, note and f": {note}", extra=extra)

    def status(self, submission: Submission) -> StudyStatus:
        """Return what a proposal's author, and the console, are shown."""
        answers, outline, change = [], submission.outline, submission.change
        for site in submission.sites:
            given = submission.decisions.get(site)
            verdict, code = (given[0].verdict, given[0].code) if given else (None, None)
            dataset = submission.datasets.get(site)
            answers.append(SiteAnswer(site, dataset, self.is_online(site), verdict, code))
        is_running = submission.state == "running"
        return StudyStatus(
            id=submission.id,
            author=submission.author,
            title=change.title if change else outline.title if outline else "A study",
            submitted=submission.received,
            state=submission.state,
            note=submission.note,
            answers=answers,
            is_study=change is None,
            round=read_live(self.run_folder(submission) / COORDINATOR).round if is_running else 0,
            rounds=outline.rounds if outline else 0,
        )

    def results(self, submission: Submission) -> dict[str, Path]:
        """Return a run's published files by name. Its checkpoint is not among them."""
        folder = self.run_folder(submission)
        files = sorted(folder.rglob("*")) if submission.state in CONCLUDED else []
        named = {file.relative_to(folder).as_posix(): file for file in files if file.is_file()}
        return {
            name: file
            for name, file in named.items()
            if not {COORDINATOR, "sites"} & set(name.split("/")[:-1]) and file.name[0] != "."
        }
