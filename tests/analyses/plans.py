"""Studies with `[[analyses]]` on a made-up trial, run with the sites' parts simply added up."""

import numpy as np
import pandas as pd

from benchmarks import unmasked
from secure_fed import Study
from secure_fed.analyses.composite.census import OverlapCensus
from secure_fed.analyses.composite.clearance import Clearance
from secure_fed.analyses.composite.questions import Questionnaire
from secure_fed.analyses.inference.halves import floats
from secure_fed.data.read import read
from secure_fed.plan.results import Chapter
from secure_fed.runtime.coordinator_half import with_verdicts

DATA = {
    "kind": "table",
    "task": "survival",
    "label": "died",
    "classes": ["no", "yes"],
    "time": "months",
    "time_bins": [6, 12, 24, 48],
    "columns": {
        "age": {"range": [18, 100]},
        "sex": {"categories": ["female", "male"]},
        "stage": {"categories": ["I", "II", "III"]},
        "arm": {"categories": ["usual", "new"]},
        "weight": {"range": [30, 150]},
    },
}


def trial(rows=900, seed=0):
    """Older patients get the new treatment more often, and it helps."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"site": np.arange(rows) % 3, "age": rng.integers(30, 90, rows)})
    frame["sex"] = rng.choice(["female", "male"], rows)
    frame["stage"] = rng.choice(["I", "II", "III"], rows)
    frame["weight"] = rng.normal(75 + 0.1 * frame.age, 12).round(1)
    is_new = rng.logistic(0.04 * (frame.age - 60)) > 0
    frame["arm"] = np.where(is_new, "new", "usual")
    effect = 0.03 * (frame.age - 60) - 0.5 * is_new + 0.2 * frame.site
    death, end = rng.exponential(30 * np.exp(-effect)), rng.uniform(6, 48, rows)
    frame["months"] = np.ceil(np.minimum(death, end))
    frame["died"] = np.where(death < end, "yes", "no")
    return frame


def study_of(folder, frame, analyses, **keys):
    sites = {}
    for number, own in frame.groupby("site"):
        own.drop(columns="site").to_csv(path := folder / f"site{number}.csv", index=False)
        sites[f"site{number}"] = {"path": str(path), "rows": len(own)}
    return Study({"sites": sites, "data": DATA, "analyses": analyses} | keys)


def _rows(plan):
    return [read(site.path, plan.data_of(name), "required") for name, site in plan.sites.items()]


def coordinated(study):
    return unmasked.coordinated(study.compiled.plan, _rows(study.compiled.plan))


def refusals_of(study):
    """What the step `overlaps` alone refuses, by name."""
    plan, sums = study.compiled.plan, []
    form, sites = Questionnaire(plan.members), [OverlapCensus(plan.members, r) for r in _rows(plan)]
    while (found := Clearance(plan.members, form, sums)).wanted:
        fields = {name: each.astype(int) for name, each in form.fields(found.wanted).items()}
        parts = [floats(site.answers(fields)) for site in sites]
        total = {name: sum(part[name] for part in parts) for name in parts[0]}
        sums.append(fields | with_verdicts(form.step(), total))
    assert len(sums) <= form.most_sums
    return {plan.members[place].name: line for place, line in found.refusals.items()}


def chapters_of(study):
    """Each analysis's chapter by its name, and the number of sums."""
    solver, sums = coordinated(study)
    return {each.name: each for each in solver.results() if isinstance(each, Chapter)}, sums


def problems_of(study):
    return {name: own.problems[0] for name, own in chapters_of(study)[0].items() if own.problems}


def estimates(chapter):
    rows = unmasked.file_in(chapter.results, "coefficients.csv")
    return {term: numbers[:2] for term, *numbers in rows}


def table(name, formula="~ age + sex + stage", **keys):
    return {"name": name, "method": "statistics", "formula": formula} | keys


def glm(name, formula, **keys):
    return {"name": name, "method": "glm", "formula": formula} | keys


def cox(name, terms, **keys):
    return {"name": name, "method": "cox", "formula": f"Surv(months, died) ~ {terms}"} | keys
