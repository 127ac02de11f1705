"""What the coordinator makes of the sums, checked against the sites' own values."""

import pytest
import torch

from secure_fed.protocols.messages import Phase
from tests import examples
from tests.simulation.recording import Recording, metrics_of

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
    keys = {"method": method, "copa.confidence": 0.5, "gala.temperature": 20.0}
    lost = [{"site": site, "round": 1, "step": first} for site in "ab"]
    weighted = recorded(table_study, tmp_path / "weighted", keys)
    even = recorded(table_study, tmp_path / "even", keys | {"simulation.dropouts": lost})
    values = [weighted.values[site, 1, first][first] for site in "abcd"]
    if method == "copa":
        scores = torch.cat(values) / sum(values)
    else:
        target = weighted.inputs["a", 1, "update"].notes["target_centroids"]
        scores = 20 * torch.stack([(centroids * target).sum() for centroids in values])
    u = (scores - scores.mean()).exp().clamp(0.5, 2)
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


@pytest.mark.parametrize(
    ("sites", "absent", "adding", "grouped"),
    [
        (3, None, "abc", True),
        (4, None, "abcd", True),
        (4, "b", "abcd", False),
        (6, "b", "cdef", True),
    ],
)
def test_galas_head_comes_from_its_groups(tmp_path, sites, absent, adding, grouped):
    lost = [{"site": absent, "round": 1, "step": "update"}] if absent else []
    keys = {"method": "gala", "gala.warmup": 0.0, "simulation.dropouts": lost}
    tap = recorded(examples.table_study(tmp_path, sites), tmp_path / "run", keys)
    sent = {site: values for (site, *at), values in tap.values.items() if at == [1, "heads"]}
    assert {len(values) for values in sent.values()} == {2 if grouped else 1}
    assert "".join(site for site in sorted(sent) if sum(sent[site].values()).any()) == adding
    before, after = tap.inputs["a", 1, "heads"].model, tap.inputs["a", 2, "centroids"].model
    total = sum(sum(values.values()) for values in sent.values())
    close(after["head"], before["head"] + total / len(adding))
    assert torch.equal(after[WEIGHT], before[WEIGHT]) != grouped  # IGD needs two groups


def test_a_group_sum_that_would_split_a_pod_stays_closed(table_study, tmp_path):
    lost = [{"site": "b", "round": 1, "step": "heads"}]
    examples.run(table_study, tmp_path / "run", {"method": "gala", "simulation.dropouts": lost})
    failures = [
        step["failure"] for step in metrics_of(tmp_path / "run")["steps"] if step["failure"]
    ]
    assert failures == ["the dropouts split a pod or emptied a group"]
