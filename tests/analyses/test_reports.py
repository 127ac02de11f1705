"""What the people of a study read: the page to sign, a site's warnings, and the report."""

import html
import json
import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import tomlkit

from benchmarks import unmasked
from secure_fed import InputError, Study, simulate
from secure_fed.clients.dataset import load_site_data
from secure_fed.learning.final_model import check_final_model
from secure_fed.learning.tensor_files import pack, read_tensors
from secure_fed.methods import Table
from secure_fed.plan.model_file import FORMAT
from secure_fed.protocols.errors import ViolationError
from secure_fed.reports.site import write_site_pages
from tests.analyses.cohorts import (
    COLUMNS,
    OUTCOMES,
    cohort,
    design,
    fit,
    prepared,
    with_intercepts,
)


def written(folder, family, frame, **sections):
    """A study that is written by hand, and its sites' files."""
    sites = {}
    for site, part in frame.groupby("site"):
        part.drop(columns="site").to_csv(folder / f"s{site}.csv", index=False)
        sites[f"s{site}"] = {"path": f"s{site}.csv", "rows": len(part)}
    data = OUTCOMES[family] | {"kind": "table", "columns": COLUMNS, "reviewed": True}
    data |= {"patient": "patient"} if "patient" in frame else {}
    keys = {"method": "cox" if family == "cox" else "glm", "sites": sites, "data": data}
    (folder / "study.toml").write_text(tomlkit.dumps(keys | sections))
    return Study.load(folder / "study.toml")


def text_of(page):
    body = re.sub(r"(?s)<style>.*</style>", "", page.read_text())
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


def test_the_page_to_sign_states_the_model_and_only_the_columns_that_it_uses(command, tmp_path):
    keys = {"columns": ["platelets"], "curves": ["ward"]}
    written(tmp_path, "cox", cohort("cox"), cox=keys)
    assert command("plan", "study.toml", "--html", "plan.html")[0] == 0
    page, printed = text_of(tmp_path / "plan.html"), command("plan", "study.toml")[1]
    for text in (page, printed):
        assert "The model's terms are: platelets." in text
        assert not re.search(r"\bage\b", text)
    assert "ward splits the curves" in page
    written(tmp_path, "binomial", cohort("binomial"), glm={"interactions": [["age", "ward"]]})
    made = json.loads(command("plan", "study.toml", "--json")[1])
    assert made["terms"][-2:] == ["age:ward=north", "age:ward=west"]
    assert "logistic regression of y = 1. Each site has its own intercept" in made["description"][0]


def test_a_site_with_no_rows_is_told_and_the_report_does_not_claim_it(command, tmp_path):
    frame = cohort("binomial", sites=4).astype({"y": "Int64"})
    frame.loc[frame.site == 3, "platelets"] = np.nan
    frame.loc[frame.index[frame.site == 0][:9], "y"] = None
    frame.loc[frame.index[frame.site == 1][:20], "age"] = np.nan
    written(tmp_path, "binomial", frame)
    lost = (frame.site == 3).sum()
    told = f"this site would give no rows: the model would use none of its {lost}, "
    told += f"since {lost} lack 'platelets'"
    assert re.search(f"warn +data +{told}", command("doctor", "study.toml", "--data", "s3.csv")[1])
    assert f"site s3: {told}" in command("plan", "study.toml", "--trial")[2]
    status, _, warned = command("simulate", "study.toml", "--out", "run")
    assert (status, f"s3.csv: {told}" in warned) == (0, True)
    page, used = text_of(tmp_path / "run/report.html"), frame.dropna()
    assert "from 3 of the study's 4 sites" in page
    assert f"{len(used)} patients {used.y.sum()} events" in page
    assert ("across" in page, "sent by the sites" in page) == (False, False)
    assert (
        "Left out, for lack of an outcome under the limit Left out, for lack of a value that the "
        f"model needs under the limit Rows in the analysis {len(used)}"
    ) in page  # each is of one or two sites
    assert "lack only it platelets under the limit under the limit age under the limit" in page


@pytest.mark.parametrize(("left", "how_many"), [(0, "no rows"), (4, "fewer than 10 patients")])
def test_the_error_names_the_column_whose_gaps_emptied_a_category(left, how_many):
    frame = cohort("gaussian")
    frame.loc[frame.index[frame.ward == "west"][left:], "platelets"] = np.nan
    frame.loc[frame.index[frame.ward != "west"][::2], "age"] = np.nan  # the costliest overall
    with pytest.raises(InputError) as refused:
        fit("gaussian", frame)
    assert str(refused.value).startswith(
        f"gaps in 'platelets' leave {how_many} that have the category 'west' of 'ward'"
    )


def test_rows_after_a_patients_event_are_refused_until_the_study_says_what_they_are(tmp_path):
    once = cohort("cox").rename_axis("patient").reset_index()
    frame = pd.concat([once, once.assign(months=once.months + 1)])
    plan = written(tmp_path, "cox", frame).compiled.plan
    with pytest.raises(InputError, match=r"s0\.csv: \d+ patients have a row .* set cox\.repeats"):
        load_site_data(plan, "s0", tmp_path / "s0.csv")
    plan = written(tmp_path, "cox", frame, cox={"repeats": "last-row"}).compiled.plan
    assert len(load_site_data(plan, "s0", tmp_path / "s0.csv").train) == (frame.site == 0).sum()


def test_a_main_effect_beside_an_interaction_says_where_it_holds():
    frame = cohort("gaussian")
    results = unmasked.run(*prepared("gaussian", frame, {"interactions": [["age", "ward"]]}))[0]
    table = next(part for part in results if isinstance(part, Table))
    rows, mean = {name: cells for name, *cells in table.rows}, float(f"{frame.age.mean():.3g}")
    assert {"age, where ward = east", "platelets", "ward=west, where age = 0"} <= rows.keys()
    x = design(frame)
    x = x.assign(**{f"age:{w}": (x.age - mean) * x[w] for w in ("ward=north", "ward=west")})
    expected = sm.OLS(frame.y, with_intercepts(x, frame)).fit()
    estimate, interval, _ = rows[f"ward=west, where age = {mean:g}"]
    shown = list(map(float, [estimate, *interval.split(" to ")]))
    ends = expected.conf_int().loc["ward=west"]
    assert shown == pytest.approx([expected.params["ward=west"], *ends], abs=0.008)


def test_a_site_gets_the_tables_with_the_model_and_writes_no_other_file(tmp_path):
    study = written(tmp_path, "cox", cohort("cox"))
    run, plan = simulate(study, tmp_path / "run", progress=False), study.compiled.plan
    tensors, notes = read_tensors(run.path / "model.safetensors", FORMAT)
    strays = [
        {"type": "Listing", "text": "x", "file": name} for name in ("policy.toml", "../a.csv")
    ]
    notes["published"]["results"] += strays
    check_final_model(plan, model := pack(tensors, notes))
    (folder := next(run.path.rglob("s0/ledger.sqlite")).parent).joinpath(
        "model.safetensors"
    ).write_bytes(model)
    before = set(folder.iterdir())
    write_site_pages(plan, "s0", folder, load_site_data(plan, "s0", tmp_path / "s0.csv"))
    tables = {
        path.name for path in set(folder.iterdir()) - before if path.suffix in (".csv", ".toml")
    }
    stems = "coefficients", "covariance", "fit", "medians", "survival", "tests"
    assert tables == {f"{stem}.csv" for stem in stems}
    for name in tables:
        assert (folder / name).read_text() == (run.path / name).read_text()
    assert {"Hazard", "Survival", "Flow"} <= {*text_of(folder / "report.html").split()}
    notes["published"]["results"].append({"type": "Curves", "curves": "none"})
    with pytest.raises(ViolationError):
        check_final_model(plan, pack(tensors, notes))
