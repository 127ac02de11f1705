"""Write a run's model card, which states the model's data, method, privacy, scores and limits."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from secure_fed.coordinator.metrics import RunMetrics
from secure_fed.plan.plan import Plan
from secure_fed.plan.results import Section, Table
from secure_fed.plan.scores import TITLES, figure, interval_in_words
from secure_fed.reports.document import Block, Bullets
from secure_fed.reports.page import write_page
from secure_fed.reports.risks import Page, risks_for
from secure_fed.reports.wording import data_blocks, privacy_section, title_of, work_of
from secure_fed.storage import MODEL_FILE, sha256_of
from secure_fed.text import counted, sentence

CARD_FILE = "model-card.html"


def write_card(
    plan: Plan, folder: Path, metrics: RunMetrics | None, problems: Sequence[str]
) -> None:
    """Write the card. A site has no `metrics`, so its card holds nothing from its own rows."""
    declared = ", ".join(f"{name} ({site.rows:,})" for name, site in plan.sites.items())
    purpose = [text] if (text := plan.agreed.get("purpose")) else []
    limits = risks_for(Page.RUN_CARD if metrics else Page.SITE_CARD, plan)
    sums = [step for step in metrics.steps if step.is_sum] if metrics else []
    if short := sum(step.survivors < len(plan.sites) for step in sums):
        limits.append(f"{short} of its {counted(len(sums), 'sum')} failed, or lacked a site.")
    document = [
        Section("Purpose", [*purpose, *work_of(plan)]),
        Section("Data", [f"The sites, and the {plan.unit}s that each declared: {declared}."]),
        *data_blocks(plan),
        Section("Method"),
        Table(("Setting", "Value"), list(_settings(plan, metrics))),
        *privacy_section(plan),
        Section("Scores"),
        *_scores(plan, metrics),
        Section("Limits"),
        Bullets(limits),
    ]
    write_page(
        "card.html",
        folder / CARD_FILE,
        title=title_of(plan),
        document=document,
        digest=plan.digest.hex(),
        model=sha256_of(folder / MODEL_FILE),
        problems=problems,
    )


def _settings(plan: Plan, metrics: RunMetrics | None) -> Iterator[tuple[str, str]]:
    aggregation = plan.aggregation
    yield "Method", plan.method
    yield (
        "Rounds",
        f"{len(metrics.rounds)} of {plan.rounds}" if metrics else f"at most {plan.rounds}",
    )
    yield "Sums", f"{aggregation.backend}, of {aggregation.threshold} or more sites"
    sections = {"Network": "model", "Training": "training", "Options": plan.declaration.options_key}
    if plan.members:
        yield "Analyses", ", ".join(f"{each.name} ({each.plan.method})" for each in plan.members)
    for title, name in sections.items():
        keys = {k: v for k, v in plan.agreed.get(name, {}).items() if k != "start"}
        keys |= {f"encoder.{key}": value for key, value in keys.pop("encoder", {}).items()}
        if keys:
            yield title, ", ".join(f"{key} = {value}" for key, value in sorted(keys.items()))
    if plan.formula:
        yield "Terms", ", ".join(plan.formula.names)
    if "seed" in plan.agreed:
        yield "Seed", str(plan.seed)


def _scores(plan: Plan, metrics: RunMetrics | None) -> list[Block]:
    if metrics is None:
        return [
            "The run's scores are on the coordinator's card. This site's own are in its report."
        ]
    found = vars(metrics.scores)
    rows = [
        (sentence(title), figure(name, found[name]), interval_in_words(found, name) or "–")
        for name, title in TITLES.items()
        if found.get(name) is not None
    ]
    if not rows:
        text = "This run gave no score. Its report has any results"
        return [f"{text}, and `secure-fed evaluate` scores a model on labelled rows."]
    where = f"On the {metrics.scored_on}: {counted(metrics.scores.rows, 'row')}."
    if metrics.scored_on == "held-out rows":
        where += " They measure the sites' own data, not a new domain's."
        where += " They are noised, and so is that count." * plan.private
    if threshold := metrics.scores.threshold:
        where += f" A row is called positive at a risk of {threshold:g} or more."
    return [where, Table(("Score", "Value", "95% interval"), rows)]
