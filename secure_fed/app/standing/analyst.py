"""An analyst's calls to the coordinator: submit a proposal, follow it, fetch its results."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from secure_fed.app.deployment.addresses import route_of
from secure_fed.consortium import calls
from secure_fed.consortium.calls import CONCLUDED, ResultFile, SiteAnswer, StudyStatus
from secure_fed.consortium.members import Change, Consortium, Role
from secure_fed.consortium.proposals import (
    DAY,
    MEANINGS,
    SHORT,
    Enactment,
    ProposalBody,
    ProposedStudy,
    Sealed,
    enact,
    read_body,
)
from secure_fed.errors import InputError, LinkError
from secure_fed.meter import say
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.storage import is_unused
from secure_fed.study.identities import load_identity
from secure_fed.text import printable
from secure_fed.transport.rpc.caller import Caller
from secure_fed.transport.rpc.frames import STANDING

_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_BETWEEN_TRIES = 2

_T = TypeVar("_T")

log = logging.getLogger("secure_fed")


class Analyst:
    """Calls the coordinator. Making one brings the consortium file up to date."""

    def __init__(
        self,
        home: Path,
        file: Path,
        coordinator: str,
        proxy: str | None,
        roles: Sequence[Role] = ("analyst", "coordinator"),
    ) -> None:
        self._identity, self._file = load_identity(home), file
        self.consortium = Consortium.read(file)
        self.consortium.check_member(self._identity, file, *roles)
        pinned = [self.consortium.cards[COORDINATOR]]
        self._caller = Caller(self._identity, pinned, route_of(coordinator, proxy))
        self._catch_up()

    def _ask(self, call: calls.AnyCall, kind: type[_T]) -> _T:
        return calls.decode_reply(self._caller.ask(calls.encode_call(call)), kind)

    def _catch_up(self) -> None:
        kind: type[Enactment | None] = Enactment | None  # type: ignore[assignment]
        while enactment := self._ask(calls.CatchUp(self.consortium.digest), kind):
            change, self.consortium = enact(self.consortium, enactment)
            self.consortium.write(self._file)
            say(f"{self._file} now has this change, to which the sites consented: {change.title}")

    def submit(self, content: ProposedStudy | Change, days: int) -> str:
        """Sign and hand in a proposal, wait for the coordinator's check, and print its id."""
        study, change = (None, content) if isinstance(content, Change) else (content, None)
        expires = round(time.time() + days * DAY)
        body = ProposalBody(self._identity.card.name, expires, study, change)
        read_body(sealed := Sealed.by(self._identity, body))
        status = self._ask(calls.Submit(sealed), StudyStatus)
        while status.state == "checking":
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            status = self._patiently(lambda: self.look(sealed.id)[0])
        if status.state == "refused":
            raise InputError(f"the coordinator refused the study: {printable(status.note)}")
        print(sealed.id[:SHORT], flush=True)
        return sealed.id

    def look(self, typed: str) -> list[StudyStatus]:
        """Return one proposal's status or, if no id is typed, those of the latest."""
        found = self._ask(calls.Look(typed[:64]), list[StudyStatus])
        if typed and not found:
            raise InputError(f"the coordinator has no proposal {typed!r:.40}; check the id")
        return found

    def cancel(self, typed: str) -> StudyStatus:
        """Take a proposal back, or stop its run."""
        return self._ask(calls.Cancel(typed[:64]), StudyStatus)

    def follow(self, typed: str, out: Path | None) -> None:
        """Report on a proposal until it ends, and fetch any results. Raises unless it finished."""
        told = ""
        while True:
            status = self._patiently(lambda: self.look(typed)[0])
            if (line := f"{status.id[:SHORT]}: {standing_of(status)}") != told:
                say(told := line)
            if not status.is_open:
                break
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        if status.is_study and status.state in CONCLUDED:
            folder = out or Path("results", status.id[:SHORT])
            refuse_used(folder)
            self._patiently(lambda: self._fetch(status.id, folder))
            print(f"Results: {folder}\nReport:  {folder / 'report.html'}")
        elif status.state == "finished":
            self._catch_up()
        if status.state != "finished":
            raise InputError(f"{status.id[:SHORT]} did not finish: {standing_of(status)}")

    def _fetch(self, proposal: str, out: Path) -> None:
        frames = self._caller.call(calls.encode_call(calls.Fetch(proposal)), STANDING.training)
        listing = calls.decode_reply(next(frames, b""), list[ResultFile])
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=".secure-fed-", dir=out.absolute().parent
        ) as scratch:
            (whole := Path(scratch, "results")).mkdir()
            for file in listing:
                (whole / file.name).parent.mkdir(parents=True, exist_ok=True)
                with (whole / file.name).open("wb") as written:
                    while written.tell() < file.size and (chunk := next(frames, b"")):
                        written.write(chunk)
                    if written.tell() != file.size:
                        raise InputError(f"{file.name!r} came with a wrong size; fetch it again")
            with suppress(FileNotFoundError):
                out.rmdir()
            whole.rename(out)

    @staticmethod
    def _patiently(call: Callable[[], _T]) -> _T:
        """Repeat a call until it gets through, since the coordinator may be restarting."""
        told = ""
        while True:
            try:
                return call()
            except LinkError as error:
                if str(error) != told:
                    log.warning("%s. Trying again.", told := str(error))
                time.sleep(_SECONDS_BETWEEN_TRIES)


def refuse_used(out: Path | None) -> None:
    """Refuse a folder for results that already holds something."""
    if out and not is_unused(out):
        raise InputError(f"{out} already exists, and is not empty; choose another --out")


def answer_in_words(answer: SiteAnswer) -> str:
    """Say what a site has answered."""
    if answer.verdict is None:
        return "not yet answered" + ", and its node is offline" * (not answer.is_online)
    return f"{answer.verdict}: {MEANINGS[answer.code]}" if answer.code else answer.verdict


def standing_of(status: StudyStatus) -> str:
    """Say in one line where a proposal stands."""
    text: str = status.state
    if status.state == "waiting":
        approved = [each.site for each in status.answers if each.verdict]
        awaited = [each.site for each in status.answers if not each.verdict]
        text += f" for {', '.join(awaited)}; approved by {', '.join(approved) or 'nobody yet'}"
    elif status.round:
        text += f", in round {status.round} of {status.rounds}"
    return printable(f"{text}: {status.note}" if status.note else text)


def as_lines(found: Sequence[StudyStatus], *, in_full: bool) -> Iterator[str]:
    """Yield lines on these proposals, with each site's answer if `in_full`."""
    if not found:
        yield "You have no proposals. To make one: secure-fed submit STUDY"
    for status in found:
        yield printable(f"{status.id[:SHORT]}  {status.title}")
        yield f"  {standing_of(status)}"
        width = max((len(each.site) for each in status.answers), default=0)
        for each in status.answers if in_full else ():
            yield printable(f"    {each.site:<{width}}  {answer_in_words(each)}")
