"""A sum that needs every client can be repeated, and each client then sends the same values."""

import numpy as np
import pytest

from secure_fed.aggregation import ProtocolError, ReplayError, Server, SumFailedError
from secure_fed.protocols.wire import Packet
from tests.aggregation.parties import LIKE, Run


def interrupted(run, **options):
    """Returns the uploads of a sum in which the last client's never came."""
    sum_, requests = run.until_upload(**options)
    uploads = {name: run.respond(name, requests[name]) for name in run.names[:-1]}
    for name, upload in uploads.items():
        sum_.receive(name, upload)
    with pytest.raises(SumFailedError):
        sum_.requests()
    return uploads


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("bits", [16, 32])
def test_a_repeated_sum_has_the_first_attempts_values_in_two_trips(tmp_path, on_disk, bits):
    run = Run(folder=tmp_path if on_disk else None)
    run.sum(bits=bits)  # which deals the common secret
    interrupted(run, bits=bits)
    expected = sum(run.values.values())
    for name in "abc":
        run.values[name] = -run.values[name]
    result = run.finish(run.server.start(run.number, LIKE, 1.0, bits=bits))
    np.testing.assert_allclose(result.total, expected, atol=1e-3)
    assert run.trips == 2


def test_every_party_may_have_restarted_and_no_mask_is_used_again(tmp_path):
    run = Run(folder=tmp_path)
    first = interrupted(run)
    run.clients = {name: run.client(name) for name in run.names}
    run.server, run.number = Server(run.roster, run.keys["server"]), run.number - 1
    second = interrupted(run, attempt=1)
    assert bytes(Packet.parse(first["a"]).payload.data) != Packet.parse(second["a"]).payload.data
    assert run.is_exact(run.finish(run.server.start(run.number, LIKE, 1.0)))


def test_a_client_repeats_a_sum_only_on_the_same_broadcast():
    run = Run()
    interrupted(run, broadcast=b"one model")
    with pytest.raises(ProtocolError, match="repeated on another broadcast"):
        run.finish(run.server.start(run.number, LIKE, 1.0, broadcast=b"another"))


def test_a_client_whose_vector_is_damaged_does_not_compute_it_again(tmp_path):
    run = Run(folder=tmp_path)
    interrupted(run)
    (path,) = (tmp_path / "a").glob("*.vector")
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(ReplayError, match="no vector"):
        run.finish(run.server.start(run.number, LIKE, 1.0))


def test_below_a_threshold_of_all_neither_side_repeats_a_sum():
    run = Run(threshold=3)
    with pytest.raises(SumFailedError):
        run.sum(leaves={"a": 3, "b": 3})
    for attempt in (None, 1):
        with pytest.raises(ReplayError):
            run.server.start(run.number, LIKE, 1.0, attempt=attempt)
    run.server._position = lambda number, _: run.server._driver.previous.spec.position.again
    with pytest.raises(ProtocolError, match="only a sum that needs every site"):
        run.finish(run.server.start(run.number, LIKE, 1.0))
