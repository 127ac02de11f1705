"""The coordinator can neither learn the sites' secret nor choose it."""

import pytest

from secure_fed.protocols.common_secret import SecretHolder
from secure_fed.protocols.errors import ViolationError
from secure_fed.protocols.messages import COORDINATOR, SecretRequest
from secure_fed.protocols.wire import Outgoing, decode
from tests.protocols.parties import Parties


class Exchange:
    def __init__(self):
        self.parties = Parties("abc")
        names = (COORDINATOR, *"abc")
        self.holders = {name: SecretHolder(self.parties.context, name, b"", b"") for name in names}

    def signed(self, name, outgoing):
        return decode(self.parties.sign(name, outgoing).envelope)[0]

    def dealt(self, dealer, *to):
        offers = tuple(self.signed(name, Outgoing(self.holders[name].offer())) for name in to)
        return self.signed(dealer, self.holders[dealer].deal(SecretRequest(offers)))


def test_a_site_that_comes_late_gets_the_same_secret_from_any_holder():
    run = Exchange()
    first = run.holders["b"].require(run.dealt("a", "b"))
    assert run.holders["c"].require(run.dealt("b", "c")) == first == run.holders["a"].secret
    assert len(first) == 32


def test_a_dealer_seals_for_no_key_of_the_coordinators():
    with pytest.raises(ViolationError, match="forged"):
        Exchange().dealt("a", "b", COORDINATOR)


def test_a_site_takes_no_secret_that_the_coordinator_deals_or_that_was_sealed_for_another():
    run = Exchange()
    with pytest.raises(ViolationError, match="forged"):
        run.holders["b"].require(run.dealt(COORDINATOR, "b"))
    with pytest.raises(ViolationError, match="missing-secret"):
        run.holders["b"].require(run.dealt("a", "c"))
    assert run.holders["b"].secret == b""
