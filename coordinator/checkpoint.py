"""Where a run stands and what it has measured. It is saved after every stage."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from protocols.coordinator_sum import Dropout
from protocols.messages import Certificate
from secure_fed.learning.extractor import Tensors
from secure_fed.learning.scores import Scores
from secure_fed.learning.tensor_files import pack, read_tensors
from secure_fed.storage import write_bytes

FORMAT = 1


class StepRecord(Struct):
    round: int
    name: str
    seconds: float = 0.0
    is_sum: bool = False
    survivors: int = 0
    failure: str | None = None
    bytes_up: int = 0
    bytes_down: int = 0
    dropouts: list[Dropout] = []
    smallest_group: int | None = None


class RoundRecord(Struct):
    round: int
    accuracy: float | None = None
    auc: float | None = None
    notes: dict[str, Any] = {}


class Progress(Struct):
    format: int = FORMAT
    round: int = 1
    stage: int = 0  # the next one to run
    failed_rounds: int = 0  # in a row
    ended: str | None = None  # why the run may not go on
    steps: list[StepRecord] = []
    rounds: list[RoundRecord] = []
    scores: Scores | None = None  # the latest
    # Opened sums, oldest first, for as long as one is some site's last.
    certificates: list[Certificate] = []

    def last_opened(self) -> dict[str, Certificate]:
        return {site: found for found in self.certificates for site in found.survivors}

    def add_certificate(self, certificate: Certificate) -> None:
        self.certificates.append(certificate)
        needed = {found.position for found in self.last_opened().values()}
        self.certificates = [found for found in self.certificates if found.position in needed]


def save_checkpoint(path: Path, progress: Progress, model: Tensors, carry: Tensors) -> None:
    tensors = {f"model/{name}": value for name, value in model.items()}
    tensors |= {f"carry/{name}": value for name, value in carry.items()}
    write_bytes(path, pack(tensors, msgspec.to_builtins(progress)))


def load_checkpoint(path: Path) -> tuple[Progress, Tensors, Tensors]:
    tensors, notes = read_tensors(path, FORMAT)
    model, carry = (
        {key.removeprefix(group): value for key, value in tensors.items() if key.startswith(group)}
        for group in ("model/", "carry/")
    )
    return msgspec.convert(notes, Progress), model, carry
