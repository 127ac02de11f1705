"""What the mod and the strategy agree on: the records that they add, and the names in a sum."""

import hashlib
from collections.abc import Mapping

import msgspec
from flwr.app import Array, ArrayRecord, RecordDict

from secure_fed.aggregation import Roster
from secure_fed.protocols.derive import digest

KEY = "secure-fed"  # of our record in a message and in a node's state, and in a node's config
WHO = b"who"  # in place of a request: it asks for the run config's digest, and the client's name
REFUSED = "refused"  # all that a node says of any failure that could depend on its data
RESTARTED = "restarted"  # it has lost its keys, so the sum can be repeated with fresh ones
ARRAY, METRIC = "array ", "metric "  # how the names in a sum begin
# Flower quotes an array's type in its error when another strategy tries to read the array.
_MASKED = "masked by secure-fed; a strategy around SecureAggregation cannot read a client's update"


def config_digest(config: Mapping[str, object]) -> bytes:
    """Hash a config or metrics. NumPy's numbers count as Python's, as they do on the wire."""
    items = msgspec.to_builtins(
        sorted(config.items()), builtin_types=(bytes,), enc_hook=lambda number: number.item()
    )
    return digest("flower config", items)


class FlowerTask(msgspec.Struct, frozen=True, array_like=True):
    """A sum's broadcast. The sum opens only among clients that were given the same task."""

    message: bytes  # its digest
    weighted_by: str
    run_config: bytes = config_digest({})


def for_run(roster: Roster, run_id: int) -> Roster:
    """Derive the roster of one Flower run, so that each run has its own sums and keys."""
    return Roster(
        f"{roster.fingerprint[:32]}-{run_id}", roster.server, roster.clients, roster.threshold
    )


def wrapped(data: bytes) -> ArrayRecord:
    """Wrap bytes as an array, which Flower carries in chunks."""
    return ArrayRecord({KEY: Array("uint8", (len(data),), _MASKED, data)})


def unwrapped(records: RecordDict) -> bytes | None:
    """Return the bytes that `wrapped` put among the records, or None if there are none."""
    array = records.array_records.get(KEY, ArrayRecord()).get(KEY)
    return None if array is None else bytes(array.data)


def message_digest(kind: str, content: RecordDict) -> bytes:
    """Hash all that a message gives to the client's own code, including the order of arrays."""
    arrays = {
        name: [
            (key, array.dtype, array.shape, array.stype, hashlib.sha256(array.data).digest())
            for key, array in record.items()
        ]
        for name, record in content.array_records.items()
    }
    others = (
        sorted((name, config_digest(record)) for name, record in records.items())
        for records in (content.config_records, content.metric_records)
    )
    return digest("flower message", kind, sorted(arrays.items()), *others)
