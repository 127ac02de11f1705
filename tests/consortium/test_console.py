"""A console's defences, through Flask's test client."""

import re

import pytest

from secure_fed.app.console.accounts import Accounts
from secure_fed.app.console.node_pages import node_console


def token_of(client, path):
    return re.search(r'name="token" value="(\w+)"', client.get(path).text)[1]


def log_in(client, password):
    form = {"token": token_of(client, "/login"), "name": "officer", "password": password}
    return client.post("/login", data=form)


@pytest.fixture
def console(bench):
    bench.accounts = Accounts(bench.inbox.keys.state)
    bench.password = bench.accounts.create("officer")
    return node_console(bench.inbox, bench.link)


def test_no_page_or_action_is_open_without_a_login(bench, console):
    client, item = console.test_client(), bench.study()
    token = token_of(client, "/login")
    values = {"id_": item.id, "name": "report.html", "action": "approve"}
    rules = [r for r in console.url_map.iter_rules() if r.endpoint not in ("login", "static")]
    assert len(rules) > 10
    for rule in rules:
        path = rule.build({name: values[name] for name in rule.arguments})[1]
        for method in rule.methods & {"GET", "POST"}:
            reply = client.open(path, method=method, data={"token": token})
            assert (reply.status_code, reply.location) == (303, "/login"), path
    assert bench.item(item.id).state == "waiting"


def test_forged_requests_and_rebound_names_do_nothing(bench, console):
    client, item = console.test_client(), bench.study()
    strangers_token = token_of(console.test_client(), "/login")
    cookie = log_in(client, bench.password).headers["Set-Cookie"]
    assert ("HttpOnly" in cookie, "SameSite=Strict" in cookie) == (True, True)
    own, path = {"token": token_of(client, "/")}, f"/proposals/{item.id}/approve"
    for status, form, headers in (
        (403, {}, {}),
        (403, {"token": strangers_token}, {}),
        (403, own, {"Origin": "http://localhost:9999"}),
        (403, own, {"Origin": "null"}),
        (403, own, {"Sec-Fetch-Site": "same-site"}),
        (421, own, {"Host": "rebound.invalid"}),
        (421, own, {"Host": "localhost.rebound.invalid:8441"}),
    ):
        assert client.post(path, data=form, headers=headers).status_code == status
    assert client.get("/login", headers={"Host": "rebound.invalid"}).status_code == 421
    assert client.get(path).status_code == 405
    assert client.get(f"/proposals/{item.id}/files/../../../accounts.json").status_code == 404
    assert bench.item(item.id).state == "waiting"
    reply = client.post(path, data=own, headers={"Origin": "http://localhost"})
    assert "default-src 'none'" in reply.headers["Content-Security-Policy"]
    assert bench.item(item.id).decided_by == "officer (console)"
    bench.accounts.create("officer", reset=True)
    assert client.get("/").status_code == 303


def test_guessing_a_password_is_slowed(bench, console, monkeypatch):
    monkeypatch.setattr("secure_fed.app.console.guard._TRIES_AT_ONCE", 2)
    monkeypatch.setattr("secure_fed.app.console.guard._TRIES_A_SECOND", 0)
    client = console.test_client()
    assert [log_in(client, "wrong").status_code for _ in range(2)] == [401, 401]
    assert "too many wrong passwords" in log_in(client, bench.password).text
