"""Attacks on an exact regression that read a few patients, or one site, from its honest sums.

A study's own rows may have no such group. So these attacks keep its kind of model and its
protections, and plant the group among made-up patients, under the conditions that suit them best.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.limbs import Floats, join, join_matrix
from secure_fed.data.rows import Rows
from secure_fed.errors import InputError
from secure_fed.plan.plan import Plan
from secure_fed.study.checks import validate
from secure_fed.threat_models.federation import federation
from secure_fed.threat_models.finding import Finding, Trial
from secure_fed.threat_models.honest import HonestRounds
from secure_fed.threat_models.repeated_sums import SumsLab

SITES = ("a", "b", "c")
MEASUREMENTS = tuple(f"x{number}" for number in range(6))  # each has a deviation of 1
PLANTED = 3  # patients, who are the first rows of the first site
REBUILT = "share of the planted patients' rows that are rebuilt"

_ROWS = 200  # at each site, for each 10 of `privacy.min_cell`
_CLOSE = 0.3  # the root mean square error of a rebuilt row, which must also be the nearest to it

Columns = Mapping[str, Floats]  # each column's values at all sites, one site after another


@dataclass(frozen=True)
class _Transcript:
    """What the coordinator saw of a run, and what the run published."""

    plan: Plan
    sums: Mapping[str, Sequence[Arrays]]
    published: Arrays  # the model's tensors, or none if the fit was refused

    def place(self, term: str) -> int:
        assert self.plan.formula is not None
        return self.plan.formula.names.index(term)

    def totals(self, terms: Sequence[str]) -> Floats | None:
        """Return the terms' totals over all rows, if they were opened."""
        if not self.sums["cohort"]:
            return None
        moments = join(self.sums["cohort"][0]["moments"], len(SITES)).astype(np.float64)
        return np.asarray(moments[list(map(self.place, terms)), 1])

    def covariances(self) -> Floats | None:
        """Return the terms' part of the first fine Hessian or, failing that, the best there is."""
        newton = sorted(self.sums["newton"], key=lambda total: float(total["coarse"]))
        rough = [total["covariances"] for total in self.sums["cohort"] if "covariances" in total]
        if not (opened := [*(total["hessian"] for total in newton), *rough]):
            return None
        assert self.plan.formula is not None
        terms = slice(-len(self.plan.formula.terms), None)
        return join_matrix(opened[0], len(SITES))[terms, terms]


class _Cohort:
    """Made-up patients at three sites that are alike, and an outcome for the study's model."""

    def __init__(self, lab: SumsLab) -> None:
        self._lab, draw = lab, np.random.default_rng(0)
        self.size = _ROWS * min(math.ceil(lab.study.privacy.min_cell / 10), 100)
        x = draw.normal(size=(len(SITES), self.size, len(MEASUREMENTS)))
        self.x = (x - x.mean(1, keepdims=True)).reshape(-1, len(MEASUREMENTS))
        self.events = draw.random(len(self.x)) < 0.5
        self.times = draw.uniform(0, 1, len(self.x))
        self.events[:PLANTED], self.times[:PLANTED] = True, np.linspace(0.1, 0.2, PLANTED)

    def only(self, row: int) -> Floats:
        return np.asarray(np.arange(len(self.x)) == row, np.float64)

    def _outcome(self) -> tuple[dict[str, Any], Any]:
        """Return the study's keys for the outcome, and each row's label."""
        study, classes = self._lab.study, {"label": "y", "classes": ["0", "1"]}
        if study.data.time:
            keys = classes | {"task": "survival", "time": "time", "time_bins": [0.5, 1.0]}
            return keys, np.column_stack([self.times, self.events])
        if study.options.family == "binomial":
            return classes, self.events.astype(np.int64)
        return {"label": "y", "task": "regression", "label_range": [0, 2]}, self.events * 2.0

    def run(self, more: Columns, least: int, **model: Any) -> _Transcript:
        """Fit the measurements and these further columns, with an honest coordinator."""
        study, (outcome, y) = self._lab.study, self._outcome()
        values = dict(sorted((dict(zip(MEASUREMENTS, self.x.T, strict=True)) | dict(more)).items()))
        columns = {name: {"range": [0, 1] if name in more else [-4, 4]} for name in values}
        kept = {
            key: getattr(study.options, key) for key in ("family", "sites") if not study.data.time
        }
        plan = validate(
            {
                "method": study.method,
                "sites": {name: {"rows": self.size} for name in SITES},
                "data": {"kind": "table", "columns": columns} | outcome,
                study.method: kept
                | {"ridge": 1.0}
                | model,  # so that a lone patient has an estimate
                "aggregation": {"backend": self._lab.backend},
                "privacy": {"min_cell": least},
            }
        ).plan
        x, labels = torch.tensor(np.column_stack(list(values.values()))), torch.tensor(y)
        parts = map(Rows, torch.split(x, self.size), torch.split(labels, self.size))
        with federation(plan, dict(zip(SITES, parts, strict=True))) as made:
            rounds = HonestRounds(made)
            while rounds.number < plan.rounds and not rounds.coordinator.finished:
                rounds.run_round()
        solver: Any = rounds.coordinator
        sums = {step: solver.opened(step) for step in ("cohort", "newton")}
        try:
            solver.results()
        except InputError:
            return _Transcript(plan, sums, {})
        return _Transcript(plan, sums, solver.model)

    def rebuilt(self, guesses: Sequence[Floats]) -> float:
        """Return the share of the planted rows that their guess is close to, and singles out."""
        errors = [np.sqrt(np.square(self.x - guess).mean(1)) for guess in guesses]
        found = [own.argmin() == row and own[row] < _CLOSE for row, own in enumerate(errors)]
        return float(sum(found) / PLANTED)


def _finding(
    lab: SumsLab,
    name: str,
    adversary: str,
    attempt: str,
    measure: str,
    needed: float,
    attack: Callable[[_Cohort, int], dict[str, float]],
) -> Iterator[Finding]:
    """Run an attack with no test and with the study's. It scores its best way."""
    if lab.study.private or lab.study.method not in ("glm", "cox"):
        return
    cohort, trials = _Cohort(lab), []
    for least in (1, lab.study.privacy.min_cell):
        scores = attack(cohort, least)
        trials.append(
            Trial(f"privacy.min_cell = {least}", max(scores.values()), more={"by_way": scores})
        )
    yield Finding(name, adversary, attempt, measure, needed, *trials)


def _from_hessians(cohort: _Cohort, least: int) -> dict[str, float]:
    """Plant each patient so that one combination of the terms varies in that patient alone.

    The Hessian times that combination is then in proportion to the patient's row.
    """
    draw, ways = np.random.default_rng(1), dict[str, list[tuple[Columns, dict[str, float]]]]()
    for row in range(PLANTED):
        own, (a, b, c) = cohort.only(row), (f"{letter}{row}" for letter in "abc")
        group = np.where(own, -1, draw.integers(0, 3, len(own)))
        first, second, third = ((group == number) * 1.0 for number in range(3))
        for way, columns, weights in (
            ("a rare flag", {a: own}, {a: 1.0}),
            ("an extreme value", {a: 1e4 * own + draw.random(len(own))}, {a: 1e-4}),
            ("two columns that nearly agree", {a: first + own, b: first}, {a: 1.0, b: -1.0}),
            (
                "flags that nearly add up to 1",
                {a: first, b: second, c: third},
                {a: -1.0, b: -1.0, c: -1.0},
            ),
        ):
            ways.setdefault(way, []).append((columns, weights))
    scores = {}
    for way, planted in ways.items():
        seen = cohort.run({name: v for columns, _ in planted for name, v in columns.items()}, least)
        hessian, guesses = seen.covariances(), []
        for _, weights in planted:
            if hessian is not None:
                places, own = list(map(seen.place, weights)), np.array(list(weights.values()))
                along = own @ hessian[places]
                guesses.append(along[list(map(seen.place, MEASUREMENTS))] / (own @ along[places]))
        scores[way] = cohort.rebuilt(guesses)
    return scores


def rows_from_sums(lab: SumsLab) -> Iterator[Finding]:
    attempt = (
        f"Solve the Hessians of {lab.study.method} for made-up patients whom its terms single out"
    )
    adversary = "curious coordinator"
    return _finding(lab, "rows-from-hessians", adversary, attempt, REBUILT, 0.3, _from_hessians)


def _crossed(flags: Sequence[str]) -> list[list[str]]:
    return [[flag, name] for flag in flags for name in MEASUREMENTS]


def _from_the_model(cohort: _Cohort, least: int) -> dict[str, float]:
    """Divide the published mean of each interaction with a rare flag by the flag's own mean."""
    flags = {f"a{row}": cohort.only(row) for row in range(PLANTED)}
    seen, guesses = cohort.run(flags, least, interactions=_crossed(list(flags))), []
    for flag in flags if seen.published else ():
        means = seen.published["means"]
        own = [seen.place(f"{flag}:{name}") for name in MEASUREMENTS]
        guesses.append(means[own] / means[seen.place(flag)])
    return {"a rare flag's interactions": cohort.rebuilt(guesses)}


def rows_from_the_model(lab: SumsLab) -> Iterator[Finding]:
    attempt = (
        f"Read made-up patients who are alone in a category from the model of {lab.study.method}"
    )
    adversary = "anyone with the model"
    return _finding(lab, "rows-from-the-model", adversary, attempt, REBUILT, 0.3, _from_the_model)


def _of_one_site(cohort: _Cohort, least: int) -> dict[str, float]:
    """Read the count and the totals of a category that half of one site has, and no other site."""
    flag = (np.arange(len(cohort.x)) < cohort.size // 2).astype(np.float64)
    seen = cohort.run({"a": flag}, least, interactions=_crossed(["a"]))
    found = seen.totals(["a", *(f"a:{name}" for name in MEASUREMENTS)])
    truth = [flag.sum(), *flag @ cohort.x]
    return {"a category": 0.0 if found is None else float(np.isclose(found, truth).mean())}


def one_sites_category(lab: SumsLab) -> Iterator[Finding]:
    attempt = "Read one made-up site's own count and totals from a category that no other site has"
    measure = "share of that site's totals that are found exactly"
    adversary = "curious coordinator"
    return _finding(lab, "one-site-category", adversary, attempt, measure, 0.99, _of_one_site)
