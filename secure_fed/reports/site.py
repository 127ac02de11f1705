"""Write a site's own report. It is made after the connection has closed, and is never sent."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from secure_fed.arrays import as_array
from secure_fed.audit.result import PassedAudit
from secure_fed.audit.verify import audit
from secure_fed.clients.dataset import SiteData
from secure_fed.clients.ending import read_ending
from secure_fed.learning.analysis_rows import analysed_mask, analysis_rows
from secure_fed.learning.loading import open_model
from secure_fed.learning.member_models import write_member_models
from secure_fed.learning.scores import score_rows
from secure_fed.meter import meter
from secure_fed.plan.model_file import FORMAT
from secure_fed.plan.plan import Plan
from secure_fed.plan.published import Published
from secure_fed.plan.results import Section, Table
from secure_fed.plan.view import nameable_columns
from secure_fed.reports import results, scores
from secure_fed.reports.card import write_card
from secure_fed.reports.comparison import comparison
from secure_fed.reports.document import Block, Bullets
from secure_fed.reports.overlays import overlays_of
from secure_fed.reports.page import REPORT_FILE, write_page
from secure_fed.reports.risks import Page, risks_for
from secure_fed.reports.windows import windows_of
from secure_fed.reports.wording import privacy_section, title_of
from secure_fed.runtime.readiness import own_results
from secure_fed.storage import MODEL_FILE, open_tensors
from secure_fed.text import counted, sentence


def write_site_pages(plan: Plan, name: str, folder: Path, data: SiteData) -> None:
    """Write the model card, any result tables and the report, unless the report already exists."""
    if (folder / REPORT_FILE).exists():
        return
    problems = read_ending(folder, plan).problems
    write_card(plan, folder, None, problems)
    with open_tensors(folder / MODEL_FILE, FORMAT, "np") as (file, notes):
        predicts = bool(file.keys() and notes.keys() & {"model", "formula"})
    published = Published.in_notes(notes).results
    results.write_files(published, folder)
    write_member_models(plan, folder)
    write_page(
        "site.html",
        folder / REPORT_FILE,
        mode=0o600,
        site=name,
        method=title_of(plan),
        digest=plan.digest.hex(),
        document=list(_account(plan, name, folder)),
        results=results.as_document(published),
        own=results.as_document(own_results(plan, data.train, published)),
        problems=problems,
        headline=results.headline_of(published),
        **(_scored(plan, folder, data) if predicts else {"scores": None}),
    )


def _scored(plan: Plan, folder: Path, data: SiteData) -> dict[str, Any]:
    is_held_out, model = len(data.held_out) > 0, open_model(folder, plugins=plan.plugins.values())
    rows, threshold = data.held_out if is_held_out else data.train, plan.evaluation.threshold
    inputs = rows.x
    if plan.formula:  # A regression's model takes only the columns of its formula.
        names, kept = list(nameable_columns(plan.source)), analysed_mask(plan, rows)
        inputs = rows.x[kept][:, [names.index(name) for name in plan.formula.inputs]]
        if not len(rows := analysis_rows(plan, rows)):
            return {"scores": None}
    elif plan.has_fixed_features and plan.model.sha256:
        from secure_fed.clients.alone import skip_encoder  # it imports torch

        inputs = skip_encoder(plan, model, inputs)
    joint = model._predict_all(inputs)
    gained = _gained(plan, data, joint) if is_held_out else []
    found = score_rows(plan.data, joint, rows.y, rows.patients, threshold)
    shown = scores.shown(found, plan.agreed["data"])
    overlays = overlays_of(model, rows) if plan.task.has_masks else None
    windows = windows_of(model, rows, plan.data) if plan.data.kind == "signals" else None
    pictures = {"overlays": overlays, "windows": windows}
    return {"scores": shown, "gained": gained, "is_held_out": is_held_out, **pictures}


def _gained(plan: Plan, data: SiteData, joint: NDArray[Any]) -> list[Block]:
    """Compare the `joint` model's predictions for the held-out rows with a model's of this site."""
    from secure_fed.clients.alone import predictions_alone, recipe_alone  # it imports torch

    recipe, (train, held_out) = recipe_alone(plan), (part.as_tensors() for part in data)
    passes = recipe.rounds * recipe.training.epochs
    with meter("Training alone", "rows", lambda: passes * len(train)) as on:
        alone = predictions_alone(recipe, train, held_out.x, on)
    how = (
        f"The model trained alone is the same network, after {counted(passes, 'epoch')} on "
        f"the other {len(train):,} rows, with no noise and no tuning. It was not kept."
    )
    return comparison(plan, joint, as_array(alone), data.held_out, how)


def _account(plan: Plan, name: str, folder: Path) -> Iterator[Block]:
    """Yield the sections on what left the site and what it cost, from an audit of its ledger."""
    found = audit(folder, plugins=plan.plugins.values())
    heading, *privacy = privacy_section(plan, name)
    yield Section("What left this site")
    if not isinstance(found, PassedAudit):
        yield from (f"The ledger fails its audit: {found.problem}.", heading, *privacy)
        return
    left = found.sites[name]
    rows = [
        (
            sentence(upload.meaning),
            str(upload.times),
            f"{upload.bytes:,}",
            ", ".join(upload.protection),
            str(upload.smallest_cohort or "–") + ", split into two groups" * upload.in_groups,
        )
        for upload in left.uploads
    ]
    whole = (
        f"{counted(left.messages, 'message')} left, of {left.bytes:,} bytes in all, with "
        f"{counted(left.refusals, 'refusal')} among them. Each is in the ledger, which "
        "verifies. Only these uploads depend on this site's rows:"
    )
    columns = "Upload", "Times", "Bytes", "Protection", "Fewest sites in the sum"
    yield from (whole, Table(columns, rows), Section("What this site checked"))
    if left.checks:
        yield from (left.checks.in_words(), Bullets(found.checked))
    yield from (Section("What it could not check"), Bullets(found.not_checked), heading)
    if plan.private:
        epsilon, delta = plan.epsilon_of(name), plan.privacy.delta
        text = f"This site's budget was charged ε = {epsilon:g}, δ = {delta:g}."
        text += f" The noise in its ledger gives ε = {left.epsilon:.3g}"
        if plan.shares_noise:
            text += f", or {left.epsilon_if_all_collude:.3g} if all other sites collude"
        yield f"{text}."
    yield from (*privacy, Section("Risks that remain"), Bullets(risks_for(Page.SITE_REPORT, plan)))
