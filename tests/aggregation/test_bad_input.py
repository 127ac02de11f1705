"""Each mistake raises a typed error that names the party, and never gives a wrong sum."""

import numpy as np
import pytest

from secure_fed import InputError
from secure_fed.aggregation import (
    BoundError,
    ProtocolError,
    ReplayError,
    Roster,
    Server,
    ShapeError,
    SigningKey,
    StaleStateError,
    Weighted,
)
from tests.aggregation.parties import LIKE, Run

BOTH_FORMS = pytest.mark.parametrize("threshold", [4, 3])


def refused(kind, party, action, *arguments, match=None):
    with pytest.raises(kind, match=match) as caught:
        action(*arguments)
    assert caught.value.party == party
    assert str(caught.value).startswith(party)


def damaged(message):
    flipped = bytes([message[0] ^ 1]) + message[1:]
    return [b"", message[1:], message[:-1], message + b"\0", bytes(5_000_000) + message, flipped]


@BOTH_FORMS
def test_no_damaged_repeated_or_misaddressed_message_is_used(threshold):
    run, old_requests, old_answers = Run(threshold=threshold), [], []
    for _ in range(3):
        sum_ = run.start()
        while requests := sum_.requests():
            if len(requests) == 1:  # the dealer of the common secret, which deals only once
                ((dealer, request),) = requests.items()
                sum_.receive(dealer, answer := run.respond(dealer, request))
                refused(ReplayError, "the server", run.respond, dealer, request)
                refused(ReplayError, dealer, sum_.receive, dealer, answer)
                continue
            for bad in [*damaged(requests["a"]), requests["b"]]:
                refused(ProtocolError, "the server", run.respond, "a", bad)
            answers = {name: run.respond(name, request) for name, request in requests.items()}
            old_requests.append(requests["a"])
            for old in old_requests:
                refused(ReplayError, "the server", run.respond, "a", old)
            for bad in [*damaged(answers["a"]), answers["b"]]:
                refused(ProtocolError, "a", sum_.receive, "a", bad)
            for old in old_answers:
                refused(ReplayError, "a", sum_.receive, "a", old)
            for name, answer in answers.items():
                sum_.receive(name, answer)
            refused(ReplayError, "a", sum_.receive, "a", answers["a"])
            refused(ProtocolError, "z", sum_.receive, "z", answers["a"])
            old_answers.append(answers["a"])
        assert sum_.result().clients == tuple("abcd")
        assert run.is_exact(sum_.result())


@BOTH_FORMS
def test_a_number_is_used_once_even_by_a_new_server_and_a_restarted_client(threshold, tmp_path):
    run = Run(threshold=threshold, folder=tmp_path)
    run.sum()
    refused(ReplayError, "the server", run.server.start, 1, LIKE, 1.0)
    request = Server(run.roster, run.keys["server"]).start(1, LIKE, 1.0).requests()["a"]
    refused(ReplayError, "the server", run.respond, "a", request, match="sum 1, or a later")
    refused(ReplayError, "the server", run.client("a").respond, request)


@BOTH_FORMS
def test_a_restored_state_or_a_second_copy_is_noticed(threshold, tmp_path):
    run = Run(threshold=threshold, folder=tmp_path)
    run.sum()
    sum_, requests = run.until_upload()
    before = run.clients["a"].save()
    twin = run.client("a", before)
    sum_.receive("a", run.respond("a", requests["a"]))
    refused(StaleStateError, "a", run.client, "a", before)
    refused(StaleStateError, "a", twin.respond, requests["a"], LIKE)
    latest = run.clients["a"].save()
    refused(StaleStateError, "a", run.client, "a", latest[:-1])
    refused(StaleStateError, "b", run.client, "b", latest)
    (record,) = (tmp_path / "a").glob("*.json")
    record.write_text('{"format": 1}')
    with pytest.raises(InputError, match="is damaged"):
        run.client("a", latest)
    record.unlink()
    refused(StaleStateError, "a", run.client, "a", latest)


def test_a_copy_that_answers_while_this_one_computes_stops_the_second_upload(tmp_path):
    run = Run(threshold=4, folder=tmp_path)
    _, requests = run.until_upload()
    twin = run.client("a", run.clients["a"].save())
    run.values["a"] = lambda call: twin.respond(requests["a"], LIKE) and LIKE + 1
    refused(StaleStateError, "a", run.respond, "a", requests["a"])


@BOTH_FORMS
@pytest.mark.parametrize(
    ("values", "kind", "text"),
    [
        (Weighted({"w": np.zeros(4)}, 1), ShapeError, r"w has shape \(4,\); give it \(5,\)"),
        (Weighted({"w": LIKE, "v": LIKE}, 1), ShapeError, "the sum has no array 'v'"),
        (Weighted({}, 1), ShapeError, "it has no array 'w'"),
        (Weighted(LIKE, 1), ShapeError, "of named arrays"),
        (Weighted({"w": ["x"] * 5}, 1), ShapeError, "real numbers"),
        (Weighted({"w": [[1], 2]}, 1), ShapeError, "ragged"),
        ({"w": LIKE}, ShapeError, "has weights"),
        (None, ShapeError, "give it values"),
        (Weighted({"w": LIKE - 1.001}, 1), BoundError, "w holds a value outside ±1"),
        (Weighted({"w": LIKE + np.nan}, 1), BoundError, "w holds NaN"),
        (Weighted({"w": LIKE}, 11), BoundError, "weight is not from 0 to 10"),
        (Weighted({"w": LIKE}, np.nan), BoundError, "weight is not"),
        (Weighted({"w": LIKE}, "3"), ShapeError, "weight is not one real number"),
        (Weighted({"w": LIKE}, [1, 2]), ShapeError, "weight is not one real number"),
        (Weighted({"w": np.ma.array(LIKE, mask=[1, 0, 0, 0, 0])}, 1), ShapeError, "masked values"),
    ],
)
def test_bad_values_are_refused_and_the_sum_can_go_on(threshold, values, kind, text):
    run = Run(threshold=threshold)
    run.values = dict.fromkeys(run.names, Weighted({"w": LIKE + 0.5}, 2))
    sum_, requests = run.until_upload(like={"w": LIKE}, max_weight=10)
    refused(kind, "a", run.clients["a"].respond, requests["a"], values, match=text)
    np.testing.assert_allclose(run.finish(sum_, None, requests).total["w"], 4, rtol=1e-6)


def test_a_client_with_another_roster_takes_no_part():
    run = Run(threshold=3)
    request = run.start().requests()["a"]
    run.roster = Roster("run", run.roster.server, run.roster.clients, threshold=4)
    refused(ProtocolError, "the server", run.client("a").respond, request, match="wrong-run")


KEYS = {name: SigningKey.generate().public for name in "abcs"}
SERVER = KEYS.pop("s")


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (lambda run: Roster("run", SERVER, {"a": KEYS["a"]}), "give 3 to 256"),
        (lambda run: Roster("run", SERVER, KEYS, 2), "give 3 to 3"),
        (lambda run: Roster("", SERVER, KEYS), "no name"),
        (lambda run: Roster("run", KEYS["a"].upper(), KEYS), "same public key"),
        (lambda run: Roster("run", SERVER, KEYS | {"d": "00"}), "the key of d"),
        (lambda run: Roster("run", SERVER, KEYS | {"coordinator": SERVER}), "reserved"),
        (lambda run: Server(run.roster, run.keys["a"]), "another key for the server"),
        (lambda run: run.client("server"), "no client 'server'"),
        (lambda run: run.clients["a"].save(), "no record"),
        (lambda run: run.start(bound=0), "the bound of the array is 0"),
        (lambda run: run.start(like={"w": LIKE}, bound={}), "the bound of w is None"),
        (lambda run: run.start(bits=8), "give 16 or 32"),
        (lambda run: run.start(max_weight=-1), "max_weight is -1"),
        (lambda run: run.start(like={}), "0 arrays"),
        (lambda run: run.start(like=[[1], [1, 2]]), "the array is ragged"),
        (lambda run: run.start(broadcast=5), "of type int; give bytes"),
        (lambda run: run.start(absent=["north"]), "absent holds 'north'"),
        (lambda run: Run(max_refusals=0), "max_refusals is 0"),
        (lambda run: Run(max_terms=None), "max_terms is None"),
        (lambda run: run.server.start(1.5, LIKE, 1), "whole number"),
        (lambda run: run.start().result(), "not open yet"),
        (lambda run: SigningKey.load(__file__), "not an Ed25519"),
        (lambda run: run.keys["a"].save(__file__), "already exists"),
    ],
)
def test_bad_arguments_are_explained(mistake, text):
    with pytest.raises(InputError, match=text):
        mistake(Run())


def test_a_roster_file_is_read_as_editors_save_it_or_is_explained(tmp_path):
    roster, path = Run(("a b", "é", "c.d")).roster, tmp_path / "roster.toml"
    roster.save(path)
    text = path.read_text()
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert Roster.load(path) == roster
    for spoilt, cause in (
        (text.replace("threshold", "treshold").encode(), "unknown field"),
        (text.replace("threshold = 3", "threshold = 2").encode(), "the threshold is 2"),
        (text.encode("utf-16"), "UTF-8"),
    ):
        path.write_bytes(spoilt)
        with pytest.raises(InputError, match=rf"roster\.toml.*{cause}"):
            Roster.load(path)
    with pytest.raises(InputError, match="already exists"):
        roster.save(path)
