"""What a site must not forget when it restarts. Secrets of a sum are never part of it."""

from pathlib import Path

from protocols.messages import Position
from secure_fed.learning.extractor import Tensors
from secure_fed.learning.tensor_files import pack, read_tensors
from secure_fed.storage import write_bytes

FORMAT = 1


class SiteState:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "state.safetensors"
        self.position = Position(0, 0)  # the last sum begun; none up to it is ever begun again
        self.memory: Tensors = {}  # the method's own
        self.pending: Tensors = {}  # what joins `memory` if the sum at `position` opens with us
        self.ended = False  # this site refused to open a total, and takes no further part
        if self._path.exists():
            tensors, notes = read_tensors(self._path, FORMAT)
            self.position = Position(*notes["position"])
            self.ended = notes["ended"]
            for key, value in tensors.items():
                group, name = key.split("/", 1)
                (self.memory if group == "memory" else self.pending)[name] = value

    def settle(self, *, opened: bool) -> None:
        """Commit what is pending, or roll it back."""
        if opened:
            for name, delta in self.pending.items():
                self.memory[name] = self.memory.get(name, 0) + delta
        self.pending = {}

    def save(self) -> None:
        tensors = {f"memory/{name}": value for name, value in self.memory.items()}
        tensors |= {f"pending/{name}": value for name, value in self.pending.items()}
        position = [self.position.round, self.position.step]
        notes = {"format": FORMAT, "position": position, "ended": self.ended}
        write_bytes(self._path, pack(tensors, notes), mode=0o600)
