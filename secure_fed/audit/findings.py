"""Gather what an audit establishes, and turn it into the audit's result."""

import re
from dataclasses import dataclass, field

from secure_fed.audit.conformance import recompute_epsilon
from secure_fed.audit.logs import Log
from secure_fed.audit.result import AttestedModel, PassedAudit, SiteChecks, SiteTraffic, StepUploads
from secure_fed.audit.signers import Signers
from secure_fed.plan.checks_in_words import what_is_checked, what_is_not_checked
from secure_fed.plan.early_end import is_signed
from secure_fed.protocols.errors import Code
from secure_fed.protocols.messages import (
    COORDINATOR,
    Endorsement,
    Position,
    Receipt,
    Refusal,
    Start,
)


@dataclass
class Findings:
    """What the checks have shown so far. `first` is the transcript, or else the only ledger."""

    first: Log
    signers: Signers
    against_own_copy: bool
    ledgers: list[Log] = field(default_factory=list)
    verified: set[str] = field(default_factory=set)  # Parties whose signature was checked.
    finished: bool = False
    ended_early: bool = False
    model: bytes | None = None  # The final model's SHA-256.
    model_signers: set[str] = field(default_factory=set)
    model_files: list[str] = field(default_factory=list)  # The files that have that SHA-256.
    notes: list[str] = field(default_factory=list)

    def result(self) -> PassedAudit:
        """Return the result, once every check has passed."""
        first, plan, simulated = self.first, self.first.plan, self.signers.simulated
        logs = {log.header.owner: log for log in (first, *self.ledgers)}
        sites = first.context.sites if COORDINATOR in logs else logs
        starts = (e for e in first.entries if e.is_a(Start) and e.sender == COORDINATOR)
        names = {name for entry in starts for name, _ in entry.shapes}
        verified = self.verified | self.model_signers
        prints = {n: p for n, p in self.signers.fingerprints.items() if n in verified}
        entries = sum(len(log.entries) for log in logs.values())
        signers = sorted(self.model_signers)
        return PassedAudit(
            verdict=self._verdict(entries),
            simulated=simulated,
            complete=not (self.first.unproven or self._is_unsigned),
            finished=self.finished,
            ended_early=self.ended_early,
            against_own_study=self.against_own_copy,
            # The log's author chose this name, so it must not pose as a fingerprint or a verdict.
            run=re.sub(r"[^a-z0-9-]", "?", first.header.run[:64]),
            study_digest=first.header.study_digest,
            method=plan.method,
            backend=plan.aggregation.backend,
            protected=plan.backend().protects,
            delta=plan.privacy.delta if plan.private else None,
            unit=plan.unit,
            noise=plan.privacy.noise if plan.private else None,
            entries=entries,
            sites={site: _traffic(site, logs.get(site, first)) for site in sites},
            about_the_target=sorted(
                name
                for name, declared in plan.fields.items()
                if declared.from_target and name in names
            )
            + ["the adapted head"] * (plan.adapts and not plan.keeps_own_model and self.finished),
            checked=what_is_checked(plan),
            not_checked=what_is_not_checked(plan),
            fingerprints={} if simulated else prints,
            throwaway_keys=prints if simulated else {},
            signed_nothing=[n for n in self.signers.fingerprints if n not in verified],
            model=None
            if self.model is None
            else AttestedModel(self.model.hex(), signers, self.model_files),
            notes=self.notes + self._limits(),
            warnings=list(plan.warnings()),
        )

    @property
    def _is_unsigned(self) -> bool:
        return self.ended_early and not is_signed(self.first.plan, self.model_signers)

    def _verdict(self, entries: int) -> tuple[str, str]:
        """Return the verdict's heading, and the sentences that follow it."""
        whole = f"{entries:,} entries are chained and signed, and match the plan."
        gaps = list(dict.fromkeys(s for log in (self.first, *self.ledgers) for s in log.unproven))
        if self._is_unsigned:
            gaps.append("The last model is unsigned, so other parties may have been given another.")
        heading = "Partly checked" if gaps else "Verified"
        if self.signers.simulated:
            heading = "Simulation"
            text = (
                "its keys belong to no enrolled party, so it is no evidence of a deployed run. "
                f"Its {whole}"
            )
        elif self.against_own_copy:
            text = f"all {whole} The study and the cards are those of your copy."
        else:
            text = (
                f"all {whole} The cards come from the log itself, and anyone can make cards: "
                "compare the fingerprints with those confirmed at enrolment, or add --study."
            )
        if self.ended_early:
            heading += ", ended early"
        if not self.finished:
            heading += ", unfinished" if self.signers.simulated else " so far"
            gaps.append("The run has not finished here, so a cut-off tail might not show.")
        return heading, " ".join([text, *gaps])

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


def _traffic(site: str, log: Log) -> SiteTraffic:
    entries, uploads = [entry for entry in log.entries if entry.sender == site], []
    own = log.header.owner == site
    # When every site is needed, an upload can open only with the sites that it was masked with.
    kind = Receipt if log.plan.aggregation.threshold == len(log.plan.sites) else Endorsement
    for number, step in enumerate(log.plan.steps):
        sent = [e for e in entries if e.step == number and e.is_a(Receipt)]
        cohorts = [len(e.members) for e in entries if e.step == number and e.is_a(kind)]
        grouped = any(s.name in dict(e.shapes) for e in sent for s in step.group_sums)
        if sent:
            uploads.append(
                StepUploads(
                    step=step.name,
                    meaning=step.meaning,
                    times=len({entry.position.first for entry in sent}),
                    bytes=sum(entry.size for entry in sent),
                    protection=sorted({entry.protection for entry in sent}),
                    smallest_cohort=min(cohorts, default=None) if own else None,
                    in_groups=grouped,
                )
            )
    epsilon, alone = recompute_epsilon(log) if own else (None, None)
    return SiteTraffic(
        messages=len(entries),
        bytes=sum(entry.size for entry in entries),
        refusals=sum(entry.is_a(Refusal) for entry in entries),
        first=str(entries[0].time) if entries else None,
        last=str(entries[-1].time) if entries else None,
        uploads=uploads,
        epsilon=epsilon,
        epsilon_if_all_collude=alone,
        checks=_checks(log) if own and log.plan.checks_totals else None,
    )


def _checks(ledger: Log) -> SiteChecks:
    records = {e.position.first: record for e in ledger.entries if (record := e.checked)}
    end = Position(ledger.plan.rounds + 1, 0)
    steps = dict.fromkeys(step for record in records.values() for step in record.target_steps)
    return SiteChecks(
        totals=len({record.sums for record in records.values()} - {0}),
        broadcasts=sum(record.replayed for at, record in records.items() if at != end),
        final_model=end in records and records[end].replayed,
        refused_totals=sum(entry.refusal == Code.BAD_TOTAL for entry in ledger.entries),
        target_steps=list(steps),
    )
