"""Secure aggregation on its own: a `Client` and a `Server` that take bytes and give bytes.

The server learns the sum of the clients' arrays, and nothing about any one of them. Nothing here
opens a socket or imports torch. docs/guides/aggregation.md is the manual.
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
)
from secure_fed.aggregation.roster import Roster, SigningKey
from secure_fed.aggregation.server import Result, Server, Sum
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
    "Weighted",
]
