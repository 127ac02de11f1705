"""How a site's part in a run ends: with one signed model, or after too many refusals."""

import hashlib
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load

from secure_fed import SecureFedError
from secure_fed.clients.policy import Policy
from secure_fed.clients.run_store import read_site_progress
from secure_fed.learning.model import pack_model
from secure_fed.learning.tensor_files import pack
from secure_fed.ledger.database import snapshot
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.errors import Code
from secure_fed.protocols.messages import (
    ChainHead,
    Finish,
    LedgerHead,
    ModelSignature,
    Proposal,
    Refusal,
)
from secure_fed.protocols.wire import Outgoing, Payload, decode
from secure_fed.runtime.replay import FINAL_MODEL
from secure_fed.simulation.simulation import Tap
from tests import examples
from tests.clients.hostile import playing


@pytest.fixture
def play():
    with playing("gala", threshold=3) as play:
        yield play


def model_file(play, scale=1.0, settings=None, **changes):
    model = {name: scale * value for name, value in play.model.items()} | changes
    return pack_model(settings or play.made.plan, model)


def propose(play, site, model):
    parts, payload = Broadcast({FINAL_MODEL: model}).offer(set())
    request = play.made.request(site, play.schedule.end, Outgoing(Proposal(None, parts), payload))
    signed, message = decode(play.made.sites[site].handle(request).envelope)
    return signed if isinstance(message.body, ModelSignature) else message.body


def finish(play, site, model, signatures):
    body = Finish(ChainHead(0, bytes(32)), tuple(signatures))
    return play.made.ask(site, play.schedule.end, Outgoing(body, Payload(model)))


def test_only_one_model_can_gather_a_quorum_and_only_that_one_is_kept(play):
    kept, (first, second) = [], (model_file(play), model_file(play, 2))
    for_first = [propose(play, site, first) for site in "abc"]
    for_second = [propose(play, "d", second)]
    play.restart("a")
    assert propose(play, "a", second) == Refusal(Code.BAD_MODEL)
    assert propose(play, "a", first) == for_first[0]
    play.made.sites["d"]._keep_model = kept.append
    for signatures in ([], for_second, 3 * for_second, for_first, for_first[:2] + for_second):
        assert isinstance(finish(play, "d", second, signatures), Refusal)
    assert finish(play, "d", first, for_first[:2]) == Refusal(Code.TOO_FEW)
    assert isinstance(finish(play, "d", first, for_first), LedgerHead)
    assert kept == [first]


def test_a_final_model_must_be_the_studys(play):
    good, settings = model_file(play), play.made.plan
    data = settings.agreed["data"] | {"classes": ["yes", "no"]}
    swapped = replace(settings, agreed=settings.agreed | {"data": data})
    for bad in [
        b"",
        b"model A",
        pack(load(good)),
        model_file(play, settings=swapped),
        model_file(play, float("nan")),
        model_file(play, head=torch.zeros(3, 5)),
        model_file(play, **{"extractor.extra": torch.zeros(1)}),
    ]:
        assert propose(play, "a", bad) == Refusal(Code.BAD_MODEL)
    assert read_site_progress(play.made.folders["a"]).signed_model is None
    propose(play, "a", good)
    assert read_site_progress(play.made.folders["a"]).signed_model == hashlib.sha256(good).digest()
    assert play.begin("a", 1, "update") is Code.REPLAYED


@pytest.mark.parametrize("method", examples.METHODS)
def test_a_finished_run_leaves_nothing_of_the_rows_in_a_sites_state(table_study, tmp_path, method):
    examples.run(table_study, tmp_path / "run", {"method": method, "evaluation.holdout": 0.2})
    for site in "abcd":
        path = tmp_path / f"run/sites/{site}/ledger.sqlite"
        assert snapshot(path, lambda db: db.execute("SELECT * FROM memory").fetchall()) == []
        assert read_site_progress(tmp_path / f"run/sites/{site}").data is None


class AwayAtTheEnd(Tap):
    def __init__(self, sites):
        self.sites = sites

    def wire(self, site, handler):
        def handle(request):
            is_ending = isinstance(decode(request.envelope)[1].body, Proposal | Finish)
            return None if is_ending and site in self.sites else handler(request)

        return handle


def test_signatures_are_gathered_over_several_tries(table_study, tmp_path):
    table_study = table_study.replace({"aggregation.threshold": 3})
    with pytest.raises(SecureFedError, match=r"2 sites signed.*a: silent, b: silent.*--resume"):
        examples.run(table_study, tmp_path / "run", tap=AwayAtTheEnd("ab"))
    assert not (tmp_path / "run/metrics.json").exists()
    examples.run(table_study, tmp_path / "run", tap=AwayAtTheEnd("bcd"), resume=True)
    assert (tmp_path / "run/metrics.json").exists()


def fail(step, given, memory):
    raise ValueError("this row is too large")


def test_refusals_are_capped_across_restarts(play):
    for round_ in (1, 2):
        play.restart("a", instead=fail, policy=Policy(min_threshold=3, max_refusals=2))
        assert play.begin("a", round_, "update") is Code.SITTING_OUT
    play.restart("a", policy=Policy(min_threshold=3, max_refusals=2))
    with pytest.raises(SecureFedError, match=r"sat out 2 .* max_refusals = 2"):
        play.begin("a", 3, "update")
    play.restart("a", policy=Policy(min_threshold=3, max_refusals=3))
    assert play.begin("a", 3, "update") is None


def test_with_no_refusal_allowed_a_site_stops_in_place_of_its_first(play):
    play.restart("a", policy=Policy(min_threshold=3, max_refusals=0))
    assert play.begin("a", 1, "update") is None
    play.restart("a", instead=fail, policy=Policy(min_threshold=3, max_refusals=0))
    with pytest.raises(SecureFedError, match="max_refusals = 0"):
        play.begin("a", 2, "update")
    assert read_site_progress(play.made.folders["a"]).refusals == 1
