"""Turn the reply of a node's own app into the arrays and the weight of a sum."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from flwr.app import Array, RecordDict
from flwr.supercore.differential_privacy import KEY_NORM_BIT
from numpy.typing import NDArray

from secure_fed.aggregation import Call, ProtocolError, ShapeError
from secure_fed.aggregation.errors import SERVER
from secure_fed.errors import InputError
from secure_fed.flower.records import ARRAY, METRIC

Arrays = dict[str, NDArray[Any]]

METRIC_NOISE = 1e-3  # the standard deviation of a metric's noise, as a share of the metric
_FLOAT32_ERROR = 2e-7

log = logging.getLogger("flwr")


def model_of(request: RecordDict, call: Call) -> Arrays:
    """Copy the arrays whose changes are to be summed, since the app may change them in place."""
    sent: Mapping[str, Array] = next(iter(request.array_records.values()), {})
    model = {}
    for name, shape in call.shapes.items():
        if name.startswith(METRIC):
            continue
        key = name.removeprefix(ARRAY)
        if key == name or key not in sent or tuple(sent[key].shape) != shape:
            raise ProtocolError(SERVER, f"it asks for {name!r}, which is not in the model")
        model[key] = sent[key].numpy()
    return model


def weight_of(reply: RecordDict, weighted_by: str, client: str) -> float:
    """Return the metric that weighs this node, which is usually its number of examples."""
    weight = _reported(reply).get(weighted_by)
    if not isinstance(weight, int | float):
        raise ShapeError(client, f"its answer has no number {weighted_by!r}; add that metric")
    return float(weight)


def changes(model: Arrays, reply: RecordDict, client: str) -> Arrays:
    """Return the change to each array of the model, which is zero if the reply omits the array."""
    if not model:
        return {}
    holding = [record for record in reply.array_records.values() if model.keys() & set(record)]
    if len(holding) != 1:
        found = f"its answer has {len(holding)} array records with the model's names"
        raise ShapeError(client, f"{found}; give one")
    (trained,) = holding
    if (unknown := set(trained) - model.keys()) and model.keys() - set(trained):
        raise ShapeError(client, f"the model has no array {min(unknown)!r}; keep its names")
    changed = {}
    for key, before in model.items():
        after = trained[key].numpy() if key in trained else before
        if after.shape != before.shape:
            raise ShapeError(client, f"its array {key!r} has lost the shape {before.shape}")
        changed[ARRAY + key] = _difference(after, before)
    return changed


def _difference(after: NDArray[Any], before: NDArray[Any]) -> NDArray[Any]:
    """Subtract, giving zero for an unchanged value even if it is not finite, as in a mask."""
    unchanged = (after == before) | (np.isnan(after) & np.isnan(before))
    difference = np.zeros(after.shape, np.result_type(after, before, np.float32))
    with np.errstate(over="ignore"):
        np.subtract(after, before, out=difference, where=~unchanged, dtype=difference.dtype)
    return difference


def metrics(reply: RecordDict, call: Call, weight: float, secret: Callable[..., bytes]) -> Arrays:
    """Return each metric that the sum names. A missing one is NaN, so that it is withheld."""
    reported, values = _reported(reply), {}
    if KEY_NORM_BIT in reported and METRIC + KEY_NORM_BIT not in call.shapes:
        # Flower's strategy would take the missing bit for a zero, and adapt its norm to that.
        raise InputError("adaptive clipping reads each node's own answer; use fixed clipping")
    for name, shape in call.shapes.items():
        if not name.startswith(METRIC):
            continue
        value = np.asarray(reported.get(name.removeprefix(METRIC), np.full(shape, np.nan)), float)
        if value.shape != shape:
            text = "secure-fed: %s has shape %s, and its bound in the server's `metrics` has %s"
            log.warning(text, name, value.shape, shape)
            value = np.full(shape, np.nan)
        blurred = [
            _blurred(number, weight, call.bounds[name], secret(name, index, number))
            for index, number in enumerate(value.reshape(-1).tolist())
        ]
        values[name] = np.reshape(blurred, shape)
    return values


def _blurred(metric: float, weight: float, bound: float, secret: bytes) -> float:
    """Add noise to a metric, unless its weight makes it a whole count, as with an accuracy.

    Other metrics, such as a recall, are fractions with each node's own denominator. Only one choice
    of such fractions would fit a precise total. The same value always gets the same noise, so that
    asking again does not average it away.
    """
    count = metric * weight
    if not (abs(metric) <= bound and 0 < weight < math.inf):
        return metric
    if math.isclose(count, round(count), rel_tol=_FLOAT32_ERROR):
        blurred = round(count) / weight
    else:
        blurred = metric * np.random.default_rng(int.from_bytes(secret)).normal(1, METRIC_NOISE)
    return min(max(blurred, -bound), bound)


def _reported(reply: RecordDict) -> Mapping[str, Any]:
    return {key: value for record in reply.metric_records.values() for key, value in record.items()}
