"""Everything that crosses a simulation's wire, and everything that its sites compute."""

import json
import sqlite3
from contextlib import closing

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from secure_fed.ledger.chain import read_chain
from secure_fed.simulation.simulation import Tap


class Recording(Tap):
    def __init__(self):
        self.values, self.inputs, self.memories = {}, {}, {}  # by (site, round, step)
        self.sent, self.received = [], []  # (site, packet), from the coordinator's side

    def method(self, site, contribute):
        def recorded(step, given, memory):
            key = site, given.round, step
            self.inputs[key], self.memories[key] = given, dict(memory)
            self.values[key] = contribute(step, given, memory)
            return self.values[key]

        return recorded

    def wire(self, site, handler):
        def recorded(request):
            self.sent.append((site, request))
            if answer := handler(request):
                self.received.append((site, answer))
            return answer

        return recorded


def metrics_of(folder):
    return json.loads((folder / "metrics.json").read_text())


def public_key(path, owner):

    with closing(sqlite3.connect(path)) as db:
        (keys,) = db.execute("SELECT public_keys FROM header").fetchone()
    return Ed25519PublicKey.from_public_bytes(bytes.fromhex(json.loads(keys)[owner]))


def entries_of(path, owner):
    """A log's entries, once its whole chain has verified."""
    return read_chain(path, public_key(path, owner))[1]
