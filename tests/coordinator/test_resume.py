from collections import Counter

import pytest

from secure_fed import InputError, SecureFedError
from secure_fed.coordinator.monitor import Monitor
from secure_fed.simulation.simulation import Tap
from tests import examples
from tests.simulation.recording import entries_of, metrics_of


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
    "keys", [*({"method": m} for m in examples.METHODS), {"target.share": True}], ids=str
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


# Within each phase of round 1's update, which takes three round trips or one.
@pytest.mark.parametrize(("threshold", "answers"), [(3, 22), (3, 26), (3, 30), (4, 10)])
def test_a_sum_that_was_cut_off_is_spent_and_the_run_goes_on(
    table_study, tmp_path, threshold, answers
):
    table_study, out = table_study.replace({"aggregation.threshold": threshold}), tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        examples.run(table_study, out, tap=Crash(answers))
    examples.run(table_study, out, resume=True)
    failed = [(s["round"], s["name"]) for s in metrics_of(out)["steps"] if s["failure"]]
    assert failed == [(1, "update")]
    for site in "abcd":
        ledger = entries_of(out / "sites" / site / "ledger.sqlite", site)
        assert max(Counter((entry.round, entry.step, entry.kind) for entry in ledger).values()) == 1


def test_three_failed_rounds_stop_the_run_resumably(table_study, tmp_path):
    lost = [{"site": site, "round": round_} for site in "ab" for round_ in (2, 3, 4)]
    study = table_study.replace({"rounds": 6, "simulation.dropouts": lost})
    with pytest.raises(SecureFedError, match=r"3 rounds in a row.*a: silent, b: silent.*resume"):
        examples.run(study, tmp_path / "run")
    examples.run(study, tmp_path / "run", resume=True)
    assert len(metrics_of(tmp_path / "run")["rounds"]) == 6


def test_a_run_in_which_nothing_opened_writes_no_model(table_study, tmp_path, caplog):
    with pytest.raises(SecureFedError, match="no round updated the model"):
        examples.run(table_study, tmp_path / "run", {"rounds": 1, "aggregation.update_bound": 1e-6})
    assert "extractor.dense.weight holds" in caplog.text
    assert not (tmp_path / "run" / "model.safetensors").exists()


def test_a_run_resumes_only_with_its_own_settings(table_study, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        examples.run(table_study, tmp_path / "run", monitor=StopAfterEachStage())
    with pytest.raises(InputError, match="other settings for seed"):
        examples.run(table_study, tmp_path / "run", {"seed": 5}, resume=True)
