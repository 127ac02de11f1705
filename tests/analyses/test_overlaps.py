"""The rules between the analyses of one study."""

import numpy as np
import pytest

from secure_fed.analyses.composite.clearance import Clearance
from tests.analyses.plans import (
    DATA,
    coordinated,
    cox,
    glm,
    problems_of,
    refusals_of,
    study_of,
    table,
    trial,
)

FEW = "fewer than 10 patients"


def refused(tmp_path, frame, *analyses, **keys):
    return refusals_of(study_of(tmp_path, frame, list(analyses), **keys))


def counts(name, where=None, formula="~ sex"):
    return table(name, formula, **({"where": where} if where else {}))


def with_ages(*ages):
    frame = trial().astype({"age": float})
    frame.loc[: len(ages) - 1, "age"] = ages
    return frame


def test_cohorts_that_differ_by_one_patient(tmp_path):
    analyses = counts("all"), counts("but one", "age < 99"), counts("old", "age >= 60")
    found = refused(tmp_path, with_ages(99), *analyses)
    assert list(found) == ["but one"]
    assert f"{FEW} are used by 'all', and not used by this" in found["but one"]
    assert refused(tmp_path, with_ages(99), *analyses, privacy={"min_cell": 1}) == {}


def test_two_cohorts_that_leave_a_few_patients_between_them(tmp_path):
    analyses = counts("young", "age < 60.2"), counts("old", "age > 60.8")
    assert list(refused(tmp_path, with_ages(*[60.5] * 5), *analyses)) == ["old"]
    assert refused(tmp_path, with_ages(*[60.5] * 60), *analyses) == {}


def test_a_small_piece_that_only_three_cohorts_cut(tmp_path):
    frame = trial()
    rare = (frame.sex == "male") & (frame.arm == "new") & (frame.stage == "I")
    frame = frame.drop(frame.index[rare][4:])
    wheres = "sex == 'male'", "arm == 'new'", "stage == 'I'"
    analyses = [
        counts(name, where, "~ I(weight > 80)") for name, where in zip("abc", wheres, strict=True)
    ]
    assert list(refused(tmp_path, frame, *analyses)) == ["c"]


def test_cohorts_that_differ_by_one_site(tmp_path):
    frame = trial()
    frame.loc[frame.index[frame.site == 0][:50], "age"] = 99
    found = refused(tmp_path, frame, counts("all"), counts("most", "age < 99"))
    assert "only one or two sites" in found["most"]


@pytest.mark.parametrize("order", [1, -1])
def test_complete_cases_that_differ_by_a_few(tmp_path, order):
    frame = trial()
    frame.loc[:2, "weight"] = np.nan
    analyses = [glm("short", "died ~ age"), glm("long", "died ~ age + weight")][::order]
    assert list(refused(tmp_path, frame, *analyses)) == [analyses[1]["name"]]
    assert refused(tmp_path, frame, *analyses, where="!is.na(weight)") == {}


def test_analyses_that_lose_the_same_few_rows_both_run(tmp_path):
    frame = trial()
    frame.loc[:2, "weight"] = np.nan
    analyses = glm("a", "died ~ weight"), glm("b", "arm ~ age", where="!is.na(weight)")
    assert refused(tmp_path, frame, *analyses) == {}
    assert list(refused(tmp_path, frame, analyses[0], cox("c", "weight"))) == ["c"]  # its curves


def test_a_category_that_is_rare_between_two_cohorts(tmp_path):
    frame = with_ages(*[95] * 60)
    frame.loc[:59, "sex"] = ["female"] * 2 + ["male"] * 58
    found = refused(tmp_path, frame, counts("all"), counts("most", "age < 95"))
    assert f"{FEW} have sex = female, among those who are outside the cohort of" in found["most"]
    other = counts("most", "age < 95", "~ stage")
    assert refused(tmp_path, frame, counts("all"), other) == {}


def test_a_cohort_that_is_nearly_a_category(tmp_path):
    frame = with_ages(99)
    frame.loc[0, "sex"] = "female"
    women = counts("women", "sex == 'female' & age < 99", "~ stage")
    assert "sex = female" in refused(tmp_path, frame, counts("all"), women)["women"]


def test_cut_points_that_are_a_few_patients_apart(tmp_path):
    analyses = counts("a", None, "~ I(age > 60.2)"), glm("b", "died ~ I(age > 60.8)")
    assert list(refused(tmp_path, with_ages(*[60.5] * 3), *analyses)) == ["b"]
    assert refused(tmp_path, with_ages(*[60.5] * 30), *analyses) == {}


def test_numbers_or_weights_that_differ_in_one_patient(tmp_path):
    first = glm("a", "died ~ age")
    for later in (
        glm("b", "died ~ I(2 * pmin(age, 95))"),
        glm("b", "died ~ age", weights="ifelse(age > 95, 3, 2)"),
    ):
        assert "differs from" in refused(tmp_path, with_ages(99), first, later)["b"]
    assert refused(tmp_path, with_ages(99), first, glm("b", "died ~ I(age / 10)")) == {}


def test_a_cohort_cannot_give_away_the_cover_of_a_hidden_category(tmp_path):
    frame = trial()
    frame.loc[:2, "stage"] = "IV"
    data = DATA | {"columns": DATA["columns"] | {"stage": {"categories": ["I", "II", "III", "IV"]}}}
    first = counts("all", None, "~ stage")
    third = counts("third", "stage == 'III'")
    assert list(refused(tmp_path, frame, first, third, data=data)) == ["third"]
    assert refused(tmp_path, frame, first, counts("men", "sex == 'male'", "~ arm"), data=data) == {}


@pytest.mark.parametrize("is_guarded", [True, False])
def test_the_curves_of_nested_cohorts_subtract_to_no_small_bin(tmp_path, monkeypatch, is_guarded):
    if not is_guarded:
        monkeypatch.setattr(Clearance, "nested", lambda self: np.zeros((2, 2), bool))
    analyses = [cox("all", "arm", rounds=1), cox("most", "arm", where="age < 78", rounds=1)]
    solver, _ = coordinated(study_of(tmp_path, trial(), analyses))
    (asked, whole), (own, part) = (
        [solver.model[f"{name}/curves/0/{key}"][0, 1] for key in ("asked", "curves")]
        for name in ("all", "most")
    )
    between = np.diff((whole - part)[(asked > 0) & (own > 0)], prepend=0)
    assert len(between) > 3
    assert (between.min() >= 10) == is_guarded


@pytest.mark.slow
def test_a_limit_on_weights_that_few_patients_reach(tmp_path):
    weighted = glm("", "weight ~ arm", weights="score")
    analyses = [
        glm("score", "arm ~ age"),
        weighted | {"name": "whole"},
        weighted | {"name": "few", "weighting": {"limit": 7.0}},
        weighted | {"name": "many", "weighting": {"limit": 3.0}},
    ]
    frame = trial()
    frame.loc[0, ["age", "arm"]] = 5, "new"
    found = problems_of(study_of(tmp_path, frame, analyses))
    assert (list(found), "weighting.limit" in found["few"]) == (["few"], True)
