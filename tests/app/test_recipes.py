"""`init --epsilon` and `init --private-target`."""

import numpy as np
import pytest

from secure_fed import Study
from secure_fed.app.drafting.draft import draft_study
from tests import examples


def tables(folder):
    paths = [examples.write_csv(folder / f"{n}.csv", examples.table_rows(n)) for n in range(3)]
    return [word for path in paths for word in ("--site", path)] + ["--label", "outcome"]


@pytest.mark.parametrize(
    ("side", "rows", "epsilon", "method", "network"),
    [
        (16, 30, 1, "centroids", "hog"),
        (16, 600, 1, "fedsgd", "hog"),
        (16, 600, 0.1, "centroids", "hog"),
        (70, 30, 1, "centroids", "dinov2-small"),
    ],
)
def test_the_recipe_follows_the_images_and_the_budget(
    tmp_path, side, rows, epsilon, method, network
):
    *sites, target = paths = [tmp_path / f"{number}.npz" for number in range(4)]
    for number, path in enumerate(paths):
        np.savez(path, **examples.bars(number, (side, side), False, count=rows))
    remarks = draft_study(sites, target, None, tmp_path / "study.toml", epsilon=epsilon)
    study = Study.load(tmp_path / "study.toml")
    found = study["method"], study["model.name"], study["privacy.epsilon"], study["privacy.noise"]
    assert found == (method, network, epsilon, "own")
    assert study._plan.adapts
    assert remarks == [
        f"at ε = {epsilon} the study uses {method} on {network}; its comments say why"
    ]
    assert f"about {rows:,} rows a class" in (tmp_path / "study.toml").read_text()
    for other in ("copa", "gala", "fedavg", "centroids", "fedsgd"):
        assert study.replace({"method": other})._plan.model.name == network


def test_a_table_gets_a_linear_model_that_can_share_its_noise(command, tmp_path):
    status, out, _ = command("init", *tables(tmp_path), "--epsilon", 2)
    assert (status, "fedsgd on linear" in out) == (0, True)
    assert Study.load(tmp_path / "study.toml", {"privacy.noise": "shared"})._plan.shares_noise


@pytest.mark.parametrize("epsilon", ["0", "-1", "nan", "inf"])
def test_a_budget_that_is_none_is_refused(command, tmp_path, epsilon):
    status, _, error = command("init", *tables(tmp_path), "--epsilon", epsilon)
    assert (status, f"--epsilon is {epsilon}; give" in error) == (2, True)
    assert not (tmp_path / "study.toml").exists()


@pytest.mark.parametrize("more", [[], ["--epsilon", 1]])
def test_a_draft_holds_nothing_of_a_private_target(command, tmp_path, more):
    arguments, drafts = ["init", *tables(tmp_path), *more, "--target", "t.csv", "--force"], []
    for extra in ([], [["900", "70", "south", "no"]] * 50):
        examples.write_csv(tmp_path / "t.csv", examples.table_rows(9) + extra)
        for flag in ([], ["--private-target"]):
            assert command(*arguments, *flag)[0] == 0
            drafts.append((tmp_path / "study.toml").read_text())
    assert (drafts[0] == drafts[2], drafts[1] == drafts[3]) == (False, True)
    assert Study.load(tmp_path / "study.toml")._plan.private_target
