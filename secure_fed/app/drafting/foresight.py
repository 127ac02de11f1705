"""Try a drafted regression's tests for small cells on the sites' files, and mend the draft."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from secure_fed.analyses.inference.refusals import Obstacle
from secure_fed.analyses.inference.site import RegressionSite
from secure_fed.analyses.inference.solver import RegressionSolver
from secure_fed.app.drafting.disclosure import merge_rare
from secure_fed.app.drafting.number_counts import Counts
from secure_fed.app.drafting.survey import Survey
from secure_fed.data.read import read_again
from secure_fed.data.rows import ArrayRows
from secure_fed.data.table_file import TableFile
from secure_fed.errors import InputError
from secure_fed.plan.plan import Plan
from secure_fed.runtime.assembly import coordinator_half, site_half
from secure_fed.runtime.broadcasts import StepInput
from secure_fed.runtime.coordinator_half import OpenedSum, with_verdicts
from secure_fed.study.keys.spelling import catch_all, host_of, is_catch_all

_MOST_TRIES = 8
_SCREENING = "cells", "cohort", "influence"  # the steps that can show an obstacle


class _FirstRound:
    """The tests before a fit, with the sites' parts added up in this process."""

    number = 1

    def __init__(self, plan: Plan, rows: Sequence[ArrayRows]) -> None:
        solver = coordinator_half(plan, None)
        assert isinstance(solver, RegressionSolver)
        self._steps, self._solver = {step.name: step for step in plan.steps}, solver
        self._sites: dict[str, RegressionSite] = {}
        for name, own in zip(plan.sites, rows, strict=True):
            site = site_half(plan, name, (own, own), None, None)
            assert isinstance(site, RegressionSite)
            self._sites[name] = site

    def secure_sum(self, step: str) -> OpenedSum:
        declared = self._steps[step]
        given = StepInput.of(self._solver.broadcast(declared), self.number, b"", {}, None)
        parts = [site.screened(step, given) for site in self._sites.values()]
        total = {
            name: sum((each[name] for each in parts[1:]), own) for name, own in parts[0].items()
        }
        summed = replace(declared, sums=[s for s in declared.sums if s.name in total])
        return OpenedSum(with_verdicts(summed, total), tuple(self._sites))

    def report(self, name: str, value: object) -> None:
        """Discard a stage's note."""

    def obstacles(self) -> list[Obstacle]:
        for stage in self._solver.script():
            if stage.__name__ in _SCREENING:
                stage(self)
        return self._solver.obstacles()


def mend_regression(
    survey: Survey, compile_: Callable[[], Plan], files: Mapping[str, TableFile]
) -> None:
    """Merge the categories, and leave out the columns, for which the fit would be refused.

    Args:
        survey: The draft, which is changed. Its remarks say what was done, and what is left to do.
        compile_: A function that returns the plan of the draft as it then is.
        files: Each site's file.
    """
    for _ in range(_MOST_TRIES):
        plan = compile_()
        try:
            rows = [read_again(files[name], plan.data_of(name)) for name in plan.sites]
        except InputError:  # the run reports it, in the site's own words
            return
        found = _FirstRound(plan, rows).obstacles()
        at_fault = dict.fromkeys(each.column for each in found if each.column in survey.columns)
        is_mended = False
        for name in filter(None, at_fault):
            own = [each for each in found if each.column == name]
            counts = np.sum([_category_counts(plan, name, each) for each in rows], 0)
            is_mended |= _merge(survey, name, own, counts) or _leave_out(survey, name, own, plan)
        if not is_mended:
            survey.private_remarks += [f"as it is, the model will be refused: {o}" for o in found]
            return


def _category_counts(plan: Plan, name: str, rows: ArrayRows) -> Counts:
    places = rows.x[:, sorted(plan.data.columns).index(name)]
    return np.asarray(
        np.equal.outer(places, range(len(plan.data.columns[name].categories or ()))).sum(0)
    )


def _merge(survey: Survey, name: str, found: Sequence[Obstacle], counts: Counts) -> bool:
    """Put the categories at fault in a catch-all, and return whether that leaves two or more."""
    values, rare = survey.columns[name].categories or [], {each.category for each in found}
    is_kept = [value not in rare for value in values]
    kept = [value for value in values if value not in rare]
    if None in rare or not kept:
        return False
    if not any(map(is_catch_all, kept)):
        hosts = list(map(host_of, values))
        kept = [*kept, catch_all()] if len(rare) > 1 else merge_rare(hosts, counts, is_kept)
    if len(kept) < 2:
        return False
    survey.columns[name] = survey.columns[name].model_copy(update={"categories": kept})
    other = next(filter(is_catch_all, kept))
    survey.remarks.append(
        f"in {name!r}, the values for which the model would be refused are not listed, and count "
        f"as {other!r}; check that this makes sense"
    )
    survey.private_remarks += [f"a value was merged because {each.cause}" for each in found]
    return True


def _leave_out(survey: Survey, name: str, found: Sequence[Obstacle], plan: Plan) -> bool:
    """Take a column out of the model, and return whether that leaves any."""
    others = [each for each in survey.model_columns or survey.columns if each != name]
    if others:
        survey.model_columns = others
        survey.remarks.append(
            f"{name!r} is not in {plan.method}.columns: the model would be refused"
        )
        survey.private_remarks.append(f"{name!r} was left out because {found[0].cause}")
    return bool(others)
