"""GALA's two predictors: every total rests on three sites or more, and IGD runs at every size."""

import json

import pytest
import torch

from secure_fed import InputError
from secure_fed.audit.verify import audit
from secure_fed.clients.policy import Policy
from tests import examples
from tests.coordinator.test_aggregation import WEIGHT, close, recorded
from tests.simulation.recording import metrics_of

GALA = {"method": "gala", "gala.warmup": 0.0, "rounds": 2}
SITES = {"gala.groups": "sites"}
DP = {"privacy.epsilon": 8}


@pytest.mark.parametrize(
    ("sites", "absent", "keys", "adding"),
    [
        (3, None, {}, ["abc"] * 2),
        (3, None, {"gala.igd": "paper"}, ["abc"] * 2),
        (3, None, DP, ["abc"]),
        (3, None, DP | {"gala.igd": "paper"}, ["abc"]),
        (5, "b", {}, ["abcde"] * 2),
        (5, "b", DP, ["abcde"]),
        (6, None, {}, ["abcdef"] * 2),
        (6, None, SITES, ["abc", "def"]),
        (7, None, SITES | DP, ["abc", "defg"]),
        (9, "b", SITES, ["def", "ghi"]),
    ],
    ids=str,
)
def test_who_adds_to_each_total_and_what_igd_makes_of_them(tmp_path, sites, absent, keys, adding):
    lost = [{"site": absent, "round": 1, "step": "update"}] if absent else []
    keys = GALA | keys | {"aggregation.threshold": sites - len(lost), "simulation.dropouts": lost}
    # With no weight decay, only a loss that is not zero moves the extractor on the target.
    keys |= {"training.weight_decay": 0.0}
    tap = recorded(examples.table_study(tmp_path, sites), tmp_path / "run", keys)
    sent = {site: values for (site, *at), values in tap.values.items() if at == [1, "heads"]}
    found = ["".join(s for s in sorted(sent) if sent[s][name].any()) for name in sent["a"]]
    assert sorted(found) == adding
    before, after = (tap.inputs["a", *at].model for at in ((1, "heads"), (2, "update")))
    total = sum(sum(values.values()) for values in sent.values())
    close(after["head"], before["head"] + total / len("".join(adding)))
    assert not torch.equal(after[WEIGHT], before[WEIGHT])


@pytest.mark.parametrize(
    ("sites", "threshold", "advice"),
    [(5, 5, "need six sites"), (7, 6, "threshold to 7"), (9, 7, "threshold to 8")],
)
def test_groups_of_sites_are_refused_unless_two_pods_stay_whole(tmp_path, sites, threshold, advice):
    study = examples.table_study(tmp_path, sites)
    with pytest.raises(InputError, match=advice):
        study.replace(GALA | SITES | {"aggregation.threshold": threshold})


def test_a_group_sum_that_would_split_a_pod_stays_closed(tmp_path):
    lost = [{"site": "b", "round": 1, "step": "heads"}]
    keys = GALA | SITES | {"aggregation.threshold": 8, "simulation.dropouts": lost, "rounds": 1}
    study = examples.table_study(tmp_path, 9).replace(keys)
    assert not study.compiled.plan.steps[2].sums  # no plain sum can take its place
    examples.run(study, tmp_path / "run")
    failures = [s["failure"] for s in metrics_of(tmp_path / "run")["steps"] if s["failure"]]
    assert failures == ["the dropouts split a pod or emptied a group"]
    assert audit(tmp_path / "run").ok


def test_a_site_is_told_of_groups_and_its_policy_must_allow_the_smallest_pod(command, tmp_path):
    study = examples.table_study(tmp_path, 8).replace(GALA)
    Policy().check(study.compiled.plan)
    grouped = study.replace(SITES).compiled.plan
    Policy(min_threshold=4).check(grouped)
    for policy in (Policy(), Policy(min_threshold=5)):
        with pytest.raises(InputError, match="groups of as few as 4 sites"):
            policy.check(grouped)
    asked = "plan", "study.toml", "--set", "method=gala", "--set", "gala.groups=sites"
    fields = json.loads(command(*asked, "--json")[1])["site_fields"]
    assert {each["smallest_cohort"] for each in fields if each["step"] == "heads"} == {4}


def test_on_fixed_features_the_keys_of_igd_are_no_part_of_the_plan(table_study, tmp_path):
    study = table_study.replace({"method": "gala", "model.name": "linear", "rounds": 1})
    changed = study.replace({"gala.head_epochs": 3, "gala.igd_weight": 0.7, "gala.warmup": 0.0})
    assert study.digest == changed.digest
    assert examples.run(study, tmp_path / "one") == examples.run(changed, tmp_path / "other")
    assert audit(tmp_path / "one").ok
