"""The state of the coordinator's half as a stage begins, which each site works out for itself."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from safetensors.torch import load

from secure_fed.learning.extractor import Tensors
from secure_fed.learning.tensor_files import in_group, pack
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
    model: Tensors
    carry: Tensors
    update_sizes: Mapping[str, float]

    @classmethod
    def of(
        cls, model: Tensors, carry: Tensors, round_: int, stage: int, sizes: Mapping[str, float]
    ) -> "SharedState":
        """Copy the state, since a stage may change tensors in place."""
        return cls(round_, stage, _copied(model), _copied(carry), dict(sizes))

    @classmethod
    def parse(cls, data: bytes) -> "SharedState":
        """Decode what `encoded` returned."""
        tensors = load(data)
        sizes = {name: float(size) for name, size in in_group(tensors, "size/").items()}
        round_, stage = tensors["next"].tolist()
        return cls(round_, stage, in_group(tensors, "model/"), in_group(tensors, "carry/"), sizes)

    def encoded(self) -> bytes:
        """Return the state as safetensors. Equal states give equal bytes."""
        sizes = {k: torch.tensor(v, dtype=torch.float64) for k, v in self.update_sizes.items()}
        groups = {"model": self.model, "carry": self.carry, "size": sizes}
        tensors = {f"{group}/{k}": v for group, own in groups.items() for k, v in own.items()}
        return pack(tensors | {"next": torch.tensor([self.round, self.stage])})

    def load_into(self, half: CoordinatorHalf) -> None:
        """Give a half this state."""
        half.model, half.carry = _copied(self.model), _copied(self.carry)


def _copied(tensors: Tensors) -> Tensors:
    shared = (name for name in sorted(tensors) if not name.startswith(OWN))
    return {name: tensors[name].detach().to("cpu", copy=True) for name in shared}
