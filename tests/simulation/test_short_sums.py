"""A study's sums in fewer round trips, and in fewer bits."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load

from secure_fed.audit.verify import audit
from secure_fed.plan.grid import GRID, MOST_HALVINGS, updates_of
from secure_fed.protocols import fixed_point
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.errors import Code
from secure_fed.protocols.messages import Phase, Position
from secure_fed.protocols.wire import decode
from tests import examples
from tests.clients.hostile import playing, rows_of
from tests.coordinator.test_resume import StopAfterEachStage
from tests.simulation.recording import Recording, entries_of, metrics_of

FEDAVG = {"method": "fedavg", "rounds": 4, "evaluation.holdout": 0.0}
SHORT = {"aggregation.bits": 16}


def trips(study, folder, keys):
    examples.run(study, folder, FEDAVG | keys, tap=(tap := Recording()))
    asked = (decode(packet.envelope)[1] for site, packet in tap.sent if site == "a")
    rounds = Counter(each.position.round for each in asked if each.body.kind() != "SecretRequest")
    assert audit(folder).ok
    return [rounds[number] for number in (1, 2, 3, 4)]


@pytest.mark.parametrize(
    ("threshold", "lost", "expected"),
    [
        (4, "", [3, 1, 1, 1]),
        (4, "b", [3, 3, 1, 1]),
        (3, "", [6, 3, 3, 3]),
        (3, "b", [6, 3, 5, 3]),
        (3, "bc", [6, 1, 5, 3]),
    ],
)
def test_keys_are_made_afresh_only_at_first_after_a_failure_and_to_rejoin(
    table_study, tmp_path, threshold, lost, expected
):
    dropouts = [{"site": site, "round": 2} for site in lost]
    keys = {"aggregation.threshold": threshold, "simulation.dropouts": dropouts}
    assert trips(table_study, tmp_path / "run", keys) == expected


@pytest.mark.parametrize("threshold", [3, 4])
def test_a_dropout_in_any_phase_has_the_effect_that_it_has_in_five(
    table_study, tmp_path, threshold
):
    dropouts = [{"site": "b", "round": 2 * n + 2, "phase": p} for n, p in enumerate(Phase)]
    keys = FEDAVG | {"rounds": 10, "aggregation.threshold": threshold}
    study = table_study.replace(keys | {"simulation.dropouts": dropouts})
    models = {
        examples.run(study, tmp_path / backend, {"aggregation.backend": backend})
        for backend in ("masked", "plain")
    }
    assert len(models) == 1


def test_the_ledger_names_what_rides_on_a_sum_for_the_next(table_study, tmp_path):
    trips(table_study, tmp_path / "run", {"aggregation.threshold": 3})
    ledger = entries_of(tmp_path / "run/sites/a/ledger.sqlite", "a")
    early = [(entry.round, entry.kind) for entry in ledger if "early-" in entry.fields]
    assert early == [(round_, kind) for round_ in (1, 2, 3) for kind in ("Endorsement", "Reveal")]


def test_sixteen_bits_halve_both_directions_and_keep_the_update(table_study, tmp_path):
    study = table_study.replace(FEDAVG | {"model.width": 4096, "aggregation.threshold": 4})
    wide, short = (
        load(examples.run(study, tmp_path / str(bits), {"aggregation.bits": bits}))
        for bits in (32, 16)
    )
    name = "extractor.dense.weight"
    moved = wide[name] - examples.first_model(study.compiled.plan)[name]
    assert (short[name] - wide[name]).norm() < 0.05 * moved.norm()
    before, after = (metrics_of(tmp_path / bits)["steps"][2] for bits in ("32", "16"))
    assert after["bytes_up"] < 0.52 * before["bytes_up"]
    assert after["bytes_down"] < 0.55 * before["bytes_down"] < 0.6 * before["bytes_up"]
    assert audit(tmp_path / "16").ok


@pytest.mark.parametrize("rate", [1e-5, 1.0])
def test_the_bound_follows_updates_of_any_size(table_study, tmp_path, rate):
    keys = FEDAVG | SHORT | {"rounds": 6, "training.learning_rate": rate}
    examples.run(table_study, tmp_path / "run", keys, tap=(tap := Recording()))
    true = sum(tap.values[site, 5, "update"]["head"].double() for site in "abcd") / 4
    before, after = (tap.inputs["a", round_, "update"].model["head"].double() for round_ in (5, 6))
    assert (after - before - true).norm() < 0.02 * true.norm()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["copa", "gala"])
def test_at_sixteen_bits_back_ends_and_resumed_runs_agree_but_for_the_dither(
    table_study, tmp_path, method, monkeypatch
):
    monkeypatch.setattr(fixed_point, "os", SimpleNamespace(urandom=bytes))
    study = table_study.replace(SHORT | {"method": method, "rounds": 2})
    model = None
    while model is None:
        try:
            model = examples.run(study, tmp_path / "run", monitor=StopAfterEachStage(), resume=True)
        except KeyboardInterrupt:
            continue
    assert model == examples.run(study, tmp_path / "ckks", {"aggregation.backend": "ckks"})


def test_the_dither_does_not_follow_from_the_study(table_study, tmp_path):
    study = table_study.replace(FEDAVG | {"rounds": 1})
    for keys, models in (({}, 1), (SHORT, 2)):
        runs = (examples.run(study, tmp_path / f"{models}-{again}", keys) for again in range(2))
        assert len(set(runs)) == models


def test_a_site_refuses_a_grid_that_is_not_the_steps():
    for bits, grids in ((32, [b"\x05"]), (16, [b"", b"\x05", bytes([MOST_HALVINGS + 1] * 5)])):
        with playing("fedavg", aggregation={"threshold": 4, "bits": bits}) as play:
            parts = play.broadcast(Position(1, 0)).parts
            for grid in grids:
                shown = Broadcast(parts | {GRID: grid})
                assert play.begin("a", 1, "update", broadcast=shown) is Code.BAD_BROADCAST
            assert not play.made.truth


@pytest.mark.parametrize(("value", "code"), [(30.0, None), (1e3, Code.SITTING_OUT)])
def test_whether_a_site_answers_does_not_depend_on_the_grid(value, code):
    def constant(step, given, memory):
        return {name: torch.full_like(tensor, value) for name, tensor in given.model.items()}

    with playing("fedavg", aggregation={"threshold": 4, "bits": 16}) as play:
        play.made.seat("a", rows_of("a"), instead=constant)
        count = len(updates_of(play.schedule.steps[0], 16))
        tightest = Broadcast(
            play.broadcast(Position(1, 0)).parts | {GRID: bytes([MOST_HALVINGS] * count)}
        )
        assert play.begin("a", 1, "update", broadcast=tightest) is code
