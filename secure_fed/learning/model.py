"""The model that a run leaves: the extractor, the ensemble as one head, and how to read inputs."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from secure_fed.data.read import read
from secure_fed.data.rows import as_input
from secure_fed.errors import InputError
from secure_fed.learning.extractor import PREFIX
from secure_fed.learning.heads import ensemble_head
from secure_fed.learning.networks import build_extractor, feature_width
from secure_fed.learning.tensor_files import pack, read_tensors
from secure_fed.study import settings as keys

FORMAT = 1
MODEL_FILE = "model.safetensors"


class Model(nn.Module):
    """Maps a batch from `read` to one logit for each of `classes`. Get one from `load_model`."""

    def __init__(self, data: keys.Data, model: keys.Model) -> None:
        super().__init__()
        self._data = data
        self.classes = tuple(data.classes)
        self.extractor = build_extractor(data, model)
        self.head = nn.Linear(feature_width(model), len(self.classes))

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.head(self.extractor(as_input(x)))
        return scores

    def read(self, path: str | os.PathLike[str]) -> Tensor:
        """A data file as this model's input, prepared exactly as in training."""
        return as_input(read(Path(path), self._data, "ignored", "test").x)


def pack_model(settings: keys.Settings, model: Mapping[str, Tensor]) -> bytes:
    head = ensemble_head(model, len(settings.sites))
    tensors = {name: value for name, value in model.items() if name.startswith(PREFIX)}
    tensors |= {"head.weight": head[:, :-1].clone(), "head.bias": head[:, -1].clone()}
    agreed = settings.agreed()
    return pack(tensors, {"format": FORMAT, "data": agreed["data"], "model": agreed["model"]})


def load_model(run: str | os.PathLike[str]) -> Model:
    """The model in a run folder, or in a `model.safetensors` file: on the CPU, in eval mode."""
    path = Path(run) / MODEL_FILE if Path(run).is_dir() else Path(run)
    if not path.is_file():
        raise InputError(
            f"{path} does not exist; give the folder of a finished run "
            "(`simulate --resume` finishes one that was stopped)"
        )
    tensors, notes = read_tensors(path, FORMAT)
    try:
        data, network = keys.Data(**notes["data"]), keys.Model(**notes["model"])
        with torch.random.fork_rng(devices=[]):
            model = Model(data, network)
        counters = {k: v for k, v in model.state_dict().items() if not v.is_floating_point()}
        model.load_state_dict(counters | tensors)
    except (KeyError, TypeError, ValueError, RuntimeError):
        raise InputError(f"{path} does not hold a whole model; give a run's {MODEL_FILE}") from None
    return model.eval()
