"""What the coordinator keeps of the newest sum, until later sums have made it unnecessary.

The sites need that sum's total, and any that missed the sum need the state behind it. The
coordinator cannot check a total itself, so it also keeps its checkpoint from before that sum, to go
back to if the sites refuse the total. One file holds all this, and precedes the next checkpoint.
"""

import hashlib
from pathlib import Path

import msgspec
import numpy as np

from secure_fed.arrays import Named, as_array
from secure_fed.coordinator.checkpoint import load_checkpoint
from secure_fed.coordinator.progress import FORMAT, Progress
from secure_fed.errors import InputError
from secure_fed.learning.tensor_files import pack, read_tensors
from secure_fed.plan.plan import Plan
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.history import History
from secure_fed.runtime.broadcasts import EARLIER_PARTS, EARLIER_STATE, STATE, TARGET_STEPS, TOTAL
from secure_fed.runtime.coordinator_half import CoordinatorHalf
from secure_fed.runtime.shared_state import SharedState
from secure_fed.runtime.target_steps import unsent_steps
from secure_fed.storage import write_bytes

_FILE = "sum-{}.safetensors"  # by the number of links in the history


class SpoiltTotalError(Exception):
    """The sites have refused the newest total, or none is left to accept it."""

    def __init__(self, *, was_refused: bool) -> None:
        super().__init__()
        self.was_refused = was_refused


class LastSum:
    """The files of the newest two sums, which lie beside the `checkpoint`.

    `half` is the coordinator's, and must still hold the run's first model.
    """

    def __init__(self, checkpoint: Path, plan: Plan, half: CoordinatorHalf) -> None:
        self._checkpoint, self._plan, self._half = checkpoint, plan, half
        self._links, self._parts = 0, Broadcast({})
        if plan.is_replayed and plan.model.start:
            first = SharedState.of(half.model, half.carry, 1, 0, {})
            self._parts = Broadcast({EARLIER_STATE: first.encoded()})
        self._first = self._parts

    def _path(self, links: int) -> Path:
        return self._checkpoint.with_name(_FILE.format(links))

    def keep(self, links: int, stage: int, broadcast: Broadcast, total: bytes) -> bytes:
        """Save the sum that a `stage` has just opened, as the history's link number `links`.

        Returns the total's SHA-256.
        """
        tensors, notes = read_tensors(self._checkpoint, FORMAT, tensors=self._plan.uses_torch)
        parts = {TOTAL: total, EARLIER_PARTS: msgspec.msgpack.encode(broadcast.digests)}
        tensors |= {k: np.frombuffer(v, np.uint8) for k, v in parts.items()}
        write_bytes(self._path(links), pack(tensors, notes | {"stage": stage}))
        self._path(links - 2).unlink(missing_ok=True)
        known = {TOTAL: hashlib.sha256(total).digest()}
        if self._plan.is_replayed:
            parts[EARLIER_STATE], known[EARLIER_STATE] = (
                broadcast.parts[STATE],
                broadcast.digests[STATE],
            )
        self._links, self._parts = links, Broadcast(parts, known)
        return known[TOTAL]

    def shown_with(self, parts: Broadcast, history: History) -> Broadcast:
        """Add to a broadcast, or to a final model, all that the sites need to check it."""
        if self._links != len(history.links):
            self._links, self._parts = len(history.links), self._read(len(history.links))
        steps = unsent_steps(self._half)
        own = {**self._parts.parts, **parts.parts} | ({TARGET_STEPS: steps} if steps else {})
        derived = ("model", STATE) if self._plan.is_replayed else ()
        return Broadcast(own, self._parts.digests | parts.digests, derived)

    def _read(self, links: int) -> Broadcast:
        if not links:
            return self._first
        progress, model, carry = self.before(links)
        tensors = read_tensors(self._path(links), FORMAT, tensors=self._plan.uses_torch)[0]
        parts = {name: as_array(tensors[name]).tobytes() for name in (TOTAL, EARLIER_PARTS)}
        if self._plan.is_replayed:
            at = progress.round, progress.stage
            parts[EARLIER_STATE] = SharedState.of(
                model, carry, *at, progress.update_sizes
            ).encoded()
        return Broadcast(parts)

    def before(self, links: int) -> tuple[Progress, Named, Named]:
        """Return the checkpoint from before the history's link number `links`."""
        if not (path := self._path(links)).exists():
            raise InputError(
                f"{path} is missing; restore the folder as it was when the coordinator last "
                "stopped, or start a new run with another --out"
            )
        return load_checkpoint(path, tensors=self._plan.uses_torch)

    def erase(self) -> None:
        """Delete the files, once no site needs them."""
        for path in self._checkpoint.parent.glob(_FILE.format("*")):
            path.unlink()
