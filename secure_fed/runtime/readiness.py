"""Check that this machine can run a study, before anything is written or any budget is spent."""

from collections.abc import Sequence

from secure_fed import plugins
from secure_fed.data.rows import ArrayRows
from secure_fed.errors import InputError
from secure_fed.extras import require
from secure_fed.learning.analysis_rows import analysis_rows
from secure_fed.plan.plan import Plan
from secure_fed.plan.registry import BUILT_IN
from secure_fed.plan.results import Chapter, Result
from secure_fed.plan.start import check_fit, start_file


def check_ready(plan: Plan) -> None:
    """Raise `InputError` unless this machine has the libraries and the code for the study."""
    require_libraries(plan)
    for key, name in plan.plugins.items():
        plugins.find(name, key)
    if plan.uses_torch:
        from secure_fed.runtime.torch_readiness import check_code

        check_code(plan)


def require_libraries(plan: Plan) -> None:
    """Raise `InputError`, with the command that installs it, if a run would lack a library."""
    if plan.uses_torch:
        require("networks", f"the method {plan.method}")
    plan.backend().load()


def needs_trial(plan: Plan) -> bool:
    """Return whether real rows could exceed a bound. Under DP the bounds allow for noise."""
    trains = plan.uses_torch and bool(plan.network.parameters) and plan.model.freeze != "all"
    return trains and not plan.private


def is_reviewed(plan: Plan) -> bool:
    """Return whether `review_rows` applies. A user's method is never given all the rows."""
    is_regression = plan.formula is not None and plan.method in BUILT_IN
    return is_regression or any(is_reviewed(member.plan) for member in plan.members)


def reviews_of(plan: Plan, rows: ArrayRows) -> list[tuple[str, bool]]:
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


def review_rows(plan: Plan, rows: ArrayRows) -> tuple[str, bool]:
    """Return a sentence on how many rows a regression would use, and whether they are few."""
    found: tuple[str, bool] = plan.declaration.half("site").review(plan, analysis_rows(plan, rows))
    return found


def own_results(plan: Plan, rows: ArrayRows, published: Sequence[Result]) -> list[Result]:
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
    from secure_fed.runtime.torch_readiness import check_first_model

    check_first_model(plan)
