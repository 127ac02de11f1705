"""List all that will leave each party, for `secure-fed plan`. This reads no data."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from secure_fed.clients.gate import sendable
from secure_fed.coordinator.metrics import SitePrivacy
from secure_fed.plan.checks_in_words import what_is_checked, what_is_not_checked
from secure_fed.plan.grid import updates_of
from secure_fed.plan.plan import Plan
from secure_fed.plan.results import Section
from secure_fed.plan.steps import Step
from secure_fed.privacy.preflight import privacy_plan, warnings_with_noise
from secure_fed.protocols.messages import COORDINATOR, Receipt
from secure_fed.protocols.pods import smallest_pod
from secure_fed.reports.document import Bullets, as_lines
from secure_fed.reports.risks import RISKS
from secure_fed.reports.widths import widths_section
from secure_fed.reports.wording import columns_used, description_of, frozen_part_of, start_of

if TYPE_CHECKING:
    from secure_fed.analyses.forecast import ExpectedWidth

FORMAT = 1


class SiteField(Struct, frozen=True):
    """One tensor that each site uploads."""

    step: str
    name: str
    shape: Sequence[int]
    bytes: int
    bound: float
    recipient: str
    protection: str
    smallest_cohort: int
    epsilon_share: float | None  # This is the share of the step as a whole.
    times: int


class SiteMessage(Struct, frozen=True):
    """One kind of message that a site sends beside its uploads."""

    kind: str
    id: str
    name: str
    protection: str
    recipient: str


class CoordinatorField(Struct, frozen=True):
    """One tensor that the coordinator broadcasts."""

    name: str
    shape: Sequence[int]
    bytes: int
    recipient: str
    protection: str
    meaning: str


class PlanSummary(Struct, frozen=True):
    """All that will leave each party. The attributes are the keys of `plan --json`."""

    format: int
    study_digest: str
    method: str
    rounds: int
    description: list[str]
    terms: Sequence[str] | None
    columns: list[str]
    unit: str
    noise: str | None
    sites: dict[str, SitePrivacy | None]
    site_fields: list[SiteField]
    site_messages: list[SiteMessage]
    coordinator_fields: list[CoordinatorField]
    coordinator_learns: list[str]
    replayed: bool
    checked: list[str]
    not_checked: list[str]
    start_model: dict[str, Any] | None
    start_model_in_words: list[str]
    warnings: list[str]
    not_promised: list[str]
    analyses: list[str]
    interval_widths: Sequence["ExpectedWidth"]


def make_plan(plan: Plan, widths: Sequence["ExpectedWidth"] = ()) -> PlanSummary:
    """Summarise what the plan sends, to whom, with what protection and at what ε."""
    steps = plan.steps
    plans = {site: privacy_plan(plan, site) for site in plan.sites}
    first = next(iter(plans.values()))
    shares = {
        step.name: sum(r.share for r in first.releases if r.step == step.name) if first else None
        for step in steps
    }
    return PlanSummary(
        format=FORMAT,
        study_digest=plan.digest.hex(),
        method=plan.method,
        rounds=plan.rounds,
        description=[*description_of(plan), *frozen_part_of(plan)],
        terms=plan.formula.names if plan.formula else None,
        columns=[*columns_used(plan), *filter(None, [plan.data.text])],
        unit=plan.unit,
        noise=plan.privacy.noise if plan.private else None,
        sites={site: SitePrivacy(**own.summary()) if own else None for site, own in plans.items()},
        site_fields=[f for step in steps for f in _fields(plan, step, shares[step.name])],
        site_messages=list(_messages(plan)),
        coordinator_fields=[
            CoordinatorField(f.name, f.shape, f.nbytes, "each site", "none but TLS", f.meaning)
            for f in plan.fields.values()
        ],
        coordinator_learns=list(_learnt(plan)),
        replayed=plan.is_replayed,
        checked=what_is_checked(plan),
        not_checked=what_is_not_checked(plan),
        start_model=plan.model.start.model_dump() if plan.model.start else None,
        start_model_in_words=list(start_of(plan)),
        warnings=list(warnings_with_noise(plan)),
        not_promised=[risk.brief for risk in RISKS if risk.brief],
        analyses=[member.name for member in plan.members],
        interval_widths=widths,
    )


def _fields(plan: Plan, step: Step, share: float | None) -> Iterator[SiteField]:
    halved, fewest = updates_of(step, plan.aggregation.bits), plan.aggregation.threshold
    backend = plan.backend(step, in_groups=bool(step.group_sums))
    if step.group_sums:
        fewest = smallest_pod(list(plan.sites))
    for segment in step.group_sums or step.sums:
        is_halved = segment in halved and backend.is_modular  # A ciphertext does not shrink.
        yield SiteField(
            step=step.name,
            name=segment.name,
            shape=list(segment.shape),
            bytes=math.ceil(segment.uploaded * backend.upload_bytes / (1 + is_halved)),
            bound=segment.bound,
            recipient=COORDINATOR,
            protection=backend.name,
            smallest_cohort=fewest if backend.protects else 1,
            epsilon_share=share,
            times=plan.rounds if step.rounds is None else len(step.rounds),
        )


def _messages(plan: Plan) -> Iterator[SiteMessage]:
    for kind, (identifier, protection, words, _) in dict.fromkeys(sendable(plan)):
        if kind is not Receipt:
            to = "peers, by way of the coordinator" if protection == "sealed" else COORDINATOR
            yield SiteMessage(kind.kind(), identifier, words, protection, to)


def _learnt(plan: Plan) -> Iterator[str]:
    whose = "The sum of" if plan.backend().protects else "Each site's own"
    noised = ", noised" if plan.private else ""
    for step in plan.steps:
        yield f"{whose} {step.meaning}{noised}."
    yield "Who takes part in each sum and when, and each site's declared rows."


def as_text(made: PlanSummary) -> str:
    """Return the summary as text for a terminal."""

    def section(title: str, lines: list[str]) -> list[str]:
        return ["", *as_lines([Section(title), Bullets(lines)])]

    def shape(field: SiteField | CoordinatorField) -> str:
        return "×".join(map(str, field.shape)) or "1"

    width = max(10, *(len(f.step) for f in made.site_fields)) + 1
    listed = [f.name for f in made.site_fields] + [f.name for f in made.coordinator_fields]
    names = max(31, *map(len, listed)) + 1
    lines = [
        f"{made.method}, {made.rounds} rounds, study {made.study_digest}",
        *(section("What it computes", made.description) if made.description else ()),
        *section("Warnings for this study", made.warnings),
        "",
        f"What leaves each site ({', '.join(made.sites)}) for the coordinator",
        f"  {'step':<{width}}{'field':<{names}}{'shape':<12}{'bytes':>10}  "
        "protection  cohort  times  share of ε",
    ]
    for f in made.site_fields:
        share = "no DP" if f.epsilon_share is None else f"{f.epsilon_share:.0%} (step)"
        lines.append(
            f"  {f.step:<{width}}{f.name:<{names}}{shape(f):<12}{f.bytes:>10,}  "
            f"{f.protection:<12}"
            f"{f.smallest_cohort:>3}+ {f.times:>8}  {share}"
        )
    messages = [f"{m.name} ({m.protection}), to {m.recipient}" for m in made.site_messages]
    lines += section("With them go these messages, which hold no site's data", messages)
    lines += ["", "What leaves the coordinator for each site, protected only by TLS"]
    lines += [
        f"  {f.name:<{names}}{shape(f):<16}{f.bytes:>12,}  {f.meaning}"
        for f in made.coordinator_fields
    ]
    spent = [
        f"{site}: ε = {own.epsilon:.3g}, δ = {own.delta:g}"
        + (
            f"; ε = {own.epsilon_if_all_collude:.3g} if all other sites collude"
            if made.noise == "shared"
            else ""
        )
        for site, own in made.sites.items()
        if own
    ]
    if spent:
        lines += section(f"What the whole run costs, for each {made.unit}", spent)
    if made.interval_widths:
        lines += ["", *as_lines(widths_section(made.interval_widths))]
    if made.start_model:
        lines += section("The start model", made.start_model_in_words)
    lines += section("What each site checks", made.checked)
    lines += section("What no site can check", made.not_checked)
    lines += section("What the coordinator learns", made.coordinator_learns)
    return "\n".join(lines + section("What no study is promised", made.not_promised))
