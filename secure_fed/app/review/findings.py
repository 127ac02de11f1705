"""What an audit that passed has established, as data and as text."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from secure_fed.app.review.conformance import recompute_epsilon
from secure_fed.app.review.logs import Log
from secure_fed.app.review.signers import Signers
from secure_fed.plan.early_end import is_signed
from secure_fed.protocols.messages import COORDINATOR


@dataclass
class Findings:
    """Filled in as checks pass. `first` is the transcript or, without one, the only ledger."""

    first: Log
    signers: Signers
    against_own_copy: bool
    ledgers: list[Log] = field(default_factory=list)
    verified: set[str] = field(default_factory=set)  # the parties of whom a signature was checked
    finished: bool = False
    ended_early: bool = False
    model: bytes | None = None  # the final model's SHA-256
    model_signers: set[str] = field(default_factory=set)
    model_files: list[str] = field(default_factory=list)  # those that were found to have it
    notes: list[str] = field(default_factory=list)

    def summary(self) -> dict[str, Any]:
        """The keys of `audit --json`."""
        first, plan, simulated = self.first, self.first.plan, self.signers.simulated
        logs = {log.header.owner: log for log in (first, *self.ledgers)}
        sites = first.context.sites if COORDINATOR in logs else logs
        broadcast = {
            e.fields for e in first.entries if (e.kind, e.sender) == ("Start", COORDINATOR)
        }
        names = {f["name"] for text in broadcast for f in json.loads(text)}
        verified = self.verified | self.model_signers
        prints = {n: p for n, p in self.signers.fingerprints.items() if n in verified}
        entries = sum(len(log.entries) for log in logs.values())
        return {
            "verdict": self._verdict(entries),
            "simulated": simulated,
            "complete": not (self.first.unproven or self._is_unsigned),
            "finished": self.finished,
            "ended_early": self.ended_early,
            "against_own_study": self.against_own_copy,
            # The log's author chose it, and it must not pose as a fingerprint or a verdict.
            "run": re.sub(r"[^a-z0-9-]", "?", first.header.run[:64]),
            "study_digest": first.header.study_digest,
            "method": plan.method,
            "backend": plan.aggregation.backend,
            "protected": plan.backend().protects,
            "delta": plan.privacy.delta if plan.private else None,
            "unit": plan.unit,
            "noise": plan.privacy.noise if plan.private else None,
            "entries": entries,
            "sites": {site: _left(site, logs.get(site, first)) for site in sites},
            "about_the_target": sorted(
                name
                for name, declared in plan.fields.items()
                if declared.from_target and name in names
            )
            + ["the adapted head"] * (plan.adapts and not plan.private_target and self.finished),
            "fingerprints": {} if simulated else prints,
            "throwaway_keys": prints if simulated else {},
            "signed_nothing": [n for n in self.signers.fingerprints if n not in verified],
            "model": self._model(),
            "notes": self.notes + self._limits(),
            "warnings": list(plan.warnings()),
        }

    @property
    def _is_unsigned(self) -> bool:
        return self.ended_early and not is_signed(self.first.plan, self.model_signers)

    def _model(self) -> dict[str, Any] | None:
        if self.model is None:
            return None
        signers = sorted(self.model_signers)
        return {"sha256": self.model.hex(), "signed_by": signers, "files": self.model_files}

    def _verdict(self, entries: int) -> list[str]:
        """A heading, and the sentences that follow it."""
        whole = f"{entries:,} entries are chained and signed, and match the plan."
        if self.signers.simulated:
            verdict = [
                "Simulation",
                f"its keys belong to no enrolled party, so it is no evidence of a deployed run. "
                f"Its {whole}",
            ]
        elif self.against_own_copy:
            verdict = ["Verified", f"all {whole} The study and the cards are those of your copy."]
        else:
            verdict = [
                "Verified",
                f"all {whole} The cards come from the log itself, and anyone can make cards: "
                "compare the fingerprints with those confirmed at enrolment, or add --study.",
            ]
        if unproven := dict.fromkeys(
            s for log in (self.first, *self.ledgers) for s in log.unproven
        ):
            verdict[0] = verdict[0] if self.signers.simulated else "Partly checked"
            verdict[1] = " ".join([verdict[1], *unproven])
        if self._is_unsigned:
            verdict[0] = verdict[0] if self.signers.simulated else "Partly checked"
            verdict[1] += (
                " The last model is unsigned, so other parties may have been given another."
            )
        if self.ended_early:
            verdict[0] += ", ended early"
        if not self.finished:
            verdict[0] += ", unfinished" if self.signers.simulated else " so far"
            verdict[1] += " The run has not finished here, so a cut-off tail might not show."
        return verdict

    def _limits(self) -> list[str]:
        notes = []
        if self.signers.simulated:
            notes.append("This was a simulation: one process held all keys and a throwaway budget.")
        if self.first.has_stand_in:
            notes.append(
                "The study's network is its authors' own code, which was not loaded. Its tensors "
                "are the same in each upload, but their shapes are the plan's word. If it is an "
                "entry point that you have installed and trust, add --plugin NAME."
            )
        return notes


def _left(site: str, log: Log) -> dict[str, Any]:
    entries, uploads = [entry for entry in log.entries if entry.sender == site], []
    own = log.header.owner == site
    # If all are needed, an upload opens in no other sum than that of the sites it was masked with.
    kind = "Receipt" if log.plan.aggregation.threshold == len(log.plan.sites) else "Endorsement"
    for number, step in enumerate(log.plan.steps):
        sent = [e for e in entries if e.step == number and e.kind == "Receipt"]
        cohorts = [len(e.members) for e in entries if (e.step, e.kind) == (number, kind)]
        grouped = any(s.name in dict(e.shapes) for e in sent for s in step.group_sums)
        if sent:
            uploads.append(
                {
                    "step": step.name,
                    "meaning": step.meaning,
                    "times": len({entry.position.first for entry in sent}),
                    "bytes": sum(entry.size for entry in sent),
                    "protection": sorted({entry.protection for entry in sent}),
                    "smallest_cohort": min(cohorts, default=None) if own else None,
                    "in_groups": grouped,
                }
            )
    epsilon, alone = recompute_epsilon(log) if own else (None, None)
    return {
        "messages": len(entries),
        "bytes": sum(entry.size for entry in entries),
        "refusals": sum(entry.kind == "Refusal" for entry in entries),
        "first": str(entries[0].time) if entries else None,
        "last": str(entries[-1].time) if entries else None,
        "uploads": uploads,
        "epsilon": epsilon,
        "epsilon_if_all_collude": alone,
    }


def printable(text: str) -> str:
    """One line, with nothing that a terminal would act on."""
    return "".join(character if character.isprintable() else " " for character in text)


def as_text(result: dict[str, Any]) -> str:
    """An audit that passed, for a terminal. A log's own text cannot begin a line, or erase one."""
    lines = [
        ": ".join(result["verdict"]),
        f"Run {result['run']}, {result['method']}, study {result['study_digest']}",
    ]
    if not result["protected"]:
        lines.append(
            f"NO PROTECTION: with {result['backend']} sums, the coordinator saw each upload."
        )
    for site, left in result["sites"].items():
        lines += [
            "",
            f"{site} sent {left['messages']:,} messages, {left['bytes']:,} bytes. Its uploads:",
        ]
        for upload in left["uploads"]:
            cohort = upload["smallest_cohort"]
            summed = f", in sums of {cohort} or more sites" if cohort else ""
            summed += ", split into two groups" if upload["in_groups"] else ""
            protection = "/".join(upload["protection"])
            lines.append(f"  {upload['times']} × {upload['meaning']}: {protection}{summed}")
        if left["epsilon"] is not None:
            lines.append(
                f"  Its ledger gives ε = {left['epsilon']:.3g}, δ = {result['delta']:g}, "
                f"for each {result['unit']}"
            )
            if result["noise"] == "shared":
                alone = left["epsilon_if_all_collude"]
                lines.append(f"  If all other sites collude, its own noise gives ε = {alone:.3g}")
    if result["about_the_target"]:
        lines += [
            "",
            f"Of the target, the coordinator sent: {', '.join(result['about_the_target'])}",
        ]
    if model := result["model"]:
        lines += [
            "",
            f"Final model: SHA-256 {model['sha256']}",
            f"  Sites that signed it: {', '.join(model['signed_by']) or 'none'}",
            f"  Files that match it: {', '.join(model['files']) or 'none is here'}",
        ]
    whose = "throwaway keys, of no enrolled party" if result["simulated"] else "cards"
    prints = result["fingerprints"] | result["throwaway_keys"]
    lines += ["", f"Signatures were verified against these {whose}:"]
    lines += [f"  {print_}  {name}" for name, print_ in prints.items()]
    if result["signed_nothing"]:
        lines.append(f"  No signature was verified from: {', '.join(result['signed_nothing'])}")
    lines += ["", *(f"Note: {note}" for note in result["notes"] + result["warnings"])]
    return "\n".join(map(printable, lines))
