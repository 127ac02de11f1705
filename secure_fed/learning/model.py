"""The model that a run leaves: the extractor, the ensemble as one head, and how to read inputs."""

import json
import logging
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import safe_open
from torch import Tensor, nn

from secure_fed.data.datasets import read_dataset
from secure_fed.data.python_objects import is_in_memory
from secure_fed.data.read import read
from secure_fed.data.read_counts import ReadCounts
from secure_fed.data.rows import Rows, as_input, pieces_of
from secure_fed.errors import InputError
from secure_fed.learning.batches import PreparedRows, may_be_prepared, may_be_raw
from secure_fed.learning.formula import LinearPredictor
from secure_fed.learning.heads import ensemble_head
from secure_fed.learning.networks import build_network, frozen_tensors
from secure_fed.learning.tensor_files import pack, read_tensors
from secure_fed.learning.text_encoder import with_stored_files
from secure_fed.plan.formula import Formula
from secure_fed.plan.model_file import FORMAT, fitted_analyses, model_file, model_notes, notes_of
from secure_fed.plan.plan import Plan
from secure_fed.plan.steps import EXTRACTOR
from secure_fed.plugins import admit, name_of
from secure_fed.storage import CHECKPOINT_FILE, MODEL_FILE
from secure_fed.study.keys.analyses import COMPOSITE
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.draft import lookup
from secure_fed.study.keys.settings import ModelKeys
from secure_fed.study.keys.spelling import listing
from secure_fed.tasks import task_of
from secure_fed.upgrade.frozen import with_norm_in_head
from secure_fed.upgrade.last_model import last_model

_ROWS_AT_A_TIME = 256

log = logging.getLogger("secure_fed")


def _batch(x: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise InputError(
            f"a model takes a tensor, not {type(x).__name__}; prepare a file, a DataFrame, an "
            "array or a Dataset with model.read(data), or call model.predict(data)"
        )
    return x


class Model(nn.Module):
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
        super().__init__()
        self._data, self._source, self._allowed = data, source, allowed
        self._task, self._order = task_of(data), list(data.columns)
        self._prepared = PreparedRows()
        self.classes = tuple(self._task.output_names)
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
        batch = x if isinstance(x, Tensor) and self._is_prepared(x) else self._rows(x)
        return torch.cat([self._predict(piece) for piece in pieces_of(batch, _ROWS_AT_A_TIME)])

    @torch.no_grad()
    def _predict(self, x: Tensor) -> Tensor:
        return self._task.predictions(self._outputs(x).double())

    def _is_prepared(self, x: Tensor) -> bool:
        if x in self._prepared:
            return True
        if not may_be_prepared(x, self._data):
            return False
        is_table = self._data.kind == "table" and len(x) > 0
        if is_table and may_be_raw(x, self._data, self._order or sorted(self._data.columns)):
            if not self._order or torch.allclose(self._rows(x).to(x), x, equal_nan=True):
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
        self._prepared.add(batch := as_input(self._rows(path)))
        return batch

    def _rows(self, given: Any) -> Tensor:
        is_cells = isinstance(given, list) and self._data.kind in ("table", "text")
        if self._data.text and isinstance(given, str) and not os.path.exists(given):  # noqa: PTH110
            raise InputError("this string names no file; give a path, or give texts in a list")
        if not (isinstance(given, str | os.PathLike) or is_in_memory(given) or is_cells):
            return (
                Rows.join(read_dataset(given, "the Dataset", self._data, "ignored")).as_tensors().x
            )
        rows = read(*self._opened(given, with_labels=False), "ignored", "test")
        for caution in self._cautions(rows.tally or ReadCounts()):
            log.warning("%s", caution)
        return rows.as_tensors().x

    def _opened(self, given: Any, *, with_labels: bool) -> tuple[Path, Data]:
        """Return a path or data in memory as a file, with the keys for reading it."""
        if isinstance(given, str | os.PathLike):
            return Path(given), self._data_for_files()
        from secure_fed.data.data_copy import DataCopy  # it imports Arrow

        data = self._data.model_copy(update={"reader": None})
        return DataCopy.of(given, "data").file_for(
            data, self._order, to_predict=not with_labels
        ), data

    def _data_for_files(self) -> Data:
        """Return the keys for reading a file, and load their reader if it is allowed."""
        if self._data.reader is None:
            return self._data
        reader = admit(self._data.reader, "data.reader", self._allowed, self._source)
        return self._data.model_copy(update={"reader": reader})

    def _cautions(self, tally: ReadCounts) -> list[str]:
        """Return warnings for the user about the rows that were read."""
        return []


class RegressionModel(Model):
    """A `Model` that is a formula. It takes a table's values in their own units, in float64."""

    def __init__(self, data: Data, formula: Formula, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(data, None)
        self._link, self.predictor = formula.link, LinearPredictor(formula, data)
        self.predictor.load_state_dict(tensors)
        self(torch.zeros(1, *data.input_shape))  # it raises if the formula is not of this data

    def forward(self, x: Tensor) -> Tensor:
        predictor: Tensor = self.predictor(_batch(x))
        if self._link == "logit":
            return nn.functional.pad(predictor, (1, 0))
        if self._data.time_bins:
            hazards = self._hazards(x)
            return hazards + (-(-hazards).expm1()).log()
        return predictor.exp() if self._link == "log" else predictor

    @torch.no_grad()
    def _predict(self, x: Tensor) -> Tensor:
        if self._data.time_bins:
            return -(-self._hazards(x).cumsum(1)).expm1().mean(1, keepdim=True)
        outputs = self.forward(x)
        return outputs.softmax(1) if self._link == "logit" else outputs

    def _hazards(self, x: Tensor) -> Tensor:
        """Return the cumulative hazard within each time bin."""
        ends = torch.tensor([0, *self._data.time_bins], dtype=torch.float64)
        rates: Tensor = self.predictor(_batch(x)).exp()
        return rates * ends.diff()

    def _cautions(self, tally: ReadCounts) -> list[str]:
        gaps = {name: of.missing + of.unknown for name, of in tally.columns.items()}
        text = "{:,} rows have no value of {!r}, and are predicted as if they had a typical one"
        return [text.format(count, name) for name, count in gaps.items() if count]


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


def load_model(
    run: str | os.PathLike[str],
    *,
    extractor: nn.Module | Callable[[], nn.Module] | None = None,
    plugins: Collection[str] = (),
) -> Model:
    """Load the model that a run trained.

    Args:
        run: A run's folder, or a `model.safetensors` file.
        extractor: The study's `model.extractor`, if that was an object in another process.
        plugins: The entry points that the file may load, as its extractor or its reader.

    Returns:
        The model, on the CPU and in eval mode.

    Raises:
        InputError: If there is no whole model there, or it names code that is not allowed.

    Examples:
        >>> import tempfile, secure_fed
        >>> rows = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.arange(40) % 2)
        >>> data = {"kind": "tensors", "shape": [4], "classes": ["no", "yes"]}
        >>> sites = {name: {"rows": 40, "dataset": rows} for name in "abc"}
        >>> study = secure_fed.Study({"rounds": 1, "data": data, "sites": sites})
        >>> with tempfile.TemporaryDirectory() as out:
        ...     model = load_model(secure_fed.simulate(study, out, progress=False).path)
        >>> model.classes, model.predict(model.read(rows)).shape
        (('no', 'yes'), torch.Size([40, 2]))
    """
    path = model_file(run)
    if not path.is_file():
        raise InputError(
            f"{path} does not exist; give the folder of a finished run "
            "(`simulate --resume` finishes one that was stopped)"
        )
    notes = notes_of(path)
    if lookup(notes, "plan", COMPOSITE) and (names := fitted_analyses(path.parent)):
        raise InputError(
            f"{path.parent} holds several analyses; give the folder of one, such as "
            f"{path.parent / names[0]}, or add --analysis with one of {listing(names)}"
        )
    tensors = read_tensors(path, FORMAT)[0] if "formula" in notes else {}
    with safe_open(path, "np") as file:
        has_tensors = bool(file.keys())
    if "data" in notes and not (tensors or ("model" in notes and has_tensors)):
        raise InputError(
            f"{path} holds no model that predicts, since its method fits none or its run failed; "
            "give another run"
        )
    given = {} if extractor is None else {"extractor": name_of(extractor)}
    allowed, network = frozenset([plugins] if isinstance(plugins, str) else plugins), None
    try:
        data = Data(**notes["data"])
        if "formula" in notes:
            fitted = RegressionModel(data, msgspec.convert(notes["formula"], Formula), tensors)
            fitted._order = _column_order(path, notes)
            return fitted.eval()
        network = ModelKeys(**notes["model"] | given)
        if network.encoder:
            data = with_stored_files(data, network.encoder, path)
        with torch.random.fork_rng(devices=[]):
            model = Model(data, network, str(path), allowed)
        counters = {k: v for k, v in model.state_dict().items() if not v.is_floating_point()}
        model.load_state_dict(counters | tensors_of(path, data, model._network))
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError):
        if network and network.extractor:
            raise InputError(f"{path} does not fit this extractor; give the run's own") from None
        raise InputError(f"{path} does not hold a whole model; give a run's {MODEL_FILE}") from None
    model._order = _column_order(path, notes)
    return model.eval()


def _column_order(path: Path, notes: Mapping[str, Any]) -> list[str]:
    """Return the study's columns in the order in which it listed them, or none if that is lost.

    The order is no part of the plan, so only the coordinator's `metrics.json` has it.
    """
    with suppress(OSError, ValueError, LookupError, TypeError):
        listed = json.loads(path.with_name("metrics.json").read_bytes())["study"]["data"]["columns"]
        if listed == notes["plan"]["data"]["columns"]:
            return list(listed)
    return []
