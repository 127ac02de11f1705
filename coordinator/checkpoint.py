"""The run's progress, with the model and what its stages carry. It is saved after every stage."""

from pathlib import Path

import msgspec

from secure_fed.arrays import Named
from secure_fed.coordinator.progress import FORMAT, Progress, read_progress
from secure_fed.learning.tensor_files import in_group, pack, read_tensors
from secure_fed.storage import write_bytes


def save_checkpoint(path: Path, progress: Progress, model: Named, carry: Named) -> None:
    tensors = {f"model/{name}": value for name, value in model.items()}
    tensors |= {f"carry/{name}": value for name, value in carry.items()}
    write_bytes(path, pack(tensors, msgspec.to_builtins(progress)))


def load_checkpoint(path: Path, *, tensors: bool = True) -> tuple[Progress, Named, Named]:
    """Return the saved progress, the model and what the round's stages carry."""
    found = read_tensors(path, FORMAT, tensors=tensors)[0]
    return read_progress(path), in_group(found, "model/"), in_group(found, "carry/")
