"""The widths that `plan` predicts, and those that `sweep` measures."""

import json

import pandas as pd
import pytest
import tomlkit

from secure_fed.analyses.forecast import forecast
from secure_fed.analyses.widths import intervals_in
from secure_fed.study.study import at_epsilon
from tests.analyses.plans import DATA, chapters_of, cox, glm, study_of, table, trial


def written(folder, rows, analyses, **keys):
    study = study_of(folder, trial(rows), analyses, **keys)
    (folder / "study.toml").write_text(tomlkit.dumps(study.as_written))
    return study


@pytest.mark.parametrize(
    "analysis",
    [
        glm("a", "died ~ arm + age"),
        pytest.param(glm("a", "weight ~ arm + age", where="sex == 'male'"), marks=pytest.mark.slow),
        pytest.param(cox("a", "arm + age"), marks=pytest.mark.slow),
    ],
)
def test_the_predicted_widths_are_near_the_real_ones(tmp_path, analysis):
    columns = DATA["columns"] | {"age": {"range": [10, 110]}, "weight": {"range": [45, 115]}}
    exact = study_of(tmp_path, trial(9000), [analysis], data=DATA | {"columns": columns})
    private = at_epsilon(exact, 2.0)
    real, noised = (
        {each.term: each.width for each in intervals_in(chapters_of(s)[0]["a"].results)}
        for s in (exact, private)
    )
    predicted = forecast(private.compiled.plan)
    assert [each.term for each in predicted] == ["arm=new", "age"]
    for each in predicted:
        assert each.width_without_dp == pytest.approx(real[each.term], rel=0.2)
        assert each.width == pytest.approx(noised[each.term], rel=0.3)
        assert each.width > 1.03 * each.width_without_dp


def test_plan_predicts_without_reading_data_and_names_what_has_no_form(command, tmp_path):
    written(tmp_path, 3000, [table("t", "~ age"), glm("g", "died ~ arm")])
    for path in tmp_path.glob("*.csv"):
        path.unlink()
    status, out, _ = command("plan", "study.toml", "--epsilon", "0.05,8", "--json")
    found = {(w["term"], w["epsilon"]): w["width"] for w in json.loads(out)["interval_widths"]}
    assert (status, found["arm=new", 0.05]) == (0, None)
    assert 0.29 < found["arm=new", 8] < 0.6  # without DP it is 3.92 · 4 / √3000, or 0.286
    assert 0.9 < found["mean of age", 8] < 2
    robust = "--set", "analyses.g.errors=robust"
    for words in ("plan", "study.toml", "--epsilon", "3"), ("plan", "study.toml"):
        status, _, error = command(*words, *robust)
        assert (status, "analysis 'g'" in error) == ((2, True) if "3" in words else (0, False))


@pytest.mark.slow
def test_a_sweep_measures_each_width_and_keeps_runs_that_give_none(command, tmp_path):
    written(tmp_path, 3000, [table("t", "~ age"), glm("g", "died ~ arm + age")])
    sweep = "sweep", "study.toml", "--epsilon", "0.05,8,inf", "--seeds", "1", "--out", "sweep"
    status, _, error = command(*sweep, "--set", "analyses.g.errors=robust")
    assert (status, error.count("analysis 'g'")) == (2, 1), error
    for _ in range(2):  # the second time it only reads the runs
        status, _, error = command(*sweep, "--workers", "1")
        assert status == 0, error
    rows = pd.read_csv("sweep/results.csv").query("analysis == 'g'")
    widths = rows[rows.term == "arm=new"].set_index("epsilon").width
    assert 1 < widths[8] / widths[float("inf")] < 2
    assert "analysis 'g'" in rows[rows.epsilon == 0.05].error.item()
    assert (tmp_path / "sweep/report.html").read_text().count("<img") == 2
