"""Attacks on Table 1 and on survival curves, by a coordinator and a reader who follow the rules.

The control is the same study with `privacy.min_cell = 1`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from secure_fed.analyses.cox import curves
from secure_fed.analyses.cox.halves import CoxSolver
from secure_fed.analyses.cox.times import curve_times
from secure_fed.analyses.inference.limbs import Floats, join
from secure_fed.analyses.inference.patients import by_patient
from secure_fed.analyses.solver import Solver
from secure_fed.analyses.statistics import published
from secure_fed.analyses.statistics.cells import CellLayout
from secure_fed.analyses.statistics.scale import value_of
from secure_fed.analyses.statistics.variables import Variables
from secure_fed.data.rows import ArrayRows, Rows
from secure_fed.methods import Result, Table
from secure_fed.plan.plan import Plan
from secure_fed.study.checks import validate
from secure_fed.threat_models.federation import federation
from secure_fed.threat_models.finding import Finding, Trial
from secure_fed.threat_models.honest import HonestRounds
from secure_fed.threat_models.repeated_sums import SumsLab

_DEFAULT = 10  # the default of `privacy.min_cell`, and the size under which a group is few
_MOST_PATIENTS = 150  # of each site: a small cohort suits the attacker
_FAR = 200  # standard deviations from the mean to the planted value
_NEAR = 0.01  # the share of that distance within which a guess counts


def _patients(lab: SumsLab) -> dict[str, ArrayRows]:
    own = {name: by_patient(rows.as_arrays(), lab.study.data) for name, rows in lab.rows.items()}
    return {
        name: Rows(rows.x[:_MOST_PATIENTS].astype(np.float64), rows.y[:_MOST_PATIENTS])
        for name, rows in own.items()
    }


def _honest_run(lab: SumsLab, rows: Mapping[str, ArrayRows], min_cell: int, step: str) -> Solver:
    """Run the study until it ends or `step` has opened, and return the coordinator's half."""
    keys = lab.study.settings
    keys["sites"] = {name: {"rows": len(own)} for name, own in rows.items()}
    keys["aggregation"] = {"backend": lab.backend}
    keys["privacy"] = keys["privacy"] | {"min_cell": min_cell}
    plan = validate(keys, lab.study.declaration).plan
    with federation(plan, rows) as made:
        rounds = HonestRounds(made)
        solver = rounds.coordinator
        assert isinstance(solver, Solver)
        while rounds.number < plan.rounds and not solver.opened(step):
            if not rounds.run_round():
                break
    return solver


def _finding(
    study: Plan, about: tuple[str, str, str, str], score: Callable[[int], float]
) -> Finding:
    """Try an attack, which needs a score of 1, on the control and on the study's own setting."""
    own = study.privacy.min_cell

    def trial(least: int) -> Trial:
        return Trial(f"privacy.min_cell = {least}", float(score(least)))

    return Finding(*about, 1, trial(1), trial(own), trial(_DEFAULT) if own < _DEFAULT else None)


def _file(results: Iterable[Result], name: str) -> list[Any]:
    return next(
        list(each.rows) for each in results if isinstance(each, Table) and each.file == name
    )


def values_from_table_1(lab: SumsLab) -> Iterator[Finding]:
    """Give one patient extreme numbers and a category of their own, and try to read those back."""
    if lab.study.method != "statistics" or lab.study.private:
        return
    of, rows = Variables(lab.study.data), _patients(lab)
    planted, rare = _plant(of, rows, lab.victim)
    run = cache(lambda min_cell: _honest_run(lab, rows, min_cell, "moments"))

    def score(guesses: Mapping[str, float]) -> float:
        found = sum(
            abs(guesses.get(n, math.inf) - value) <= gap for n, (value, gap) in planted.items()
        )
        return found + sum(guesses.get(name) == 1 for name in rare)

    measure = "values and categories of the one patient that were recovered"
    yield _finding(
        lab.study,
        ("table-1-from-sums", "honest coordinator", "Solve the sums for one patient", measure),
        lambda min_cell: score(dict(_from_sums(of, run(min_cell)))),
    )
    yield _finding(
        lab.study,
        ("table-1-from-files", "reader", f"Solve {published.FILE} for one patient", measure),
        lambda min_cell: score(dict(_from_table(of, run(min_cell)))),
    )


def _plant(
    of: Variables, rows: Mapping[str, ArrayRows], victim: str
) -> tuple[dict[str, tuple[float, float]], list[str]]:
    """Change the rows. Return each planted number with its tolerance, and the other columns."""
    numbers, categories = {}, []
    for place, name in enumerate(sorted(of.data.columns)):
        values = np.concatenate([own.x[:, place] for own in rows.values()])
        if len(of.categories.get(name, ())) > 1:
            for own in rows.values():
                own.x[own.x[:, place] == 0, place] = 1
            rows[victim].x[0, place] = 0
            categories.append(name)
        elif name in of.numbers and not np.isnan(values).all():
            distance = _FAR * (float(np.nanstd(values)) or 1)
            rows[victim].x[0, place] = value = float(np.nanmean(values)) + distance
            numbers[name] = value, _NEAR * distance
    return numbers, categories


def _outlier(count: float, total: float, squares: float) -> float:
    """Return the one value that would explain a variance, if all the others were equal."""
    spread = max(squares - total**2 / count, 0)
    return total / count + math.sqrt(spread * (count - 1) / count)


def _from_sums(of: Variables, solver: Solver) -> Iterator[tuple[str, float]]:
    """Guess each number's greatest value, and the size of each column's first category."""
    layout, (counts,) = CellLayout(of), (each["counts"][0] for each in solver.opened("counts"))
    for name, (first, *others) in layout.categories.items():
        yield name, counts[first] or counts[0] - counts[others].sum()
    for place, name in enumerate(of.numbers):
        full = [s["spans"][place, s["full"][0, place] > 0, 0] for s in solver.opened("spans")]
        yield name, value_of(int(np.concatenate([[0], *full]).max()))
        for sums in solver.opened("moments"):
            if sums["asked"][0, place].all():
                count = counts[layout.numbers[name]["present"]] or counts[0]
                totals = join(sums["moments"], solver.sites)[0, place].astype(float)
                yield name, sums["centres"][place] + _outlier(count, *totals)


def _from_table(of: Variables, solver: Solver) -> Iterator[tuple[str, float]]:
    """Guess the same from the published file."""
    cells = {tuple(key): value for *key, value in _file(solver.results(), published.FILE)}
    for name, (first, *others) in of.categories.items():
        shown = sum(cells[name, "count", category] or 0 for category in others)
        yield name, cells[name, "count", first] or (cells[name, "count", ""] or 0) - shown
    for name in of.numbers:
        count, mean, sd = (cells[name, key, ""] for key in ("count", "mean", "sd"))
        if isinstance(mean, float) and isinstance(sd, float) and count:
            yield name, mean + sd * (count - 1) / math.sqrt(count)


def times_from_curves(lab: SumsLab) -> Iterator[Finding]:
    """Subtract neighbouring counts, to find spans of time in which only a few patients left."""
    if lab.study.method != "cox" or lab.study.private:
        return
    rows = _patients(lab)
    grid, y = sorted(curve_times(lab.study)), Rows.join(rows.values()).y
    times = np.sort(y[:, 0])
    slots = np.searchsorted(grid, y[:, 0], "left") + np.searchsorted(grid, y[:, 0], "right")
    run = cache(lambda min_cell: _honest_run(lab, rows, min_cell, "curve_tests"))

    def from_sums(min_cell: int) -> float:
        found = 0.0
        for sums in run(min_cell).opened("curves"):
            for way, asked in enumerate(sums["asked"][0]):
                ends, own = np.flatnonzero(asked), slots[sums["ways"][y[:, 1].astype(int)] == way]
                truth = np.sort(own).searchsorted(ends, "right")
                found += _isolated(sums["curves"][0, way, ends], truth)
        return found

    def from_file(min_cell: int) -> float:
        solver = run(min_cell)
        assert isinstance(solver, CoxSolver)
        listed = [row for row in _file(solver.curves(), curves.FILE) if row[0] == curves.EVERYONE]
        when, at_risk = np.array([row[1:3] for row in listed]).reshape(-1, 2).T
        return _isolated(len(times) - at_risk, times.searchsorted(when))

    measure = f"patients whose time was placed in a span with fewer than {_DEFAULT}"
    attempt = "Subtract the counts of neighbouring times"
    yield _finding(
        lab.study, ("curves-from-sums", "honest coordinator", attempt, measure), from_sums
    )
    attempt = f"Subtract the numbers at risk in {curves.FILE}"
    yield _finding(lab.study, ("curves-from-files", "reader", attempt, measure), from_file)


def _isolated(below: Floats, truth: ArrayLike) -> float:
    """Return the patients in the small steps of a running count that are also the true steps."""
    steps = np.diff(below, prepend=0)
    return float(steps[(steps < _DEFAULT) & (steps == np.diff(truth, prepend=0))].sum())
