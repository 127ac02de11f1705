import json
import math

import pytest

from benchmarks.studies import DATA, digits_study, made_up_study
from secure_fed.app.review.attack import run_attacks
from secure_fed.privacy.randomness import SecureRandom
from secure_fed.study.study import load_study
from secure_fed.threat_models import masking, membership, reuse, traps
from secure_fed.threat_models.lab import Lab
from tests.browser import check_page

# What the design promises to stop, and the code with which a site does so, if it refuses.
STOPPED = {
    "inversion-of-one-update": None,
    "inversion-with-dp": None,
    "group-sums": None,
    "groups-of-two": None,
    "agreement-grid": None,
    "public-dither": None,
    "held-out-sums": None,
    "held-out-metrics": None,
    "ordinary-dropout": None,
    "staged-dropout": None,
    "different-models": None,
    "both-secrets": "out-of-order",
    "swapped-keys": "forged",
    "invented-sites": "forged",
    "reused-mask": "replayed",
    "recomputed-retry": None,
    "reused-early-keys": "missing-keys",
    "failed-step": "bad-broadcast",
    "unopened-step": None,
    "partial-history": None,
    "ckks-oracle": "bad-sum",
    "ckks-key-recovery": None,
    "canaries": None,
    "crafted-first-model": "bad-broadcast",
    "forged-total": "bad-total",
}
# What it admits, and the setting that stops it.
ADMITTED = {
    "ckks-collusion": 'aggregation.backend = "masked"',
    "trap-model": "privacy.epsilon = 3",
    "poisoning": None,
}


def check(folder):
    found = {attack["name"]: attack for attack in json.loads((folder / "attacks.json").read_text())}
    for name, code in STOPPED.items():
        assert (found[name]["control_succeeded"], found[name]["defended_succeeded"]) == (
            True,
            False,
        ), name
        assert code is None or code in found[name]["figures"]["defended"]["refusals"]
    for name, setting in ADMITTED.items():
        assert (found[name]["defended_succeeded"], found[name]["stopped_by"]) == (True, setting), (
            name
        )
    assert "holds real rows" in (folder / "report.html").read_text()
    return found


@pytest.mark.slow
def test_the_whole_command_on_a_table(command, tmp_path):
    made_up_study(tmp_path, sites=4, columns=30)
    assert command("attack", "study.toml", "--out", "attacks")[0] == 0
    check(tmp_path / "attacks")
    assert command("attack", "study.toml", "--out", "attacks")[0] == 2
    check_page(tmp_path / "attacks/report.html")


@pytest.mark.parametrize("sites", [3, 4])
def test_the_lies_fail_in_one_round_trip_and_in_three(tmp_path, sites):
    path, keys = made_up_study(tmp_path, sites, columns=30), {"aggregation.threshold": 3}
    lab = Lab(load_study(path, keys, with_data=True).compiled.plan)
    codes = {"different-models": "different-broadcast", "both-secrets": "both-shares"}
    for finding in (*masking.lies(lab), *reuse.secrets_used_twice(lab)):
        assert finding.succeeded(finding.control), finding.name
        assert not finding.succeeded(finding.defended), finding.name
        if sites > 3 and finding.name in codes:
            assert codes[finding.name] in finding.defended.refusals


@pytest.mark.parametrize(("fixture", "name"), [("table_study", "linear"), ("image_study", "hog")])
def test_a_small_network_stands_in_for_fixed_features(request, fixture, name):
    keys = {"method": "fedsgd", "model.name": name, "privacy.epsilon": 1, "privacy.noise": "shared"}
    lab = Lab(request.getfixturevalue(fixture).replace(keys).compiled.plan)
    assert f"stands in for {name}" in lab.caveats[0]
    assert "each site adds its own" in lab.caveats[1]
    (finding,) = traps.trap_model(lab)
    assert finding.succeeded(finding.control)
    assert not finding.succeeded(finding.defended)


@pytest.mark.parametrize("method", traps.REPLAYED)
def test_a_crafted_model_wins_on_its_control_and_fails_without_dp(tmp_path, method):
    study = load_study(made_up_study(tmp_path, 3, columns=30), {"method": method}, with_data=True)
    lab, codes = Lab(study.compiled.plan), ["bad-broadcast", "bad-broadcast", "bad-total"]
    attacks = [
        traps.trap_model,
        *[traps.crafted_first_model, traps.forged_total] * (method == "fedavg"),
    ]
    for attack, code in zip(attacks, codes, strict=False):
        (finding,) = attack(lab)
        assert finding.succeeded(finding.control), finding.name
        assert (finding.defended.score, finding.defended.refusals) == (0, (code,))


@pytest.mark.slow
def test_only_dp_stops_a_crafted_step_on_the_target(tmp_path):
    study = load_study(made_up_study(tmp_path, 3, columns=30), {"method": "gala"}, with_data=True)
    (finding,) = traps.trap_model(Lab(study.compiled.plan))
    assert finding.as_json()["stopped_by"] == "privacy.epsilon = 3"


def test_the_canary_bound_passes_the_claim_only_when_the_noise_is_off(image_study, monkeypatch):
    lab = Lab(image_study.replace({"privacy.epsilon": 1}).compiled.plan)
    (honest,) = membership.canaries(lab)
    monkeypatch.setattr(SecureRandom, "add_noise", lambda self, values, deviation: values)
    (broken,) = membership.canaries(lab)
    assert honest.defended.score < honest.needed <= 1 < broken.defended.score


def test_the_lower_bound_matches_its_closed_form():
    p = 0.05 ** (1 / 100)  # all 100 guesses right
    assert membership.epsilon_lower_bound(100, 100, 100, 0) == pytest.approx(math.log(p / (1 - p)))
    assert membership.epsilon_lower_bound(55, 100, 100, 1e-5) == 0


@pytest.mark.slow
@pytest.mark.skipif(not (DATA / "digits").is_dir(), reason=f"no digits in {DATA}")
def test_on_the_digits(tmp_path):
    run_attacks(digits_study(tmp_path, "mnistm").compiled.plan, tmp_path / "attacks")
    assert sum(attack["control_succeeded"] for attack in check(tmp_path / "attacks").values()) >= 15
