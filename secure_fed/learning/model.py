"""The model that a run leaves: the extractor, the ensemble as one head, and how to read inputs."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from secure_fed.data.datasets import read_dataset
from secure_fed.data.read import read
from secure_fed.data.rows import Rows, as_input
from secure_fed.errors import InputError
from secure_fed.learning.heads import ensemble_head
from secure_fed.learning.networks import build_network
from secure_fed.learning.tasks import task_of
from secure_fed.learning.tensor_files import pack, read_tensors
from secure_fed.plan.plan import Plan
from secure_fed.plan.start import MODEL_FORMAT
from secure_fed.plan.steps import EXTRACTOR
from secure_fed.plan.tasks import TASKS
from secure_fed.plugins import admit, name_of
from secure_fed.schema import settings as keys
from secure_fed.schema.data_keys import Data
from secure_fed.storage import MODEL_FILE

FORMAT = MODEL_FORMAT


class Model(nn.Module):
    """Maps a batch from `read` to one logit for each of `classes`. Get one from `load_model`.

    For multilabel, `classes` are the labels. For regression it gives the label's value, and for
    survival the log odds of the hazard in each time bin.
    """

    def __init__(
        self,
        data: Data,
        model: keys.Model,
        source: str = MODEL_FILE,
        allowed: Collection[str] = (),
    ) -> None:
        super().__init__()
        self._data, self._source, self._allowed = data, source, allowed
        if model.extractor:
            extractor = admit(model.extractor, "model.extractor", allowed, source)
            model = model.model_copy(update={"extractor": extractor})
        self.classes = tuple(data.classes if data.task == "classification" else data.labels)
        self._task = task_of(data)
        network = build_network(data, model)
        self.front, self.extractor = network.front, network.trained
        self.head = nn.Linear(network.width, TASKS[data.task].outputs(data))

    def forward(self, x: Tensor) -> Tensor:
        return self._task.link(self._outputs(x))

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        """The numbers that `secure-fed predict` writes for a batch: (rows, columns), in float64."""
        return self._task.predictions(self._outputs(x).double())

    def _outputs(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.head(self.extractor(self.front(as_input(x))))
        return outputs

    def read(self, path: str | os.PathLike[str] | Dataset[Any]) -> Tensor:
        """A data file or a Dataset as this model's input, prepared exactly as in training."""
        if not isinstance(path, str | os.PathLike):
            return as_input(Rows.join(read_dataset(path, "the Dataset", self._data, "ignored")).x)
        return as_input(read(Path(path), self._data_for_files(), "ignored", "test").x)

    def _data_for_files(self) -> Data:
        """How to read a file. Only this needs the reader, so only this asks if it is allowed."""
        if self._data.reader is None:
            return self._data
        reader = admit(self._data.reader, "data.reader", self._allowed, self._source)
        return self._data.model_copy(update={"reader": reader})


def pack_model(plan: Plan, model: Mapping[str, Tensor], front: nn.Module) -> bytes:
    head = ensemble_head(model, len(plan.sites))
    tensors = {name: value for name, value in model.items() if name.startswith(EXTRACTOR)}
    tensors |= {"head.weight": head[:, :-1].clone(), "head.bias": head[:, -1].clone()}
    tensors |= {k: v.to("cpu", copy=True) for k, v in front.state_dict(prefix="front.").items()}
    return pack(tensors, model_notes(plan))


def model_notes(plan: Plan) -> dict[str, Any]:
    """What a model's file says of its inputs and its network."""
    notes = {"format": FORMAT, "data": plan.agreed["data"]}
    return notes | ({"model": plan.agreed["model"]} if plan.declaration.network else {})


def model_file(run: str | os.PathLike[str]) -> Path:
    """Given a run folder, or that file itself."""
    return Path(run) / MODEL_FILE if Path(run).is_dir() else Path(run)


def load_model(
    run: str | os.PathLike[str],
    *,
    extractor: nn.Module | Callable[[], nn.Module] | None = None,
    plugins: Collection[str] = (),
) -> Model:
    """The model in a run folder, or in a `model.safetensors` file: on the CPU, in eval mode.

    `extractor` is the study's `model.extractor`, if that was an object in another process.
    `plugins` names the entry points that the file may load, as its extractor or its reader.
    """
    path = model_file(run)
    if not path.is_file():
        raise InputError(
            f"{path} does not exist; give the folder of a finished run "
            "(`simulate --resume` finishes one that was stopped)"
        )
    tensors, notes = read_tensors(path, FORMAT)
    if "data" in notes and not (tensors and "model" in notes):
        raise InputError(
            f"{path} holds no model that predicts, since its method fits none or its fit failed; "
            "give another run"
        )
    given = {} if extractor is None else {"extractor": name_of(extractor)}
    allowed, network = frozenset([plugins] if isinstance(plugins, str) else plugins), None
    try:
        data, network = Data(**notes["data"]), keys.Model(**notes["model"] | given)
        with torch.random.fork_rng(devices=[]):
            model = Model(data, network, str(path), allowed)
        counters = {k: v for k, v in model.state_dict().items() if not v.is_floating_point()}
        model.load_state_dict(counters | tensors)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError):
        if network and network.extractor:
            raise InputError(f"{path} does not fit this extractor; give the run's own") from None
        raise InputError(f"{path} does not hold a whole model; give a run's {MODEL_FILE}") from None
    return model.eval()
