"""A proxy's password, and the coordinator's log of connections that never got in."""

from contextlib import closing
from dataclasses import replace

import pytest

from secure_fed.app.deployment.addresses import route_of
from secure_fed.errors import InputError
from secure_fed.protocols.identity import Identity
from secure_fed.protocols.messages import COORDINATOR
from secure_fed.transport.rpc.dialer import RefusedError
from secure_fed.transport.rpc.route import PASSWORD_VARIABLE, RouteError
from tests.transport.network import DEADLINES, Network, Relay, ask, echo, wait_until

PASSWORD = "p@ss:w/rd é\n"  # noqa: S105


def test_a_proxy_gets_its_password_and_nothing_else_does(tmp_path, monkeypatch, caplog, capfd):
    monkeypatch.setenv(PASSWORD_VARIABLE, PASSWORD)
    with (
        closing(Network(tmp_path, "a")) as network,
        closing(Relay(network.address, proxy=True, login=f"ward\\jo:{PASSWORD}")) as proxy,
    ):
        address, pin = str(network.address), network.cards[COORDINATOR]
        route = route_of(address, f"ward\\jo@{proxy.address}")
        monkeypatch.setenv(PASSWORD_VARIABLE, "another")
        assert route == route_of(address, f"http://ward%5Cjo:p@ss:w%2Frd é%0A@{proxy.address}/")
        route.check(pin, 10)
        network.join({"a": echo}, {"a": route})
        assert ask(network, b"hello") == [("a", b"hello")]
        said = [repr(route), route.proxy_without_password]
        for wrong, words in (
            (f"jo:p@ss@{proxy.address}", "refuses this user"),
            (str(proxy.address), "wants a password"),
        ):
            with pytest.raises(RouteError, match=words) as refusal:
                route_of(address, wrong).check(pin, 10)
            said.append(str(refusal.value))
    for text in (*said, caplog.text, *capfd.readouterr()):
        assert "p@ss" not in text


@pytest.mark.parametrize(
    "proxy", ["jo:secret@", "jo:secret", "jo@localhost:1", "https://jo:secret@x"]
)
def test_a_mistyped_proxy_is_not_repeated(proxy, monkeypatch):
    monkeypatch.delenv(PASSWORD_VARIABLE, raising=False)
    with pytest.raises(InputError, match="--proxy") as refusal:
        route_of("localhost:1", proxy)
    assert "secret" not in str(refusal.value)


def test_only_failed_handshakes_are_logged(tmp_path, caplog):
    def failed():
        return sum(getattr(record, "connections", 0) for record in caplog.records)

    with closing(Network(tmp_path, "ab", replace(DEADLINES, keepalive=0.5))) as network:
        network.join({"a": echo, "b": echo})
        with pytest.raises(RefusedError):
            network.dialer(Identity.generate("a", 1)).probe()
        wait_until(failed)
    assert failed() == 1
