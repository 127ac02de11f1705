"""Open a run's model. Only a network, or a formula that is wanted as a module, imports torch."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import msgspec
from safetensors import safe_open

from secure_fed.errors import InputError
from secure_fed.extras import is_installed, require
from secure_fed.learning.predictor import FormulaModel, Predictor
from secure_fed.learning.tensor_files import read_tensors
from secure_fed.plan.formula import Formula
from secure_fed.plan.model_file import FORMAT, fitted_analyses, model_file, notes_of
from secure_fed.plugins import name_of
from secure_fed.storage import MODEL_FILE
from secure_fed.study.keys.analyses import COMPOSITE
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.draft import lookup
from secure_fed.study.keys.settings import ModelKeys
from secure_fed.study.keys.spelling import listing

if TYPE_CHECKING:
    from torch import nn

    from secure_fed.learning.model import Model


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
        The model, on the CPU and in eval mode. Where PyTorch is not installed, a fitted `glm` or
        `cox` has the same `classes`, `read`, `predict` and call, with NumPy arrays for tensors.

    Raises:
        InputError: If there is no whole model there, or it names code that is not allowed.

    Examples:
        >>> import tempfile, torch, secure_fed
        >>> rows = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.arange(40) % 2)
        >>> data = {"kind": "tensors", "shape": [4], "classes": ["no", "yes"]}
        >>> sites = {name: {"rows": 40, "dataset": rows} for name in "abc"}
        >>> study = secure_fed.Study({"rounds": 1, "data": data, "sites": sites})
        >>> with tempfile.TemporaryDirectory() as out:
        ...     model = load_model(secure_fed.simulate(study, out, progress=False).path)
        >>> model.classes, model.predict(model.read(rows)).shape
        (('no', 'yes'), torch.Size([40, 2]))
    """
    model = open_model(run, extractor=extractor, plugins=plugins)
    if isinstance(model, FormulaModel) and is_installed("networks"):
        from secure_fed.learning.model import RegressionModel

        return RegressionModel(model).eval()
    return cast("Model", model)


def open_model(
    run: str | os.PathLike[str], *, extractor: object = None, plugins: Collection[str] = ()
) -> Predictor:
    """Return a run's `Model` or, if it fitted a formula, its `FormulaModel`. See `load_model`."""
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
    tensors = read_tensors(path, FORMAT, tensors=False)[0] if "formula" in notes else {}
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
            model: Predictor = FormulaModel(
                data, msgspec.convert(notes["formula"], Formula), tensors
            )
        else:
            require("networks", f"the network in {path}")
            from secure_fed.learning.model import network_in

            model = network_in(path, data, network := ModelKeys(**notes["model"] | given), allowed)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, RuntimeError):
        if network and network.extractor:
            raise InputError(f"{path} does not fit this extractor; give the run's own") from None
        raise InputError(f"{path} does not hold a whole model; give a run's {MODEL_FILE}") from None
    model._order = _column_order(path, notes)
    return model


def _column_order(path: Path, notes: Mapping[str, Any]) -> list[str]:
    """Return the study's columns in the order in which it listed them, or none if that is lost.

    The order is no part of the plan, so only the coordinator's `metrics.json` has it.
    """
    with suppress(OSError, ValueError, LookupError, TypeError):
        listed = json.loads(path.with_name("metrics.json").read_bytes())["study"]["data"]["columns"]
        if listed == notes["plan"]["data"]["columns"]:
            return list(listed)
    return []
