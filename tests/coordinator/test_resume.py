from collections import Counter

import pytest

from secure_fed import InputError, SecureFedError, load_model, simulate
from secure_fed.clients.gate import OUTSIDE_A_SUM
from secure_fed.coordinator.monitor import Monitor
from secure_fed.protocols.messages import MAX_ATTEMPTS
from secure_fed.protocols.wire import decode
from secure_fed.simulation.simulation import Tap
from tests import examples
from tests.simulation.recording import entries_of, metrics_of
from tests.slow import slow_except


class StopAfterEachStage(Monitor):
    def stage_finished(self, record):
        self.stop_requested = True


class Crash(Tap):
    """Kills the process, in effect, just after a site has given the run's nth answer."""

    def __init__(self, answers):
        self.left = answers

    def wire(self, site, handler):
        def handle(request):
            answer = handler(request)
            self.left -= 1
            if self.left == 0:
                raise KeyboardInterrupt
            return answer

        return handle


@pytest.mark.parametrize(
    "keys",
    slow_except(
        [*({"method": m} for m in examples.METHODS), {"target.share": True}],
        {"method": "copa"},
        {"method": "gala"},
    ),
    ids=str,
)
def test_a_run_stopped_after_every_stage_gives_the_same_model(table_study, tmp_path, keys):
    study, out, model = table_study.replace(keys), tmp_path / "stopped", None
    stops = 0
    while model is None:
        try:
            model = examples.run(study, out, monitor=StopAfterEachStage(), resume=True)
        except KeyboardInterrupt:
            stops += 1
    assert stops >= 5
    assert model == examples.run(study, tmp_path / "straight")


# Within each phase of round 1's update, which takes three round trips.
@pytest.mark.parametrize("answers", [27, 31, 35])
def test_below_a_threshold_of_all_a_sum_that_was_cut_off_is_spent(table_study, tmp_path, answers):
    table_study, out = table_study.replace({"aggregation.threshold": 3}), tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        examples.run(table_study, out, tap=Crash(answers))
    examples.run(table_study, out, resume=True)
    failed = [(s["round"], s["name"]) for s in metrics_of(out)["steps"] if s["failure"]]
    assert failed == [(1, "update")]
    for site in "abcd":
        ledger = entries_of(out / "sites" / site / "ledger.sqlite", site)
        answers = (entry for entry in ledger if not entry.is_a(*OUTSIDE_A_SUM))
        assert max(Counter((each.round, each.step, each.kind) for each in answers).values()) == 1


def test_three_failed_rounds_stop_the_run_resumably(table_study, tmp_path):
    lost = [{"site": site, "round": round_} for site in "ab" for round_ in (2, 3, 4)]
    study = table_study.replace(
        {"rounds": 6, "aggregation.threshold": 3, "simulation.dropouts": lost}
    )
    with pytest.raises(SecureFedError, match=r"3 rounds in a row.*a: silent, b: silent.*resume"):
        examples.run(study, tmp_path / "run")
    examples.run(study, tmp_path / "run", resume=True)
    assert len(metrics_of(tmp_path / "run")["rounds"]) == 6


def test_a_run_in_which_nothing_opened_has_no_model(table_study, tmp_path, caplog):
    with pytest.raises(
        SecureFedError, match=r"(?s)ended early.*the update sum of round 1 did not open"
    ):
        simulate(
            table_study.replace({"rounds": 1, "aggregation.update_bound": 1e-6}), tmp_path / "run"
        )
    assert "extractor.dense.weight holds" in caplog.text
    with pytest.raises(InputError, match="holds no model"):
        load_model(tmp_path / "run")


def test_a_last_evaluation_that_did_not_open_is_not_passed_over(table_study, tmp_path):
    lost = [{"site": site, "round": 2, "step": "evaluation"} for site in "ab"]
    keys = {"method": "fedavg", "rounds": 2, "evaluation.holdout": 0.3, "simulation.dropouts": lost}
    examples.write_csv(tmp_path / "target.csv", [row[:-1] for row in examples.table_rows(9)])
    assert simulate(table_study.replace(keys), tmp_path / "repeated").metrics["auc"] > 0.5
    with pytest.raises(InputError, match="the evaluation sum of round 2 did not open"):
        simulate(table_study.replace(keys | {"aggregation.threshold": 3}), tmp_path / "spent")


def test_a_site_that_never_answers_ends_the_run_after_the_last_attempt(table_study, tmp_path):
    class Silent(Tap):
        def wire(self, site, handler):
            def handle(request):
                is_gone = site == "a" and decode(request.envelope)[1].position.round > 1
                return None if is_gone else handler(request)

            return handle

    examples.run(table_study, tmp_path / "run", {"method": "fedavg"}, tap=Silent())
    found = metrics_of(tmp_path / "run")
    assert (found["ended_early"], found["signed"], found["has_model"]) == (True, True, True)
    assert found["steps"][-1]["attempts_repeated"] == MAX_ATTEMPTS - 1
    assert "was interrupted, the last by a;" in found["problems"][0]


def test_a_run_resumes_only_with_its_own_settings(table_study, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        examples.run(table_study, tmp_path / "run", monitor=StopAfterEachStage())
    with pytest.raises(InputError, match="other settings for seed"):
        examples.run(table_study, tmp_path / "run", {"seed": 5}, resume=True)
