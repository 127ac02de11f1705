"""A run's model card: its data, method, privacy, scores and limits, to go with the model."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from secure_fed.app.report.document import Bullets, Part, Table, counted, sentence
from secure_fed.app.report.page import write_page
from secure_fed.app.review.wording import data_blocks, privacy_part, title_of, work_of
from secure_fed.plan.plan import Plan
from secure_fed.plan.scores import TITLES, figure, interval_in_words
from secure_fed.storage import MODEL_FILE, sha256_of

CARD_FILE = "model-card.html"


def write_card(
    plan: Plan, folder: Path, metrics: Mapping[str, Any] | None, problems: Sequence[str]
) -> None:
    """A site has no `metrics`. Its card holds nothing from its rows, so it can be handed on."""
    declared = ", ".join(f"{name} ({site.rows:,})" for name, site in plan.sites.items())
    purpose = [text] if (text := plan.agreed.get("purpose")) else []
    parts = [
        Part("Purpose", [*purpose, *work_of(plan)]),
        Part(
            "Data",
            [
                f"The sites, and the {plan.unit}s that each declared: {declared}.",
                *data_blocks(plan),
            ],
        ),
        Part("Method", [Table(("Setting", "Value"), list(_settings(plan, metrics)))]),
        privacy_part(plan),
        _scores(plan, metrics),
        Part("Limits", [Bullets(list(_limits(plan, metrics)))]),
    ]
    write_page(
        "card.html",
        folder / CARD_FILE,
        title=title_of(plan),
        parts=parts,
        digest=plan.digest.hex(),
        model=sha256_of(folder / MODEL_FILE),
        problems=problems,
    )


def _settings(plan: Plan, metrics: Mapping[str, Any] | None) -> Iterator[tuple[str, str]]:
    aggregation = plan.aggregation
    yield "Method", plan.method
    yield (
        "Rounds",
        f"{len(metrics['rounds'])} of {plan.rounds}" if metrics else f"at most {plan.rounds}",
    )
    yield "Sums", f"{aggregation.backend}, of {aggregation.threshold} or more sites"
    sections = {"Network": "model", "Training": "training", "Options": plan.declaration.options_key}
    for title, name in sections.items():
        keys = {k: v for k, v in plan.agreed.get(name, {}).items() if k != "start"}
        if keys:
            yield title, ", ".join(f"{key} = {value}" for key, value in sorted(keys.items()))
    if plan.formula:
        yield "Terms", ", ".join(plan.formula.names)
    if "seed" in plan.agreed:
        yield "Seed", str(plan.seed)


def _scores(plan: Plan, metrics: Mapping[str, Any] | None) -> Part:
    if metrics is None:
        text = "The run's scores are on the coordinator's card. This site's own are in its report."
        return Part("Scores", [text])
    rows = [
        (sentence(title), figure(name, metrics[name]), interval_in_words(metrics, name) or "–")
        for name, title in TITLES.items()
        if metrics.get(name) is not None
    ]
    if not rows:
        text = "This run gave no score. Its report has any results"
        return Part(
            "Scores", [f"{text}, and `secure-fed evaluate` scores a model on labelled rows."]
        )
    where = f"On the {metrics['scored_on']}: {counted(metrics['scored_rows'], 'row')}."
    if metrics["scored_on"] == "held-out rows":
        where += " They measure the sites' own data, not a new domain's."
        where += " They are noised, and so is that count." * plan.private
    if threshold := metrics.get("threshold"):
        where += f" A row is called positive at a risk of {threshold:g} or more."
    return Part("Scores", [where, Table(("Score", "Value", "95% interval"), rows)])


def _limits(plan: Plan, metrics: Mapping[str, Any] | None) -> Iterator[str]:
    yield (
        "It comes from these sites' data alone. Before it informs any decision about a person, "
        "check it on data from where it will be used."
    )
    yield "Nothing here measures how it does in subgroups, such as by sex, age or ethnicity."
    if plan.data.columns:
        yield "It knows only the ranges and categories above."
    if plan.private:
        yield "DP's noise lowers its accuracy, and most of all for rare cases."
    else:
        yield "With no DP, it can reveal rows that it was made from. Share it as you would them."
    if plan.declaration.needs_target or (plan.adapts and (metrics or not plan.private_target)):
        yield "It is adapted to one target. It can reveal that target's data, which no ε covers."
    if not plan.backend().protects:
        yield "Its sums had no protection: the coordinator saw each site's upload."
    sums = [step for step in (metrics or {}).get("steps", ()) if step["is_sum"]]
    if short := sum(step["survivors"] < len(plan.sites) for step in sums):
        yield f"{short} of its {counted(len(sums), 'sum')} failed, or lacked a site."
    yield "No party could see another's data, so nobody has checked all of it for errors."
