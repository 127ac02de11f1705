"""Check that this machine can run a study, before anything is written or any budget is spent."""

from collections.abc import Sequence

import torch

from secure_fed import plugins
from secure_fed.data.rows import Rows
from secure_fed.errors import InputError
from secure_fed.learning.analysis_rows import analysis_rows
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.machine import pick_device, seeded
from secure_fed.learning.networks import blueprint
from secure_fed.learning.patches import check_users_view
from secure_fed.learning.start import first_model
from secure_fed.learning.trainer import seeding_users_code
from secure_fed.plan.plan import Plan
from secure_fed.plan.registry import BUILT_IN
from secure_fed.plan.results import Chapter, Result
from secure_fed.plan.start import check_fit, start_file
from secure_fed.runtime.rehearsal import rehearse


def check_ready(plan: Plan) -> None:
    pick_device(plan.device)
    for key, name in plan.plugins.items():
        plugins.find(name, key)
    if plan.model.sha256 or plan.trains_users_code:
        _check_network(plan)
    if plan.method not in BUILT_IN:
        rehearse(plan)


def is_reviewed(plan: Plan) -> bool:
    """Return whether `review_rows` applies. A user's method is never given all the rows."""
    is_regression = plan.formula is not None and plan.method in BUILT_IN
    return is_regression or any(is_reviewed(member.plan) for member in plan.members)


def reviews_of(plan: Plan, rows: Rows) -> list[tuple[str, bool]]:
    """Return `review_rows` for the study's regression, or for each of several.

    Rows that do not suit one of several analyses stop only that one. Under DP, where no sum may
    say so, they stop the site.
    """
    found = [] if plan.members else [review_rows(plan, rows)]
    for member in (each for each in plan.members if is_reviewed(each.plan)):
        try:
            line, is_few = review_rows(member.plan, rows)
        except InputError as error:
            if plan.private:
                raise InputError(*map(member.about, error.problems)) from None
            line, is_few = f"it will be refused, since {error}", True
        found.append((member.about(line), is_few))
    return found


def review_rows(plan: Plan, rows: Rows) -> tuple[str, bool]:
    """Return a sentence on how many rows a regression would use, and whether they are few."""
    found: tuple[str, bool] = plan.declaration.half("site").review(plan, analysis_rows(plan, rows))
    return found


def own_results(plan: Plan, rows: Rows, published: Sequence[Result]) -> list[Result]:
    """Return what a site's own rows give beside a regression's results, for its report alone."""
    if plan.members:
        chapters = {each.name: each.results for each in published if isinstance(each, Chapter)}
        own = ((m, own_results(m.plan, rows, chapters.get(m.name, ()))) for m in plan.members)
        return [Chapter(m.name, f"{m.title}, at this site", found) for m, found in own if found]
    if not is_reviewed(plan):
        return []
    return list(
        plan.declaration.half("site").own_results(plan, analysis_rows(plan, rows), published)
    )


def check_start(plan: Plan) -> None:
    """Check the model that the study starts from. Only the coordinator has that file."""
    if plan.model.start is None:
        return
    if plan.model.start_from is None:
        raise InputError("model.start pins a model; set model.start_from to its run's folder")
    check_fit(start_file(plan.model.start_from), plan.data, plan.model)
    first_model(plan, Extractor(plan))


def _check_network(plan: Plan) -> None:
    extractor = Extractor(plan)
    if extractor.trains_users_module and next(extractor.parameters(), None) is None:
        raise InputError("model.extractor has nothing to train; set model.freeze to all")
    if (
        plan.model.extractor
        and blueprint(plan.data, plan.model, plan.seed).pin() != plan.network.frozen_sha256
    ):
        raise InputError(
            f"the frozen weights of model.extractor {plan.model.extractor} are not those that the "
            "plan pins; if you have changed them, make the Study again, and if they are random, "
            "draw them with torch or load them from a file"
        )
    if (own_view := plan.training.strong_view) and plan.task.has_masks:
        with seeding_users_code(plan, seeded(0)):
            check_users_view(plan)
    elif own_view:
        x, shape = torch.zeros(2, *plan.data.input_shape), plan.data.input_shape
        try:
            with seeding_users_code(plan, seeded(0)):
                view = extractor.strong_view(x, seeded(0))
            if (view.shape, view.dtype) != (x.shape, x.dtype):
                raise ValueError(f"it gives {view.dtype} of shape {tuple(view.shape[1:])}")
        except Exception as error:
            raise InputError(
                f"training.strong_view {own_view} fails ({error}); make it map one row, a float32 "
                f"tensor of shape {shape}, to another"
            ) from error
