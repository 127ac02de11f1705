"""Describe a study for a privacy officer, in `plan --html` and when a site is asked to approve."""

from pathlib import Path

from secure_fed.plan.checks_in_words import what_is_checked, what_is_not_checked
from secure_fed.plan.plan import Plan
from secure_fed.plan.results import Section, Table
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.protocols.pods import form_pods
from secure_fed.reports.document import Block, Bullets, Monospace
from secure_fed.reports.page import write_page
from secure_fed.reports.risks import Page, risks_for
from secure_fed.reports.wording import analysis_section, data_blocks, privacy_section, work_of
from secure_fed.study import roster
from secure_fed.text import counted, sentence


def summary_of(plan: Plan, site: str | None = None) -> list[Block]:
    """Describe a study from its plan alone. With `site`, only that site's ε and pod are shown."""
    purpose = plan.agreed.get("purpose") or "The study states no purpose; ask for one."
    return [
        Section("Purpose", [purpose, *work_of(plan)]),
        *analysis_section(plan),
        *_parties(plan),
        Section("Data used at each site"),
        *data_blocks(plan),
        _held_out(plan),
        *_leaving(plan, site),
        *_staying(plan),
        *_learning(plan),
        Section("What each site checks", [" ".join(what_is_checked(plan))]),
        Section("What no site can check", [" ".join(what_is_not_checked(plan))]),
        *privacy_section(plan, site),
        Section("Risks that remain"),
        Bullets(risks_for(Page.APPROVAL, plan)),
    ]


def write_summary(plan: Plan, path: Path) -> None:
    """Write the description as one page, to be printed and signed."""
    write_page("plan.html", path, document=summary_of(plan), digest=plan.digest.hex())


def _parties(plan: Plan) -> list[Block]:
    cards = roster.pinned_cards({name: pin for name, pin in plan.pins.items() if pin})
    rows = [
        (
            name,
            "none" if name == COORDINATOR else f"{plan.sites[name].rows:,}",
            Monospace(cards[name].fingerprint if name in cards else "not enrolled yet"),
        )
        for name in plan.pins
    ]
    advice = (
        "Confirm each fingerprint with its owner, by telephone for example. Whoever keeps the "
        "study could otherwise enrol sites of their own making."
    )
    if len(cards) < len(rows):
        advice += " Enrolling a party changes the digest, so this is a draft: do not sign it yet."
    columns = "Party", f"Declared {plan.unit}s", "Fingerprint"
    return [Section("Parties"), Table(columns, rows), advice]


def _held_out(plan: Plan) -> str:
    if share := plan.evaluation.holdout:
        return (
            f"About {share:.0%} of the {plan.unit}s are held out of training, to score the model."
        )
    text = "No row is held out, so a site's report cannot show what joining gained"
    return f"{text}; ask for evaluation.holdout." if "model" in plan.agreed else f"{text}."


def _leaving(plan: Plan, site: str | None) -> list[Block]:
    backend, noised = plan.backend(), " It is noised first." if plan.private else ""
    how = f"The back end is {backend.name}, so these go to the coordinator in the clear."
    if backend.protects:
        how = (
            f"These leave only inside a sum of {plan.aggregation.threshold} or more of the "
            f"{len(plan.sites)} sites (secure aggregation): {backend.how}."
        )
    lines = [
        f"{sentence(step.meaning)} ({step.name}: {counted(step.size, 'number')}, at most "
        f"{counted(plan.rounds if step.rounds is None else len(step.rounds), 'time')})."
        + noised
        * any(release.sensitivity != 0 for release in step.releases)
        for step in plan.steps
        if step.rounds != ()
    ]
    notes = []
    if plan.has_groups:
        pods = [", ".join(pod) for pod in form_pods(list(plan.sites)) if site in (None, *pod)]
        notes.append(
            "The heads are summed in two groups of sites, not over all sites. A total can rest on "
            f"as few sites as one of these fixed sets: {'; '.join(pods)}."
        )
    if "model" in plan.agreed:
        notes.append(
            "The extractor and the head are the model's two parts. No site's changes to them "
            f"outweigh another's by more than {plan.aggregation.max_weight_ratio:g} times."
        )
    notes.append(
        "With them go keys, signatures and fixed error codes, which hold no data. The site's "
        "ledger records each message before it leaves."
    )
    return [Section("What leaves each site"), how, Bullets(lines), *notes]


def _staying(plan: Plan) -> list[Block]:
    lines = [
        f"The {'images' if plan.data.kind == 'images' else 'rows'} themselves, their labels, and "
        "any name or identifier.",
        "The site's private keys, its log, and its own report on how the result does there.",
    ]
    if plan.backend().protects:
        lines.insert(1, "The site's own numbers above, in the clear. But see the risks, below.")
    return [Section("What never leaves a site"), Bullets(lines)]


def _learning(plan: Plan) -> list[Block]:
    sums = "Each sum above" if plan.backend().protects else "Each site's own numbers above"
    told = dict.fromkeys(field.meaning or field.name for field in plan.fields.values())
    lines = [
        f"The coordinator: {sums.lower()}, the result, and who takes part when.",
        f"Each site: {'; '.join(['each sum above', *told, 'who is in each sum'])}; and any "
        "model or results.",
        "Anyone who is given the study: its columns, their ranges and categories, and each site's "
        f"name and declared {plan.unit}s.",
        "Anyone on the network: when the parties talk, and how much. All else is encrypted.",
    ]
    if plan.private_target:
        lines.append("The target is private: nothing that depends on it reaches a site.")
    return [Section("Who learns what"), Bullets(lines)]
