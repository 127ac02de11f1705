"""The step whose sum is under way, saved before its broadcast is sent.

Sites repeat a sum only on the very same broadcast. A stage that runs again after a restart could
arrive at another, so the coordinator goes on from the saved one, and from the tensors behind it.
"""

from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from secure_fed.arrays import as_array, copy_of
from secure_fed.errors import InputError
from secure_fed.learning.tensor_files import in_group, pack, read_tensors
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.messages import Position
from secure_fed.runtime.coordinator_half import CoordinatorHalf
from secure_fed.storage import write_bytes

FORMAT = 1
PENDING_FILE = "pending.safetensors"


class _PendingNotes(Struct):
    format: int
    position: Position


def save_pending(
    path: Path, position: Position, broadcast: Broadcast, method: CoordinatorHalf
) -> None:
    """Save the broadcast of the sum at `position`, with the method's `model` and `carry`."""
    tensors = {f"model/{name}": value for name, value in method.model.items()}
    tensors |= {f"carry/{name}": copy_of(value) for name, value in method.carry.items()}
    for name, part in broadcast.parts.items():
        tensors[f"part/{name}"] = np.frombuffer(part, np.uint8)
    write_bytes(path, pack(tensors, msgspec.to_builtins(_PendingNotes(FORMAT, position))))


def restore_pending(
    path: Path, position: Position, method: CoordinatorHalf, *, tensors: bool
) -> Broadcast:
    """Put the saved tensors back into the method, and return the saved broadcast."""
    found, notes = read_tensors(path, FORMAT, tensors=tensors) if path.exists() else ({}, None)
    if notes != msgspec.to_builtins(_PendingNotes(FORMAT, position)):
        raise InputError(
            f"{path} is missing, or is another step's; restore the folder as it was when the "
            "coordinator last stopped, or start a new run with another --out"
        )
    for own, group in ((method.model, "model/"), (method.carry, "carry/")):
        own.clear()  # in place, since the running stage may hold either dictionary
        own.update(in_group(found, group))
    return Broadcast({name: as_array(t).tobytes() for name, t in in_group(found, "part/").items()})
