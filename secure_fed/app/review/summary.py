"""A study as a privacy officer reads it. `plan --html` and a site's approval show the same."""

from pathlib import Path

from secure_fed.app.report.document import Bullets, Part, Table, counted, sentence
from secure_fed.app.report.page import write_page
from secure_fed.app.review.wording import analysis_parts, data_blocks, privacy_part, work_of
from secure_fed.plan.plan import Plan
from secure_fed.privacy.preflight import warnings_with_noise
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.protocols.pods import form_pods
from secure_fed.study import roster


def summary_of(plan: Plan, site: str | None = None) -> list[Part]:
    """From the study alone. With `site`, the ε and the group are that site's."""
    purpose = plan.agreed.get("purpose") or "The study states no purpose; ask for one."
    return [
        Part("Purpose", [purpose, *work_of(plan)]),
        *analysis_parts(plan),
        _parties(plan),
        Part("Data used at each site", [*data_blocks(plan), _held_out(plan)]),
        _leaving(plan, site),
        _staying(plan),
        _learning(plan),
        privacy_part(plan, site),
        risks_part(plan, "Risks that remain"),
    ]


def write_summary(plan: Plan, path: Path) -> None:
    """One page, to be printed and signed."""
    write_page("plan.html", path, parts=summary_of(plan), digest=plan.digest.hex())


def _parties(plan: Plan) -> Part:
    cards = roster.pinned_cards({name: pin for name, pin in plan.pins.items() if pin})
    rows = [
        (
            name,
            "none" if name == COORDINATOR else f"{plan.sites[name].rows:,}",
            cards[name].fingerprint if name in cards else "not enrolled yet",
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
    return Part("Parties", [Table(columns, rows, code=2), advice])


def _held_out(plan: Plan) -> str:
    if share := plan.evaluation.holdout:
        return (
            f"About {share:.0%} of the {plan.unit}s are held out of training, to score the model."
        )
    text = "No row is held out, so a site's report cannot show what joining gained"
    return f"{text}; ask for evaluation.holdout." if "model" in plan.agreed else f"{text}."


def _leaving(plan: Plan, site: str | None) -> Part:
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
    notes = [
        "With them go keys, signatures and fixed error codes, which hold no data. The site's "
        "ledger records each message before it leaves."
    ]
    if "model" in plan.agreed:
        ratio = plan.aggregation.max_weight_ratio
        notes.insert(
            0,
            "The extractor and the head are the model's two parts. No site's changes to them "
            f"outweigh another's by more than {ratio:g} times.",
        )
    if plan.has_groups:
        pods = [", ".join(pod) for pod in form_pods(list(plan.sites)) if site in (None, *pod)]
        notes.insert(
            0,
            "The heads are summed in two groups of sites, not over all sites. A total can rest on "
            f"as few sites as one of these fixed sets: {'; '.join(pods)}.",
        )
    return Part("What leaves each site", [how, Bullets(lines), *notes])


def _staying(plan: Plan) -> Part:
    lines = [
        f"The {'images' if plan.data.kind == 'images' else 'rows'} themselves, their labels, and "
        "any name or identifier.",
        "The site's private keys, its log, and its own report on how the result does there.",
    ]
    if plan.backend().protects:
        lines.insert(1, "The site's own numbers above, in the clear. But see the risks, below.")
    return Part("What never leaves a site", [Bullets(lines)])


def _learning(plan: Plan) -> Part:
    sums = "Each sum above" if plan.backend().protects else "Each site's own numbers above"
    told = dict.fromkeys(field.meaning or field.name for field in plan.fields.values())
    lines = [
        f"The coordinator: {sums.lower()}, the result, and who takes part when.",
        f"Each site: {'; '.join([*told, 'who is in each sum'])}; and any model or results.",
        "Anyone who is given the study: its columns, their ranges and categories, and each site's "
        f"name and declared {plan.unit}s.",
        "Anyone on the network: when the parties talk, and how much. All else is encrypted.",
    ]
    if plan.private_target:
        lines.append("The target is private: nothing that depends on it reaches a site.")
    return Part("Who learns what", [Bullets(lines)])


def risks_part(plan: Plan, title: str) -> Part:
    """This study's warnings, and then those that hold for any."""
    general = [
        "A sum itself tells something about the sites in it, and with few sites a lot.",
        "Sites that collude with the coordinator can subtract themselves from a sum.",
        "A site can spoil the result with wrong data.",
        "What has been summed cannot be taken back, even if a site withdraws.",
    ]
    return Part(title, [Bullets([*warnings_with_noise(plan), *general])])
