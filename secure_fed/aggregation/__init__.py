"""Secure aggregation on its own: a `Client` and a `Server` that take bytes and give bytes.

The server learns the sum of the clients' arrays, and nothing about any one of them. Nothing here
opens a socket or imports torch. docs/guides/aggregation.md is the manual.

>>> keys, own = {name: SigningKey.generate() for name in "abc"}, SigningKey.generate()
>>> roster = Roster("demo", own.public, {name: key.public for name, key in keys.items()})
>>> clients = {name: Client(roster, name, key, record=None) for name, key in keys.items()}
>>> values = {"a": [1, 2], "b": [3, 4], "c": [5, 6]}
>>> running = Server(roster, own).start(1, like=[0, 0], bound=10)
>>> while requests := running.requests():
...     for name, request in requests.items():
...         running.receive(name, clients[name].respond(request, values[name]))
>>> running.result().total.round(3).tolist()
[9.0, 12.0]
>>> clients["a"].check(running.evidence()).total.round(3).tolist()
[9.0, 12.0]
"""

from secure_fed.aggregation.client import Client
from secure_fed.aggregation.errors import (
    AggregationError,
    BoundError,
    ProtocolError,
    RefusalLimitError,
    ReplayError,
    ShapeError,
    StaleStateError,
    SumFailedError,
    TotalError,
)
from secure_fed.aggregation.result import Result
from secure_fed.aggregation.roster import Roster, SigningKey
from secure_fed.aggregation.server import Server, Sum
from secure_fed.aggregation.terms import Call, Weighted

__all__ = [
    "AggregationError",
    "BoundError",
    "Call",
    "Client",
    "ProtocolError",
    "RefusalLimitError",
    "ReplayError",
    "Result",
    "Roster",
    "Server",
    "ShapeError",
    "SigningKey",
    "StaleStateError",
    "Sum",
    "SumFailedError",
    "TotalError",
    "Weighted",
]
