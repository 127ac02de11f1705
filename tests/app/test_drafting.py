from pathlib import Path

import numpy as np

from secure_fed import Study
from secure_fed.app.drafting.draft import draft_study, site_names
from tests import examples


def test_each_column_is_drafted_as_what_it_is(tmp_path):
    rng = np.random.default_rng(0)
    rows = [["id", "code", "flag", "chol", "visits", "cost", "same", "label"]]
    for number in range(100):
        chol = 0 if number % 5 == 0 else round(rng.normal(240, 40))
        amounts = [chol, rng.poisson(4), rng.integers(10**7)]
        rows.append([number, f"{number % 4}.0", number % 2, *amounts, "x", number % 3])
    sites = [examples.write_csv(tmp_path / f"{name}.csv", rows) for name in "abc"]
    remarks = draft_study(sites, None, None, tmp_path / "study.toml")
    study = Study.load(tmp_path / "study.toml")
    columns = study["data.columns"]
    assert list(columns) == ["code", "flag", "chol", "visits", "cost"]
    assert columns["code"]["categories"] == ["0", "1", "2", "3"]
    assert columns["flag"]["range"] == [0, 1]
    assert (columns["chol"]["missing"], columns["visits"]["missing"]) == (["0"], [])
    assert len(remarks) == 3
    assert (study["method"], study["data.reviewed"], study["evaluation.holdout"]) == (
        "copa-dg",
        False,
        0.2,
    )


def test_a_target_with_a_test_part_is_scored_on_it(image_study, tmp_path):
    arrays = examples.bars(0, (40, 30), False)
    np.savez(tmp_path / "two.npz", x_train=arrays["x"], x_test=arrays["x"], y_test=arrays["y"])
    sites = [tmp_path / f"{name}.npz" for name in "abc"]
    draft_study(sites, tmp_path / "two.npz", None, tmp_path / "two.toml")
    study = Study.load(tmp_path / "two.toml")
    assert study["evaluation.path"] == tmp_path / "two.npz"
    assert (study["data.image_size"], study["data.channels"]) == (40, 3)


def test_site_names_are_distinct_and_safe_as_folders():
    paths = ["north/data.csv", "south/data.csv", "coordinator.csv", "St. Anna (2).csv", "...csv"]
    names = ["north-data", "south-data", "coordinator-2", "St. Anna _2_", "site"]
    assert site_names([Path(path) for path in paths]) == names
