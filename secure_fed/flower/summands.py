"""Describe a round's model and metrics as one sum, and turn the opened sum into their means."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, MetricRecord
from numpy.typing import NDArray

from secure_fed.aggregation import Result
from secure_fed.errors import InputError
from secure_fed.flower.records import ARRAY, METRIC
from secure_fed.protocols.fixed_point import steps_per_site

Arrays = dict[str, NDArray[np.float64]]

_COUNTER_BOUND = 2.0**16  # of the change to an array of integers, such as a count of batches
_VARIANCES = ("running_var", "moving_variance")

log = logging.getLogger("flwr")


@dataclass(frozen=True)
class Summands:
    """The arrays and metrics of one round. `model` is empty in a round of evaluation."""

    model: Mapping[str, NDArray[Any]]
    bound: float | Mapping[str, float]
    bits: int
    metrics: Mapping[str, float | Sequence[float]]
    max_weight: float

    def __post_init__(self) -> None:
        for name, most in self.metrics.items():
            if not (np.ndim(most) == 0 or (np.ndim(most) == 1 and len(set(np.ravel(most))) == 1)):
                raise InputError(
                    f"the bound of the metric {name!r} is {most!r}; give a number, or for a list "
                    "the same number once for each of its values"
                )

    def terms(self) -> dict[str, Any]:
        """Return the arguments for `Server.start`. Counters and metrics always have 32 bits."""
        like = {ARRAY + name: array for name, array in self.model.items()}
        bound = {ARRAY + name: self._bound(name) for name in self.model}
        reals = [name for name, array in like.items() if array.dtype.kind == "f"]
        for name, most in self.metrics.items():
            like[METRIC + name], bound[METRIC + name] = np.asarray(most), np.ravel(most)[0]
        bits = dict.fromkeys(like, 32) | dict.fromkeys(reals, self.bits)
        return {"like": like, "bound": bound, "bits": bits, "max_weight": self.max_weight}

    def _bound(self, name: str) -> float:
        if not isinstance(self.bound, Mapping):
            return self.bound if self.model[name].dtype.kind == "f" else _COUNTER_BOUND
        if name not in self.bound:
            raise InputError(f"bound lacks the array {name!r}; give each a bound, or all one")
        return self.bound[name]

    def mean_model(self, result: Result[Arrays]) -> ArrayRecord:
        """Return the weighted mean of the clients' models."""
        mean = {}
        for name, before in self.model.items():
            after = before + result.total[ARRAY + name] / result.weight
            # Rounding can take a tiny variance below zero.
            mean[name] = Array(np.asarray(after.clip(0) if name.endswith(_VARIANCES) else after))
        return self.in_own_types(ArrayRecord(mean))

    def in_own_types(self, arrays: ArrayRecord) -> ArrayRecord:
        """Cast arrays back to the model's dtypes, since a strategy turns integers into floats."""
        typed = {}
        for name, array in arrays.items():
            values = array.numpy()
            kind = self.model.get(name, values).dtype
            typed[name] = Array(np.asarray(values if kind.kind == "f" else values.round(), kind))
        return ArrayRecord(typed)

    def mean_metrics(self, result: Result[Arrays]) -> MetricRecord:
        """Average the metrics that all clients reported. A mean over fewer could be one's own."""
        opened = (name for name in self.metrics if METRIC + name not in result.withheld)
        return MetricRecord(
            {n: (result.total[METRIC + n] / result.weight).tolist() for n in opened}
        )

    def warn_if_rounded_away(self, result: Result[Arrays], clients: int) -> None:
        """Warn if the bounds are so wide that rounding makes up much of the largest change."""
        step = self.max_weight / steps_per_site(clients, self.bits)
        reals = (name for name, array in self.model.items() if array.dtype.kind == "f")
        sizes = [np.abs(result.total[ARRAY + n]).max(initial=0) / self._bound(n) for n in reals]
        if sizes and max(sizes) < 10 * step * clients**0.5:
            log.warning(
                "secure-fed: the updates are only a few steps of the grid; lower bound or "
                "max_weight towards their real size, or use 32 bits"
            )
