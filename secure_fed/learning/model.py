"""The model that a run leaves: the extractor, the ensemble as one head, and how to read inputs."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from secure_fed.arrays import Kind, as_tensor, like
from secure_fed.data.read_counts import ReadCounts
from secure_fed.data.rows import as_input, pieces_of
from secure_fed.errors import InputError
from secure_fed.learning.batches import PreparedRows, may_be_prepared, may_be_raw
from secure_fed.learning.heads import ensemble_head
from secure_fed.learning.networks import build_network, frozen_tensors
from secure_fed.learning.predictor import ROWS_AT_A_TIME, FormulaModel, Predictor
from secure_fed.learning.tensor_files import pack, read_tensors
from secure_fed.learning.text_encoder import with_stored_files
from secure_fed.plan.model_file import FORMAT, model_notes
from secure_fed.plan.plan import Plan
from secure_fed.plan.steps import EXTRACTOR
from secure_fed.plugins import admit
from secure_fed.storage import CHECKPOINT_FILE, MODEL_FILE
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.settings import ModelKeys
from secure_fed.upgrade.frozen import with_norm_in_head
from secure_fed.upgrade.last_model import last_model


def _batch(x: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise InputError(
            f"a model takes a tensor, not {type(x).__name__}; prepare a file, a DataFrame, an "
            "array or a Dataset with model.read(data), or call model.predict(data)"
        )
    return x


class Model(nn.Module, Predictor):
    """A trained model, as a `torch.nn.Module`. Get one from `load_model`.

    Calling it on a batch from `read` gives one logit for each of `classes`. For regression it gives
    the label's value, and for survival the log odds of the hazard in each time bin. For
    segmentation the logits are (images, classes, height, width).

    Attributes:
        classes: The names of the classes or, for multilabel, of the labels. Otherwise it is empty.
    """

    def __init__(
        self,
        data: Data,
        model: ModelKeys | None,
        source: str = MODEL_FILE,
        allowed: Collection[str] = (),
    ) -> None:
        nn.Module.__init__(self)
        Predictor.__init__(self, data, source, allowed)
        self._prepared = PreparedRows()
        if model is None:  # a subclass has no network
            return
        if model.extractor:
            extractor = admit(model.extractor, "model.extractor", allowed, source)
            model = model.model_copy(update={"extractor": extractor})
        self._network, network = model, build_network(data, model)
        self.front, self.extractor = network.front, network.trained
        self.head = self._task.head.module(network.width)

    def forward(self, x: Tensor) -> Tensor:
        return self._task.link(self._outputs(_batch(x)))

    def predict(self, x: Any) -> Tensor:
        """Return the numbers that `secure-fed predict` writes, as (rows, columns) in float64.

        For segmentation it is each pixel's class, as int8 of (images, height, width) at the study's
        `data.image_size`.

        Args:
            x: Anything that `read` takes, or a batch that it gave. There is one row of the result
                for each row of a DataFrame or an array, in the same order.

        Raises:
            InputError: If the data does not fit the model, or if a tensor could be either raw
                values or a batch from `read`.
        """
        batch = x if isinstance(x, Tensor) and self._is_prepared(x) else as_tensor(self._rows(x))
        return torch.cat([self._predict(piece) for piece in pieces_of(batch, ROWS_AT_A_TIME)])

    @torch.no_grad()
    def _predict(self, x: Kind) -> Kind:
        return like(x, self._task.predictions(self._outputs(as_tensor(x)).double()))

    def _is_prepared(self, x: Tensor) -> bool:
        if x in self._prepared:
            return True
        if not may_be_prepared(x, self._data):
            return False
        is_table = self._data.kind == "table" and len(x) > 0
        if is_table and may_be_raw(x, self._data, self._order or sorted(self._data.columns)):
            if not self._order or torch.allclose(as_tensor(self._rows(x)).to(x), x, equal_nan=True):
                return True
            raise InputError(
                "this tensor may hold raw values, or a batch from model.read; give x.numpy() for "
                "raw values, or give predict the data itself without reading it first"
            )
        return True

    def _outputs(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.head(self.extractor(self.front(as_input(x))))
        return outputs

    def read(self, path: Any) -> Tensor:
        """Return data as this model's input, prepared as in training. Labels are ignored.

        Args:
            path: A file or folder of the kind that the sites had, a DataFrame, an array, a tensor
                of raw values, a list of texts, or a Dataset. An array's columns are in the study's
                order.

        Raises:
            InputError: If the data does not fit the model, or its reader is not allowed to load.
        """
        self._prepared.add(batch := as_input(as_tensor(self._rows(path))))
        return batch


class RegressionModel(Model):
    """A `FormulaModel` as a `Model`. It takes a table's values in their own units, in float64."""

    def __init__(self, formula: FormulaModel) -> None:
        super().__init__(formula._data, None)
        self._formula, self._order, self.predictor = formula, formula._order, nn.Module()
        for name, value in formula.fitted.items():
            self.predictor.register_buffer(name, torch.tensor(value))

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self._formula.response.outputs(_batch(x), self._fitted())
        return outputs

    @torch.no_grad()
    def _predict(self, x: Kind) -> Kind:
        return like(x, self._formula.response.predictions(as_tensor(x), self._fitted()))

    def _fitted(self) -> dict[str, Tensor]:
        return dict(self.predictor.named_buffers())

    def _cautions(self, tally: ReadCounts) -> list[str]:
        return self._formula._cautions(tally)


def trained_shapes(plan: Plan) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the tensors that a run trains, as its model's file names them."""
    head = plan.task.head.stored(torch.empty(plan.head_shape, device="meta"))
    trained = {each.name: tuple(each.shape) for each in plan.extractor_changes}
    return trained | {name: tuple(value.shape) for name, value in head.items()}


def pack_model(plan: Plan, model: Mapping[str, Tensor], *, is_adapted: bool = False) -> bytes:
    """Return a network's model file. `is_adapted` marks one adapted after the last sum."""
    head = ensemble_head(model, len(plan.sites))
    tensors = {name: value for name, value in model.items() if name.startswith(EXTRACTOR)}
    tensors |= plan.task.head.stored(head)
    if plan.network.front_bytes:  # tied tensors are copied, since a file cannot share their memory
        tensors |= {name: value.clone() for name, value in frozen_tensors(plan).items()}
    return pack(tensors, model_notes(plan, is_adapted=is_adapted))


def tensors_of(path: Path, data: Data, network: ModelKeys) -> dict[str, Tensor]:
    """Return the tensors of this network from the file that `model_file` found."""
    if path.name == CHECKPOINT_FILE:
        return with_norm_in_head(last_model(path, data, network), network)
    return with_norm_in_head(read_tensors(path, FORMAT)[0], network)


def network_in(path: Path, data: Data, network: ModelKeys, allowed: Collection[str]) -> Model:
    """Build the network that a model's file describes, and load its tensors."""
    if network.encoder:
        data = with_stored_files(data, network.encoder, path)
    with torch.random.fork_rng(devices=[]):
        model = Model(data, network, str(path), allowed)
    counters = {k: v for k, v in model.state_dict().items() if not v.is_floating_point()}
    model.load_state_dict(counters | tensors_of(path, data, model._network))
    return model.eval()
