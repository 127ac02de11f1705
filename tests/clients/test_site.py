"""A whole site, with its gate, ledger and state on disk."""

from contextlib import ExitStack, closing

import pytest
import torch

from secure_fed import SecureFedError
from secure_fed.clients.gate import Gate
from secure_fed.clients.policy import Policy
from secure_fed.clients.run_store import RunStore
from secure_fed.clients.site import Site
from secure_fed.ledger.chain import ChainLog, read_chain
from secure_fed.plan.schedule import Schedule
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.messages import COORDINATOR, Keys, Position, Receipt, Refusal, Start
from secure_fed.protocols.wire import Outgoing, Payload, Signer, decode
from secure_fed.runtime.broadcasts import compose_broadcast
from secure_fed.threat_models.federation import TrustingChecker
from tests.examples import first_model
from tests.protocols.parties import Parties


class Bench:
    def __init__(self, settings, folder, stack):
        self.settings, self.folder, self.stack = settings, folder, stack
        self.parties, self.agreement = Parties("abcd"), 0.5
        self.broadcast = compose_broadcast(first_model(settings), {})
        self.restart()

    def restart(self):
        self.stack.close()
        key = self.parties.keys["a"]
        store = RunStore(self.folder, self.settings, self.parties.context, "a", key, durable=True)
        self.stack.enter_context(closing(store))
        self.gate = Gate(store, key)
        self.site = Site(store, self.gate, self.contribute)
        self.site._checker = TrustingChecker(self.settings, self.parties.context)
        self.site._driver.common.secret = bytes(32)

    def contribute(self, *_):
        return {"agreement": torch.tensor([self.agreement])}

    def start(self, round_, key=COORDINATOR, recipient="a"):
        signer = Signer(self.parties.context, COORDINATOR, self.parties.keys[key])
        answer = self.site.handle(
            signer.sign(Position(round_, 0), recipient, self.broadcast.start(set()))
        )
        self.wire = bytes(answer)
        return decode(answer.envelope)[1].body

    def ledger(self):
        return read_chain(self.folder / "ledger.sqlite", self.parties.context.keys["a"])[1]


@pytest.fixture
def bench(table_study, tmp_path):
    with ExitStack() as stack:
        yield Bench(
            table_study.replace({"aggregation.threshold": 3}).compiled.plan, tmp_path, stack
        )


def test_a_forged_or_misdirected_request_is_refused_and_spends_nothing(bench):
    assert bench.start(1, key="b") == Refusal(Code.FORGED)
    assert bench.start(1, recipient="b") == Refusal(Code.FORGED)
    assert isinstance(bench.start(1), Keys)


def test_a_sum_is_never_begun_twice_even_after_a_restart(bench):
    assert isinstance(bench.start(2), Keys)
    assert bench.start(2) == bench.start(1) == Refusal(Code.REPLAYED)
    bench.restart()
    assert bench.start(2) == Refusal(Code.REPLAYED)
    assert isinstance(bench.start(3), Keys)
    assert [entry.kind for entry in bench.ledger()] == ["Keys", *["Refusal"] * 3, "Keys"]


def test_a_round_beyond_the_study_is_refused(bench):
    assert bench.start(4) == Refusal(Code.POLICY)


@pytest.mark.parametrize("value", [1.5, float("nan"), "not a number"])
def test_a_site_that_sits_out_tells_its_operator_why_and_the_coordinator_nothing(
    bench, caplog, value
):
    bench.agreement = value
    assert bench.start(1) == Refusal(Code.SITTING_OUT)
    assert ("agreement holds" if isinstance(value, float) else "Error") in caplog.text
    assert b"agreement" not in bench.wire


def test_nothing_leaves_if_the_ledger_cannot_be_written(bench, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(ChainLog, "append", full)
    with pytest.raises(OSError, match="No space"):
        bench.start(1)


def test_the_gate_refuses_what_the_study_does_not_describe(bench, table_study):
    def plan(settings, step):
        return Schedule(settings, bench.parties.context).plan(Position(1, step), bench.broadcast)

    upload = Outgoing(Receipt(bytes(32), bytes(32)), Payload(bytes(4)))
    plain = table_study.replace({"aggregation.backend": "plain"}).compiled.plan
    for outgoing, planned, cohort, cause in [
        (Outgoing(Start(())), plan(bench.settings, 0), "abc", "does not send"),
        (Outgoing(Keys(b""), Payload(b"rows")), plan(bench.settings, 0), "", "no payload"),
        (upload, plan(bench.settings, 1), "abc", "not those of the step"),
        (upload, plan(plain, 0), "abc", "does not allow plain"),
        (upload, plan(bench.settings, 0), "ab", "below"),
    ]:
        with pytest.raises(ViolationError, match=cause):
            bench.gate.send(Position(1, 0), outgoing, planned, cohort)
    assert bench.ledger() == []


def test_the_gate_holds_to_the_sites_policy(bench):
    bench.gate._policy = Policy(min_threshold=3, steps=["update"])
    assert bench.start(1) == Refusal(Code.POLICY)
    assert [entry.kind for entry in bench.ledger()] == ["Refusal"]


def test_a_flood_of_bad_requests_stops_the_site(bench, monkeypatch):
    monkeypatch.setattr("secure_fed.clients.site.MAX_BAD_REQUESTS", 3)
    assert [bench.start(9) for _ in range(3)] == [Refusal(Code.POLICY)] * 3
    with pytest.raises(SecureFedError, match="bad requests"):
        bench.start(9)
