"""What the coordinator makes of the sums, checked against the sites' own values."""

import pytest
import torch

from secure_fed.protocols.messages import Phase
from tests import examples
from tests.simulation.recording import Recording

WEIGHT = "extractor.dense.weight"
THREE = {"aggregation.threshold": 3}


def close(first, second):
    torch.testing.assert_close(first.double(), second.double(), atol=1e-5, rtol=0)


def recorded(study, folder, keys):
    examples.run(study, folder, keys, tap=(tap := Recording()))
    return tap


def test_fedavg_is_the_mean_weighted_by_declared_rows(table_study, tmp_path):
    rows = dict(zip("abcd", (60_000, 30_000, 20_000, 20_000), strict=True))
    keys = {"method": "fedavg"} | {f"sites.{name}.rows": count for name, count in rows.items()}
    weighted = recorded(table_study, tmp_path / "weighted", keys)
    even = recorded(table_study, tmp_path / "even", {"method": "fedavg"})
    before, after = (weighted.inputs["a", round_, "update"].model for round_ in (1, 2))
    for name in (WEIGHT, "head"):
        mean = sum(n * even.values[site, 1, "update"][name] for site, n in rows.items()) / 130_000
        close(after[name], before[name] + mean)


@pytest.mark.parametrize("phase", Phase)
@pytest.mark.parametrize("step", ["agreement", "update"])
def test_the_mean_head_stays_the_mean_of_the_sites_heads_through_dropouts(
    table_study, tmp_path, step, phase
):
    dropouts = [{"site": "b", "round": 1, "step": step, "phase": phase}]
    tap = recorded(table_study, tmp_path / "run", {"simulation.dropouts": dropouts} | THREE)
    for round_ in (2, 3):
        model = tap.inputs["a", round_, "agreement"].model
        moved = [tap.memories[site, round_, "agreement"].get("head", 0) for site in "abcd"]
        close(model["head"], model["initial_head"] + sum(moved) / 4)
    folded = step == "agreement" or phase in (Phase.CONSISTENCY_CHECK, Phase.UNMASKING)
    assert ("head" in tap.memories["b", 2, "agreement"]) == folded


def test_heads_roll_back_when_a_sum_is_signed_but_never_opens(table_study, tmp_path):
    dropouts = [{"site": site, "round": 1, "step": "update", "phase": "unmasking"} for site in "ab"]
    tap = recorded(table_study, tmp_path / "run", {"simulation.dropouts": dropouts} | THREE)
    assert not any("head" in tap.memories[site, 2, "agreement"] for site in "abcd")
    first, second = (tap.inputs["a", round_, "agreement"].model_digest for round_ in (1, 2))
    assert first == second


@pytest.mark.parametrize(("method", "first"), [("copa", "agreement"), ("gala", "centroids")])
def test_sites_weigh_their_own_updates_and_fall_back_to_even(table_study, tmp_path, method, first):
    keys = {
        "method": method,
        "copa.confidence": 0.5,
        "gala.temperature": 20.0,
        "aggregation.threshold": 3,
    }
    lost = [{"site": site, "round": 1, "step": first} for site in "ab"]
    weighted = recorded(table_study, tmp_path / "weighted", keys)
    even = recorded(table_study, tmp_path / "even", keys | {"simulation.dropouts": lost})
    values = torch.stack([weighted.values[site, 1, first][first] for site in "abcd"])
    step = table_study.replace(keys).compiled.plan.steps[0].sums[0].resolution
    summed = step * (values / step).round()
    if method == "copa":
        scores, mean = summed[:, 0] / summed.sum(), 1 / 4
    else:
        target = weighted.inputs["a", 1, "update"].notes["target_centroids"]
        scores, mean = 20 * (values * target).sum((1, 2)), 20 * (summed.mean(0) * target).sum()
    u = (scores - mean).exp().clamp(0.5, 2)
    assert u.std() > 1e-3
    for site, weight in zip("abcd", u, strict=True):
        key = site, 1, "update"
        close(weighted.values[key][WEIGHT], weight * even.values[key][WEIGHT])


def test_running_statistics_go_unweighted(image_study, tmp_path):
    keys = {"method": "fedavg", "rounds": 1}
    even = recorded(image_study, tmp_path / "even", keys).values["a", 1, "update"]
    heavy = recorded(image_study, tmp_path / "heavy", keys | {"sites.a.rows": 160}).values[
        "a", 1, "update"
    ]
    close(heavy[WEIGHT], 2 * even[WEIGHT])
    close(heavy["extractor.norm1.running_var"], even["extractor.norm1.running_var"])
    assert not any("num_batches" in name for name in heavy)
