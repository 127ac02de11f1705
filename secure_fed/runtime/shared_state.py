"""The state of the coordinator's half as a stage begins, which each site works out for itself."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from secure_fed.arrays import Named, copy_of
from secure_fed.learning.tensor_files import in_group, pack, unpack
from secure_fed.runtime.coordinator_half import OWN, CoordinatorHalf


@dataclass(frozen=True)
class SharedState:
    """A copy of all that the coordinator's later broadcasts depend on, apart from the target.

    Attributes:
        round: The round's number, from 1.
        stage: The number of the round's stage that comes next, from 0.
        model: The half's `model`, without the tensors that the coordinator keeps to itself.
        carry: Its `carry`, likewise.
        update_sizes: The sizes from which the bounds of 16-bit updates follow.
    """

    round: int
    stage: int
    model: Named
    carry: Named
    update_sizes: Mapping[str, float]

    @classmethod
    def of(
        cls, model: Named, carry: Named, round_: int, stage: int, sizes: Mapping[str, float]
    ) -> "SharedState":
        """Copy the state, since a stage may change tensors in place."""
        return cls(round_, stage, _copied(model), _copied(carry), dict(sizes))

    @classmethod
    def parse(cls, data: bytes, *, tensors: bool = True) -> "SharedState":
        """Decode what `encoded` returned, as tensors or else in NumPy."""
        found = unpack(data, tensors=tensors)
        sizes = {name: float(size) for name, size in in_group(found, "size/").items()}
        round_, stage = found["next"].tolist()
        return cls(round_, stage, in_group(found, "model/"), in_group(found, "carry/"), sizes)

    def encoded(self) -> bytes:
        """Return the state as safetensors. Equal states give equal bytes."""
        sizes = {k: np.array(v, np.float64) for k, v in self.update_sizes.items()}
        groups = {"model": self.model, "carry": self.carry, "size": sizes}
        tensors = {f"{group}/{k}": v for group, own in groups.items() for k, v in own.items()}
        return pack(tensors | {"next": np.array([self.round, self.stage], np.int64)})

    def load_into(self, half: CoordinatorHalf) -> None:
        """Give a half this state."""
        half.model, half.carry = _copied(self.model), _copied(self.carry)


def _copied(tensors: Named) -> Named:
    shared = (name for name in sorted(tensors) if not name.startswith(OWN))
    return {name: copy_of(tensors[name]) for name in shared}
