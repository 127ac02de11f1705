"""`secure-fed audit`: verify a run's logs, or one party's, and say what left. It needs no key."""

import hashlib
import json
from pathlib import Path
from typing import Any

from clients.gate import LEDGER_FILE
from clients.state import SiteState
from coordinator.metrics import METRICS_FILE
from coordinator.transcript import TRANSCRIPT_FILE
from protocols.chain import BrokenChainError
from protocols.identity import Card
from protocols.messages import COORDINATOR, Farewell, Finish, Message
from secure_fed.app.review.logs import Log, check_ledger, check_transcript, recompute_epsilon
from secure_fed.app.review.plan import warnings_for
from secure_fed.errors import InputError
from secure_fed.learning.model import MODEL_FILE
from secure_fed.schedule import steps_of
from secure_fed.study import roster
from secure_fed.study.binding import RUN_FILE, SIMULATION, Binding

FORMAT = 1


def audit(folder: Path) -> dict[str, Any]:
    """`ok` is false, and `problem` names the first broken entry, if anything fails to verify."""
    if not (folder / COORDINATOR).is_dir() and not any(
        (folder / n).exists() for n in (LEDGER_FILE, RUN_FILE)
    ):
        raise InputError(f"{folder} holds no log; give a run's folder, or one site's")
    try:
        return {"format": FORMAT, "ok": True, "problem": None} | _Audit(folder).run()
    except (ValueError, KeyError, TypeError, IndexError) as error:
        problem = str(error) if isinstance(error, InputError) else f"{folder} has a malformed entry"
        return {"format": FORMAT, "ok": False, "problem": problem}
    except BrokenChainError as error:
        return {"format": FORMAT, "ok": False, "problem": " ".join(str(error).splitlines())}


class _Audit:
    def __init__(self, folder: Path) -> None:
        self._folder, self._notes = folder, list[str]()
        self._transcript: Log | None = None

    def run(self) -> dict[str, Any]:
        folder = self._folder
        if (folder / COORDINATOR).is_dir():
            first = self._transcript = self._open(
                folder / COORDINATOR / TRANSCRIPT_FILE, COORDINATOR
            )
            check_transcript(first)
            ledgers = self._ledgers_beside(first)
            self._check_end(first)
        else:
            first = self._open(folder / LEDGER_FILE, None)
            ledgers = [first]
            self._notes.append("This is one site's ledger, not matched against the coordinator's.")
        for ledger in ledgers:
            check_ledger(ledger)
            self._check_tail(ledger)
            if self._transcript:
                self._match(ledger, self._transcript)
        return self._summary(first, ledgers)

    def _open(self, path: Path, owner: str | None) -> Log:
        if not path.is_file():
            raise BrokenChainError(f"{path} is missing")
        log = Log.read(path)
        expected, run_file = {"owner": owner or log.header.owner}, path.with_name(RUN_FILE)
        if self._transcript:
            expected |= {
                k: getattr(self._transcript.header, k) for k in ("run", "study", "public_keys")
            }
        elif run_file.exists():
            binding = Binding.read(run_file)
            expected |= {"run": binding.run or "", "study_digest": binding.study_digest}
            if binding.party != SIMULATION:
                expected["owner"] = binding.party
        for key, value in expected.items():
            if getattr(log.header, key) != value:
                raise BrokenChainError(f"{path}: the header is another party's or another run's")
        return log

    def _ledgers_beside(self, transcript: Log) -> list[Log]:
        sites = self._folder / "sites"
        if not sites.exists() and not transcript.header.run.startswith("simulated-"):
            self._notes.append(
                "No ledger is here. Copy each site's folder to sites/NAME to match them."
            )
            return []
        return [self._open(sites / name / LEDGER_FILE, name) for name in transcript.context.sites]

    def _check_end(self, transcript: Log) -> None:
        if transcript.entries and transcript.entries[-1].kind == "End":
            self._check_model(transcript.path, bytes.fromhex(transcript.entries[-1].sha256))
        elif (self._folder / METRICS_FILE).exists():
            raise transcript.broken(len(transcript.entries) + 1, "is cut off: the run has finished")
        else:
            self._notes.append("The run has not finished, so a cut-off tail might not show.")

    def _check_model(self, log: Path, digest: bytes) -> None:
        path = self._folder / MODEL_FILE
        if path.exists() and hashlib.sha256(path.read_bytes()).digest() != digest:
            raise BrokenChainError(f"{path} is not the model that {log} records")

    def _check_tail(self, ledger: Log) -> None:
        farewells = [n for n, entry in enumerate(ledger.entries, 1) if entry.kind == "Farewell"]
        for number in farewells:
            finish = ledger.evidence(number, COORDINATOR)
            if not isinstance(finish.body, Finish):
                raise ledger.broken(number, "keeps no head of the transcript")
            self._check_model(ledger.path, finish.payload)
            if self._transcript:
                self._transcript.check_head(finish.body.transcript, ledger.header.owner)
        if not farewells and not self._transcript:
            # Only the site's own state can show that the run was still going.
            if not 0 < SiteState(ledger.path.parent).position.round <= ledger.settings.rounds:
                raise ledger.broken(len(ledger.entries) + 1, "is cut off: there is no farewell")
            self._notes.append("The run has not finished here, so a cut-off tail might not show.")

    def _match(self, ledger: Log, transcript: Log) -> None:
        site = ledger.header.owner
        recorded = {(entry.sha256, entry.size) for entry in ledger.entries}
        heard = set()
        for number, entry in enumerate(transcript.entries, 1):
            if entry.sender != site or entry.kind == "Invalid":
                continue
            heard.add((entry.sha256, entry.size))
            if (entry.sha256, entry.size) not in recorded:
                what = f"is missing or cut off: the transcript's entry {number} came from {site}"
                raise ledger.broken(len(heard), what)
            if entry.kind == "Farewell":
                farewell: Message = transcript.evidence(number, site)
                if not isinstance(farewell.body, Farewell):
                    raise transcript.broken(number, "keeps no head of a ledger")
                ledger.check_head(farewell.body.ledger, COORDINATOR)
        if lost := len(recorded - heard):
            self._notes.append(
                f"{site} recorded {lost} messages that never arrived, as after a crash."
            )

    def _summary(self, first: Log, ledgers: list[Log]) -> dict[str, Any]:
        settings, transcript = first.settings, self._transcript
        simulated = first.header.run.startswith("simulated-")
        if simulated:
            self._notes.append(
                "This was a simulation: one process held all keys and a throwaway budget."
            )
        else:
            self._notes.append(
                "Compare the fingerprints with those that you confirmed at enrolment."
            )
        logs = {log.header.owner: log for log in ledgers}
        seen = dict.fromkeys(first.context.sites, transcript) if transcript else {}
        broadcast = [e for e in transcript.entries if e.kind == "Start"] if transcript else []
        names = {f["name"] for text in {e.fields for e in broadcast} for f in json.loads(text)}
        return {
            "run": first.header.run,
            "study_digest": first.header.study_digest,
            "method": settings.method,
            "backend": settings.aggregation.backend,
            "delta": settings.privacy.delta if settings.private else None,
            "entries": sum(
                len(log.entries) for log in [*ledgers, *([transcript] if transcript else [])]
            ),
            "sites": {
                site: _left(site, log, own=site in logs) for site, log in (seen | logs).items()
            },
            "about_the_target": sorted(n for n in names if "target" in n or n == "pseudo_labels"),
            "fingerprints": {}
            if simulated
            else {
                name: Card.from_pin(pin).fingerprint
                for name, pin in roster.pins(settings).items()
                if pin
            },
            "notes": self._notes,
            "warnings": list(warnings_for(settings)),
        }


def _left(site: str, log: Log, *, own: bool) -> dict[str, Any]:
    entries, uploads = [entry for entry in log.entries if entry.sender == site], []
    for number, step in enumerate(steps_of(log.settings)):
        sent = [e for e in entries if e.step == number and e.kind == "Receipt"]
        cohorts = [
            len(json.loads(e.cohort))
            for e in entries
            if e.step == number and e.kind == "Endorsement"
        ]
        grouped = any("group" in e.fields for e in sent if step.by_group)
        if sent:
            uploads.append(
                {
                    "step": step.name,
                    "meaning": step.meaning,
                    "times": len(sent),
                    "bytes": sum(entry.size for entry in sent),
                    "protection": sorted({entry.protection for entry in sent}),
                    "smallest_cohort": min(cohorts, default=None) if own else None,
                    "in_groups": grouped,
                }
            )
    return {
        "messages": len(entries),
        "bytes": sum(entry.size for entry in entries),
        "refusals": sum(entry.kind == "Refusal" for entry in entries),
        "first": entries[0].time if entries else None,
        "last": entries[-1].time if entries else None,
        "uploads": uploads,
        "epsilon": recompute_epsilon(log) if own else None,
    }


def as_text(result: dict[str, Any]) -> str:
    lines = [
        f"Verified: all {result['entries']:,} entries are chained and signed, and match the plan.",
        f"Run {result['run']}, {result['method']}, study {result['study_digest']}",
    ]
    if result["backend"] == "plain":
        lines.append("NO PROTECTION: the back end was plain, so the coordinator saw each upload.")
    for site, left in result["sites"].items():
        lines += [
            "",
            f"{site} sent {left['messages']:,} messages, {left['bytes']:,} bytes. Its uploads:",
        ]
        for upload in left["uploads"]:
            cohort = upload["smallest_cohort"]
            summed = f", in sums of {cohort} or more sites" if cohort else ""
            summed += ", split into groups that can be two" if upload["in_groups"] else ""
            protection = "/".join(upload["protection"])
            lines.append(f"  {upload['times']} × {upload['meaning']}: {protection}{summed}")
        if left["epsilon"] is not None:
            lines.append(f"  Its ledger gives ε = {left['epsilon']:.3g}, δ = {result['delta']:g}")
    if result["about_the_target"]:
        lines += [
            "",
            f"Of the target, the coordinator sent: {', '.join(result['about_the_target'])}",
        ]
    lines += ["", *(f"{print_}  {name}" for name, print_ in result["fingerprints"].items())]
    return "\n".join(lines + [f"Note: {note}" for note in result["notes"] + result["warnings"]])
