"""A roster, records and a saved state that commit 07914b3 wrote, after its sum number 1."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fed.aggregation import Client, ReplayError, Roster, Server, SigningKey

STORED = Path(__file__).parent / "07914b3/library"


def key_of(party):
    return SigningKey(Ed25519PrivateKey.from_private_bytes(hashlib.sha256(party.encode()).digest()))


def test_the_run_goes_on_at_its_own_threshold_and_its_spent_sum_stays_spent(tmp_path):
    record = shutil.copytree(STORED / "record", tmp_path / "record")
    roster, states = Roster.load(STORED / "roster.toml"), {"a": (STORED / "a.state").read_bytes()}
    assert roster.threshold == 3
    server = Server(roster, key_of("server"))
    clients = {
        name: Client(roster, name, key_of(name), record=record, state=states.get(name, b""))
        for name in roster.clients
    }
    with pytest.raises(ReplayError, match="sum 1, or a later one, is spent"):
        clients["a"].respond(server.start(1, np.zeros(2), 1.0).requests()["a"])
    sum_ = server.start(2, np.zeros(2), 1.0)
    while requests := sum_.requests():
        for name, request in requests.items():
            sum_.receive(name, clients[name].respond(request, [0.25, -0.5]))
    assert sum_.result().total == pytest.approx([1, -2])
