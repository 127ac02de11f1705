"""Verify the logs of a run, or of one party, against each other and against the plan."""

import json
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from secure_fed.audit.conformance import check_ledger, check_transcript
from secure_fed.audit.findings import Findings
from secure_fed.audit.logs import MALFORMED, Log, entries_under
from secure_fed.audit.result import AuditResult, PassedAudit
from secure_fed.audit.signers import identify
from secure_fed.audit.unfinished import (
    IF_STOPPED,
    check_coordinator_was_going,
    check_site_was_going,
)
from secure_fed.clients.run_store import LEDGER_FILE
from secure_fed.coordinator.metrics import METRICS_FILE
from secure_fed.coordinator.transcript import EARLY_END, TRANSCRIPT_FILE
from secure_fed.errors import InputError
from secure_fed.ledger.chain import BrokenChainError
from secure_fed.meter import Advance, meter
from secure_fed.protocols.errors import ViolationError
from secure_fed.protocols.history import check_model_proof
from secure_fed.protocols.messages import (
    COORDINATOR,
    Finish,
    LedgerHead,
    ModelSignature,
    Refusal,
    Signed,
)
from secure_fed.storage import MODEL_FILE, SIGNED_MODEL_FILE, sha256_of
from secure_fed.study.binding import RUN_FILE, SIMULATION, Binding
from secure_fed.study.study import Study
from secure_fed.text import printable

# These two kinds of entry are no messages: the end of the run, and an unreadable answer.
_END, _INVALID = "End", "Invalid"


def audit(
    folder: Path, *, study: Study | None = None, plugins: Collection[str] = ()
) -> AuditResult:
    """Verify the logs in a run's folder, or in one site's. This needs no private key.

    `study` is the reviewer's own copy of the study, and `plugins` are the entry points that a log
    may load. The result is a `PassedAudit` if everything verifies. Raises `InputError` if the
    folder holds no log.
    """
    if not any((folder / n).exists() for n in (COORDINATOR, "sites", LEDGER_FILE, RUN_FILE)):
        raise InputError(f"{folder} holds no log; give a run's folder, or one site's")
    try:
        with meter("Verifying", "entries", lambda: entries_under(folder)) as advance:
            return _Audit(folder, study, plugins, advance).run()
    except (BrokenChainError, InputError) as error:
        problem = str(error)
    except MALFORMED:
        problem = f"{folder} has a malformed entry"
    return AuditResult(ok=False, problem=printable(problem))


class _Audit:
    def __init__(
        self, folder: Path, study: Study | None, plugins: Collection[str], advance: Advance
    ) -> None:
        self._folder, self._plugins, self._advance = folder, plugins, advance
        joint = (folder / COORDINATOR).is_dir() or (folder / "sites").is_dir()
        if joint and (folder / LEDGER_FILE).exists():
            raise BrokenChainError(
                f"{folder} holds a site's ledger and a run's folders; move the site's files to "
                "sites/NAME"
            )
        path = folder / COORDINATOR / TRANSCRIPT_FILE if joint else folder / LEDGER_FILE
        first = self._first = Log.read(path, plugins, advance)
        if (first.header.owner == COORDINATOR) != joint:
            raise _misplaced(first)
        self._transcript = first if joint else None
        signers = identify(first, study)
        self._found = Findings(first, signers, against_own_copy=study is not None)
        self._check_binding(first)

    def run(self) -> PassedAudit:
        found, transcript = self._found, self._transcript
        if transcript:
            check_transcript(transcript)
            found.ledgers = self._ledgers_beside(transcript)
            self._check_end(transcript)
        else:
            found.ledgers = [self._first]
            found.notes.append("This is one site's ledger, not matched against the coordinator's.")
        for ledger in found.ledgers:
            check_ledger(ledger)
            found.verified.add(ledger.header.owner)
            if transcript:
                self._match(ledger, transcript)
            self._check_tail(ledger)
        return found.result()

    def _check_binding(self, log: Log) -> None:
        """Check that `run.json` agrees with the log. It is unsigned, so it proves nothing more."""
        if not (path := log.path.with_name(RUN_FILE)).exists():
            return
        binding, header = Binding.read(path), log.header
        simulated = self._found.signers.simulated and header.owner == COORDINATOR
        expected = SIMULATION if simulated else header.owner, header.run, header.study_digest
        if (binding.party, binding.run, binding.study_digest) != expected:
            raise _misplaced(log)
        if binding.study != json.loads(header.study):
            raise BrokenChainError(f"{path} does not hold the study that {log.path} records")

    def _ledgers_beside(self, transcript: Log) -> list[Log]:
        sites, ledgers = self._folder / "sites", []
        if not sites.exists() and not self._found.signers.simulated:
            self._found.notes.append(
                "No ledger is here. Copy each site's folder to sites/NAME to match them."
            )
            return []
        for name in transcript.context.sites:
            ledger = Log.read(sites / name / LEDGER_FILE, self._plugins, self._advance)
            if ledger.header.owner != name or ledger.context != transcript.context:
                raise _misplaced(ledger)
            self._check_binding(ledger)
            ledgers.append(ledger)
        for path in sorted(sites.glob(f"*/{LEDGER_FILE}")):
            if not any(path.parent.samefile(ledger.path.parent) for ledger in ledgers):
                raise BrokenChainError(f"{path.parent} is not the folder of a site of this study")
        return ledgers

    def _check_end(self, transcript: Log) -> None:
        found, entries, has_own = self._found, transcript.entries, transcript.plan.keeps_own_model
        model = self._folder / (SIGNED_MODEL_FILE if has_own else MODEL_FILE)
        found.verified.add(COORDINATOR)
        for number, entry in enumerate(entries, 1):
            if entry.kind == _END:
                digest, is_early = bytes.fromhex(entry.sha256), (EARLY_END, ()) in entry.shapes
                signatures = _signatures_on(digest, transcript, number)
                self._accept_model(transcript, number, digest, signatures, is_early)
            elif entry.is_a(LedgerHead):
                self._ledger_head(transcript, number)
        if entries and entries[-1].kind == _END:
            found.finished = True
            self._check_model_file(transcript, model, required=True)
            if has_own:
                self._check_own_model(transcript, entries[-1].evidence)
        elif (self._folder / METRICS_FILE).exists():
            raise transcript.broken(len(entries) + 1, "is cut off: the run has finished")
        elif os.path.lexists(model):
            raise _cut_before_the_model(transcript, model)
        else:
            check_coordinator_was_going(transcript)

    def _check_own_model(self, transcript: Log, digest: str) -> None:
        path = self._folder / MODEL_FILE
        if digest and not (path.is_file() and sha256_of(path) == digest):
            raise BrokenChainError(f"{path} is not the model that {transcript.path} records")
        self._found.notes.append(
            f"The coordinator wrote its {MODEL_FILE} after the sites had signed, so "
            f"{'only its own' if digest else 'no'} log vouches for that file."
        )

    def _ledger_head(self, transcript: Log, number: int) -> LedgerHead:
        site = transcript.entries[number - 1].sender
        head = transcript.evidence(number, site).body
        if not isinstance(head, LedgerHead):
            raise transcript.broken(number, "keeps no head of a ledger")
        self._found.verified.add(site)
        return head

    def _check_tail(self, ledger: Log) -> None:
        found, site = self._found, ledger.header.owner
        model = ledger.path.with_name(MODEL_FILE)
        endings = [n for n, entry in enumerate(ledger.entries, 1) if entry.is_a(LedgerHead)]
        for number in endings:
            finish = ledger.evidence(number, COORDINATOR)
            if not isinstance(finish.body, Finish) or finish.recipient != site:
                raise ledger.broken(number, "keeps no head of the transcript")
            signatures, is_early = finish.body.signatures, finish.body.early is not None
            found.verified.add(COORDINATOR)
            self._accept_model(ledger, number, finish.payload, signatures, is_early)
            if self._transcript:
                self._transcript.check_head(finish.body.transcript, site)
        if endings:
            found.finished |= not self._transcript
            # A simulation's sites keep no copy, and a ledger can be handed over by itself.
            required = bool(self._transcript) and not found.signers.simulated
            self._check_model_file(ledger, model, required=required)
        elif os.path.lexists(model):
            raise _cut_before_the_model(ledger, model)
        elif ledger.entries and (last := ledger.entries[-1]).is_withdrawal:
            found.notes.append(f"{site} withdrew at {last.time}, in round {last.round}.")
        else:
            check_site_was_going(ledger, alone=not self._transcript)
            if found.finished:
                found.notes.append(
                    f"{site} never took the final model, so its ledger is proved whole only up to "
                    "the last message that the coordinator heard."
                )

    def _accept_model(
        self, log: Log, number: int, digest: bytes, signatures: Sequence[Signed], is_early: bool
    ) -> None:
        """Check that an entry names the one final model, and that enough sites signed it."""
        found, quorum = self._found, 0 if is_early else log.plan.aggregation.threshold
        if found.model not in (None, digest):
            raise log.broken(number, "records a second final model")
        found.model = digest
        found.ended_early |= is_early
        try:
            if signatures or log.needs_quorum:
                found.model_signers.update(
                    check_model_proof(log.context, digest, signatures, quorum)
                )
        except ViolationError as error:
            raise log.broken(number, f"records a model that no quorum signed ({error})") from None

    def _check_model_file(self, log: Log, path: Path, *, required: bool) -> None:
        if not os.path.lexists(path) and not required:
            return
        if not path.is_file():
            raise BrokenChainError(f"{path} is missing, though {log.path} records that model")
        if bytes.fromhex(sha256_of(path)) != self._found.model:
            raise BrokenChainError(f"{path} is not the model that {log.path} records")
        self._found.model_files.append(str(path.relative_to(self._folder)))

    def _match(self, ledger: Log, transcript: Log) -> None:
        """Compare a site's ledger with the transcript, to detect a change or a cut in either.

        Each side writes an entry before it sends a message, so whatever one side has received must
        be in the log of the other.
        """
        site = ledger.header.owner
        recorded = {(entry.sha256, entry.size): entry for entry in ledger.entries}
        heard, asked = set(), set()
        for number, entry in enumerate(transcript.entries, 1):
            if entry.recipient == site:
                asked.add(entry.position)
            if entry.sender != site or entry.kind == _INVALID:
                continue
            heard.add((entry.sha256, entry.size))
            if not (own := recorded.get((entry.sha256, entry.size))):
                what = f"is missing or cut off: the transcript's entry {number} came from {site}"
                raise ledger.broken(len(heard), what)
            if (own.kind, own.position) != (entry.kind, entry.position):
                raise transcript.broken(number, f"is not the message that {ledger.path} records")
            if entry.is_a(LedgerHead):
                ledger.check_head(self._ledger_head(transcript, number).ledger, COORDINATOR)
        for number, entry in enumerate(ledger.entries, 1):
            if not entry.is_a(Refusal) and entry.position not in asked:
                what = f"is cut off: entry {number} of {ledger.path} answers a request not in it"
                raise transcript.broken(len(transcript.entries) + 1, what)
        if lost := len(recorded.keys() - heard):
            self._found.notes.append(
                f"{site} recorded {lost} messages that never arrived, as after a crash."
            )


def _signatures_on(model: bytes, transcript: Log, end: int) -> list[Signed]:
    """Return the signatures on this model up to entry `end`. A faulty site may sign another."""
    return [
        transcript.envelope(number)
        for number, entry in enumerate(transcript.entries[:end], 1)
        if entry.is_a(ModelSignature)
        and transcript.evidence(number, entry.sender).body == ModelSignature(model)
    ]


def _misplaced(log: Log) -> BrokenChainError:
    return BrokenChainError(f"{log.path}: the header is another party's or another run's")


def _cut_before_the_model(log: Log, model: Path) -> BrokenChainError:
    what = f"is cut off: no entry vouches for {model}; {IF_STOPPED}"
    return log.broken(len(log.entries) + 1, what)
