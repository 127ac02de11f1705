"""No exact sum of a regression opens before its cells have passed, and no verdict tells more."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from benchmarks import unmasked
from secure_fed import InputError
from secure_fed.analyses.glm.families import family_of
from secure_fed.analyses.inference.exact_site import ExactSite
from secure_fed.analyses.inference.limbs import join, join_matrix
from secure_fed.methods import Headline, Table
from secure_fed.threat_models import small_groups
from tests.analyses.cohorts import (
    FAMILIES,
    WARDS,
    assert_same,
    cohort,
    design,
    fit,
    pooled,
    prepared,
)
from tests.analyses.test_runs import draft

OFF = {"privacy.min_cell": 1}
ATTIC = {"ward": {"categories": [*WARDS, "attic"]}}
NUMBER = {"extra": {"range": [0, 100]}}


def flags(*names):
    return {name: {"range": [0, 1]} for name in names}


def solved(*study):
    return unmasked.coordinated(*prepared(*study))[0]


def refusal(*study):
    """The message, and the steps whose sums had opened."""
    solver = solved(*study)
    with pytest.raises(InputError) as refused:
        solver.results()
    steps = ("cells", "cohort", "influence", "newton")
    return str(refused.value), [step for step in steps if solver.opened(step)]


def spread_over_sites(frame, count, among=True):
    """That many rows, taken from the sites in turn."""
    own = frame[pd.Series(among, frame.index)]
    return own.groupby("site").cumcount().sort_values(kind="stable").index[:count]


@pytest.mark.parametrize("family", ["gaussian", "cox"])
@pytest.mark.parametrize("reference", ["attic", "east"])
def test_nine_patients_are_refused_by_name_and_ten_pass(family, reference):
    frame, keys = cohort(family), {"reference": {"ward": reference}}
    rare = spread_over_sites(frame, 10, frame.y > 0)
    frame.loc[rare[:9], "ward"] = "attic"
    text, opened = refusal(family, frame, keys, ATTIC)
    assert text.startswith("fewer than 10 patients have the category 'attic' of 'ward'")
    assert ("(or any other)" in text, ".columns" in text, opened) == (True, True, ["cells"])
    frame.loc[rare, "ward"] = "attic"
    assert fit(family, frame, keys, ATTIC)["age"][1] > 0


@pytest.mark.parametrize("usual", [0, 37, 100])
def test_a_number_with_a_few_rows_off_its_usual_value(usual):
    frame = cohort("binomial").assign(extra=float(usual))
    frame.loc[spread_over_sites(frame, 6), "extra"] = np.arange(6) + 50.0
    text, opened = refusal("binomial", frame, {}, NUMBER)
    assert ("fewer than 10 patients have a value of 'extra'" in text, opened) == (True, ["cells"])


@pytest.mark.parametrize("sites", ["fixed", "ignored"])
@pytest.mark.parametrize("holders", [1, 2])
def test_a_category_of_one_or_two_sites(sites, holders):
    frame = cohort("binomial", sites=5)
    frame.loc[(frame.site < holders) & (frame.index % 2 == 0), "ward"] = "attic"
    text, opened = refusal("binomial", frame, {"sites": sites}, ATTIC)
    assert text.startswith("only one or two sites have the category 'attic' of 'ward'")
    assert opened == ["cells"]


@pytest.mark.parametrize("why", ["no events", "the whole site"])
def test_only_the_sites_where_the_term_and_the_outcome_vary_count(why):
    frame = cohort("binomial", sites=5)
    frame.loc[(frame.site < 3) & (frame.index % 2 == 0), "ward"] = "attic"
    frame.loc[frame.site == 0, "y" if why == "no events" else "ward"] = (
        0 if why == "no events" else "attic"
    )
    assert "within only one or two sites" in refusal("binomial", frame, {}, ATTIC)[0]
    assert fit("binomial", frame, {"sites": "ignored"}, ATTIC)["age"][1] > 0


@pytest.mark.parametrize(("family", "rare"), [("binomial", 0), ("binomial", 1), ("cox", 1)])
def test_a_few_of_one_outcome_within_a_category(family, rare):
    frame = cohort(family)
    frame.loc[frame.ward == "west", "y"] = 1 - rare
    frame.loc[spread_over_sites(frame, 4, frame.ward == "west"), "y"] = rare
    text, opened = refusal(family, frame)
    assert text.startswith("among those with the category 'west' of 'ward', fewer than 10 patients")
    assert opened == ["cells", "cohort"]


def test_the_verdicts_do_not_describe_a_patient_who_is_alone_in_a_category():
    frame = cohort("cox").assign(flag=lambda f: (f.index % 2) * 1.0)
    frame.loc[0, "ward"], seen = "attic", []
    for flag, y, months in ((0.0, 0, 2.0), (1.0, 1, 20.0)):
        frame.loc[0, ["flag", "y", "months"]] = flag, y, months
        solver = solved("cox", frame, {"interactions": [["ward", "flag"]]}, ATTIC | flags("flag"))
        seen.append({name: values.tolist() for name, values in solver.opened("cells")[0].items()})
    assert seen[0] == seen[1]


def test_two_columns_that_differ_in_a_few_patients():
    frame = cohort("gaussian")
    frame["extra"] = frame.age.where(~frame.index.isin(spread_over_sites(frame, 9)), 51.5)
    text, opened = refusal("gaussian", frame, {}, NUMBER)
    assert text.startswith("'age' and 'extra' say the same except for fewer than 10 patients")
    assert opened == ["cells"]


@pytest.mark.parametrize(("rest", "is_refused"), [(1, True), (9, True), (30, False)])
def test_flags_that_leave_a_few_patients_over(rest, is_refused):
    frame = cohort("gaussian")
    group = pd.Series(frame.index % 3).where(~frame.index.isin(spread_over_sites(frame, rest)))
    frame = frame.assign(**{name: (group == n) * 1.0 for n, name in enumerate("abc")})
    solver = solved("gaussian", frame, {}, flags(*"abc"))
    assert (bool(solver.obstacles()), bool(solver.opened("newton"))) == (is_refused, not is_refused)


@pytest.mark.parametrize("column", ["age", "y", "years"])
def test_no_row_may_dominate_a_term_the_outcome_or_the_weights(column):
    frame = cohort("poisson").assign(years=lambda f: 1.0 + f.index % 3)
    study = {"exposure": "years"}, {"years": {"range": [1, 3]}}
    frame.loc[5, column] = 9999
    text, opened = refusal("poisson", frame, *study)
    assert (text.startswith(f"{column!r} has a value too large"), opened) == (True, ["cells"])


def test_a_skewed_measurement_passes():
    frame = cohort("binomial").assign(extra=np.random.default_rng(0).lognormal(1, 1.2, 600))
    expected = pooled("binomial", frame, design(frame).assign(extra=frame.extra))
    assert_same(fit("binomial", frame, {}, NUMBER), expected)


def test_a_sum_that_one_rows_weight_would_dominate_shows_nothing():
    plan, rows = prepared("poisson", cohort("poisson"), {"columns": ["age"], "sites": "ignored"})
    fields = unmasked.coordinated(plan, rows)[0].opened("newton")[-1]
    site = ExactSite(family_of(plan), SimpleNamespace(plain=rows[0]))
    for slope, is_shown in ((0.04, True), (0.4, False)):
        sent = site.newton(fields | {"coefficients": np.array([slope])}, {})
        values = [join(each, 3).astype(float) for each in sent.values()]
        assert {*np.isfinite(np.concatenate(values))} == {is_shown}


def test_a_logistic_fit_stops_before_its_sums_rest_on_the_rows_at_a_boundary():
    frame = cohort("binomial", 90).assign(extra=np.random.default_rng(0).uniform(0, 100, 90))
    frame["y"] = (frame.extra > 50) * 1
    keys = {"columns": ["extra"], "rounds": 30}
    steps = [
        len(solved("binomial", frame, keys | more, NUMBER).opened("newton")) for more in ({}, OFF)
    ]
    assert steps[0] < steps[1]
    assert refusal("binomial", frame, keys, NUMBER)[0].startswith("'extra' predicts 'y' perfectly")


def test_a_model_with_too_many_terms_for_its_patients():
    frame, rng = cohort("gaussian", rows=120), np.random.default_rng(0)
    more = {f"x{number:02}": rng.normal(size=120) for number in range(20)}
    text, opened = refusal(
        "gaussian", frame.assign(**more), {}, dict.fromkeys(more, NUMBER["extra"])
    )
    assert (text.startswith("a model of 24 terms needs 125 patients"), opened) == (True, ["cells"])


def _sharing_two_patients(family):
    frame = cohort(family)
    rows = spread_over_sites(frame, 118)
    return frame.assign(a=frame.index.isin(rows[:60]) * 1.0, b=frame.index.isin(rows[58:]) * 1.0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pair_that_few_share_changes_no_estimate_and_errors_by_under_two_percent(family):
    frame = _sharing_two_patients(family)
    found = fit(family, frame, {}, flags("a", "b"))
    for term, (estimate, error) in pooled(
        family, frame, design(frame).join(frame[["a", "b"]])
    ).items():
        assert found[term][0] == pytest.approx(estimate, abs=0.01 * error)
        assert found[term][1] == pytest.approx(error, rel=0.02)


def test_the_hessians_do_not_count_the_patients_whom_a_pair_shares():
    frame, keys = _sharing_two_patients("gaussian"), {"columns": ["a", "b"], "sites": "ignored"}

    def error(more):
        sums = solved("gaussian", frame, keys | more, flags("a", "b")).opened("newton")
        entries = [join_matrix(each["hessian"], 3)[1, 2] for each in sums if not each["coarse"]]
        return np.mean(entries) + 60 * 60 / 600 - 2

    assert error(OFF) == pytest.approx(0, abs=1e-6)
    assert np.linalg.norm([error({}) for _ in range(9)]) / 3 > 0.15


@pytest.mark.parametrize("family", ["binomial", "cox"])
def test_a_few_rows_with_a_gap_are_left_out_but_never_counted(family):
    frame = cohort(family)
    frame.loc[spread_over_sites(frame, 3), "age"] = np.nan
    solver = solved(family, frame)
    (total,), results = solver.opened("cohort"), solver.results()
    assert not total["flow"][:4].any()
    assert not join(total["gaps"], 3).any()
    cells = {row[0]: row[1] for part in results if isinstance(part, Table) for row in part.rows}
    assert cells["Left out, for lack of a value that the model needs"] == "under the limit"
    assert "Rows in the sites' files" not in cells
    figures = next(part for part in results if isinstance(part, Headline)).figures
    # The curves of `cox` count all patients and events, so the model's own counts are blurred.
    assert [number.startswith("about") for number, _ in figures] == [family == "cox"] * 2
    assert (join(total["moments"], 3)[0, 0] == 597) == (family != "cox")


def test_gaps_that_many_patients_and_sites_have_are_counted():
    frame = cohort("gaussian")
    frame.loc[spread_over_sites(frame, 40), "age"] = np.nan
    rows = [
        list(row) for p in solved("gaussian", frame).results() for row in getattr(p, "rows", ())
    ]
    assert ["Rows in the sites' files", "600"] in rows
    assert ["age", "40", "40"] in rows


@pytest.mark.parametrize("family", ["binomial", "cox"])
@pytest.mark.parametrize("attack", ["rows_from_sums", "rows_from_the_model", "one_sites_category"])
def test_each_attack_wins_without_the_tests_and_finds_nothing_with_them(family, attack):
    lab = SimpleNamespace(study=prepared(family, cohort(family))[0], backend="masked")
    (found,) = getattr(small_groups, attack)(lab)
    assert min(found.control.more["by_way"].values()) >= found.needed
    assert found.defended.score == 0


def test_init_merges_or_leaves_out_what_would_be_refused(command, tmp_path):
    frame = cohort("cox").assign(grade=lambda f: f.index % 3, smoker=0)
    for column, value, first in (("grade", 3, 0), ("smoker", 1, 30)):
        rows = spread_over_sites(frame, first + 30)[first:]
        frame.loc[rows, column], frame.loc[rows, "y"] = value, [1] * 4 + [0] * 26
    frame["grade"] = frame.grade.map(dict(enumerate(["low", "middle", "high", "severe"])))
    study = draft(command, tmp_path, "cox", frame)
    assert sorted(study["cox.columns"]) == ["age", "grade", "platelets", "ward"]
    categories = study["data.columns.grade.categories"]
    assert (len(categories), sum("any other" in each for each in categories)) == (3, 1)
    assert "severe" not in (tmp_path / "study.toml").read_text()
    assert command("simulate", "study.toml", "--out", "run")[0] == 0
