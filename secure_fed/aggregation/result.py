"""An opened sum, and the evidence from which a client can check it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from secure_fed.aggregation.terms import CLIPPED, WEIGHT, SumTerms
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.fixed_point import Floats
from secure_fed.protocols.messages import Count, Digest, Names, Record

Array = NDArray[np.float64]
_T = TypeVar("_T", Array, dict[str, Array])


@dataclass(frozen=True)
class Result(Generic[_T]):
    """An opened sum.

    Attributes:
        total: The sum of the clients' values, each times its weight, in float64.
        weight: The sum of their weights, or their number if the sum has no weights.
        clients: The names of the clients that are in the sum.
        clipped: How many clients with `clip=True` scaled an array or their weight down.
        withheld: For each array that was not finite at some such clients, how many they are.
            That array's total is NaN.
    """

    total: _T
    weight: float
    clients: tuple[str, ...]
    clipped: int = 0
    withheld: Mapping[str, int] = field(default_factory=dict)

    @property
    def mean(self) -> _T:
        """The total divided by the weight. It raises `ZeroDivisionError` if the weight is zero."""
        factor = 1 / self.weight
        if isinstance(self.total, dict):
            return {name: np.asarray(total * factor) for name, total in self.total.items()}
        return np.asarray(self.total * factor)


def result_of(terms: SumTerms, opened: dict[str, Floats], clients: tuple[str, ...]) -> Result[Any]:
    """Read a sum's segments as the arrays that its terms name. This changes `opened`."""
    totals = cast(dict[str, Array], terms.totals(opened))
    total: Any = totals if terms.named else next(iter(totals.values()))
    weight = float(opened.get(WEIGHT, len(clients)))
    return Result(total, weight, clients, int(opened[CLIPPED]), terms.withheld(opened))


class ShownTotal(Record, frozen=True, array_like=True):
    """A total with its tag, and all that the tag's key depends on. `broadcast` is a SHA-256."""

    number: Count
    terms: bytes
    broadcast: Digest
    clients: Names
    total: memoryview

    @classmethod
    def parse(cls, data: bytes) -> "ShownTotal":
        """Decode evidence, or raise `ViolationError`."""
        try:
            return msgspec.msgpack.decode(data, type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError, TypeError):
            problem = "it is not what `Sum.evidence` returns, or is cut short"
            raise ViolationError(Code.BAD_TOTAL, problem) from None
