"""A site's own `report.html`. It is made when the link has closed, and never leaves the site."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from secure_fed.app.meter import meter
from secure_fed.app.predict import predicted
from secure_fed.app.report import results, scores
from secure_fed.app.report.card import write_card
from secure_fed.app.report.comparison import comparison
from secure_fed.app.report.document import Bullets, Part, Table, counted, sentence
from secure_fed.app.report.page import plotting, write_page
from secure_fed.app.report.run import REPORT_FILE
from secure_fed.app.review.audit import audit
from secure_fed.app.review.wording import privacy_part, title_of
from secure_fed.clients.alone import predictions_alone, recipe_alone
from secure_fed.clients.dataset import SiteData
from secure_fed.clients.ending import read_ending
from secure_fed.learning.model import load_model
from secure_fed.learning.scores import score_rows
from secure_fed.plan.model_file import FORMAT
from secure_fed.plan.plan import Plan
from secure_fed.plan.published import Published
from secure_fed.storage import MODEL_FILE, open_tensors


def write_site_pages(plan: Plan, name: str, folder: Path, data: SiteData) -> None:
    """The model's card, any result tables and the report, unless the folder has that already."""
    if (folder / REPORT_FILE).exists():
        return
    problems = read_ending(folder, plan).problems
    write_card(plan, folder, None, problems)
    with open_tensors(folder / MODEL_FILE, FORMAT, "np") as (file, notes):
        predicts = bool(file.keys() and notes.keys() & {"model", "formula"})
    found = msgspec.to_builtins(Published.in_notes(notes))
    results.write_files(found, folder)
    with plotting():
        shown = results.shown(found)
    scored = _scored(plan, folder, data) if predicts else {"metrics": None}
    write_page(
        "site.html",
        folder / REPORT_FILE,
        mode=0o600,
        site=name,
        method=title_of(plan),
        digest=plan.digest.hex(),
        parts=list(_account(plan, name, folder)),
        results=shown,
        problems=problems,
        headline=results.headline_of(found),
        **scored,
    )


def _scored(plan: Plan, folder: Path, data: SiteData) -> dict[str, Any]:
    is_held_out, model = len(data.held_out) > 0, load_model(folder, plugins=plan.plugins.values())
    rows, threshold = data.held_out if is_held_out else data.train, plan.evaluation.threshold
    inputs = rows
    if plan.formula:  # it takes only the columns that it reads
        places = [sorted(plan.data.columns).index(name) for name in plan.formula.columns]
        inputs = replace(rows, x=rows.x[:, places])
    joint, gained = torch.cat(list(predicted(model, inputs))), []
    if is_held_out:
        recipe = recipe_alone(plan)
        passes = recipe.rounds * recipe.training.epochs
        with meter("Training alone", "rows", lambda: passes * len(data.train)) as on:
            alone = predictions_alone(recipe, data.train, rows.x, on)
        how = (
            f"The model trained alone is the same network, after {counted(passes, 'epoch')} on "
            f"the other {len(data.train):,} rows, with no noise and no tuning. It was not kept."
        )
        gained = [comparison(plan, joint, alone, rows, how)]
    found = score_rows(plan.data, joint, rows.y, rows.patients, threshold)
    metrics = found.as_metrics() | {"scored_on": "this site's rows"}
    with plotting():
        shown = scores.shown(metrics, plan.agreed["data"])
    return {"metrics": metrics, "scores": shown, "gained": gained, "is_held_out": is_held_out}


def _account(plan: Plan, name: str, folder: Path) -> Iterator[Part]:
    """From the ledger, as `audit` reads it."""
    found = audit(folder, plugins=plan.plugins.values())
    privacy = privacy_part(plan, name)
    if not found["ok"]:
        yield Part("What left this site", [f"The ledger fails its audit: {found['problem']}."])
        yield privacy
        return
    left = found["sites"][name]
    rows = [
        (
            sentence(upload["meaning"]),
            str(upload["times"]),
            f"{upload['bytes']:,}",
            ", ".join(upload["protection"]),
            str(upload["smallest_cohort"] or "–") + ", split into two groups" * upload["in_groups"],
        )
        for upload in left["uploads"]
    ]
    whole = (
        f"{counted(left['messages'], 'message')} left, of {left['bytes']:,} bytes in all, with "
        f"{counted(left['refusals'], 'refusal')} among them. Each is in the ledger, which "
        "verifies. Only these uploads depend on this site's rows:"
    )
    columns = "Upload", "Times", "Bytes", "Protection", "Fewest sites in the sum"
    yield Part("What left this site", [whole, Table(columns, rows)])
    charged = []
    if plan.private:
        epsilon, delta = plan.epsilon_of(name), plan.privacy.delta
        text = f"This site's budget was charged ε = {epsilon:g}, δ = {delta:g}."
        text += f" The noise in its ledger gives ε = {left['epsilon']:.3g}"
        if plan.shares_noise:
            text += f", or {left['epsilon_if_all_collude']:.3g} if all other sites collude"
        charged = [f"{text}."]
    yield Part(privacy.title, [*charged, *privacy.blocks])
    yield Part("Risks that remain", [Bullets(found["warnings"])])
