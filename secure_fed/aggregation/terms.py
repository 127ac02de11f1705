"""The terms of a sum: its arrays, their bounds and widths, and whether they are weighted.

The terms are a part of the broadcast, so a sum opens only among clients that saw the same.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import ArrayLike

from secure_fed.errors import InputError
from secure_fed.protocols.derive import digest
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.fixed_point import Floats, Layout, Segment, steps_per_site
from secure_fed.protocols.messages import Count, Record

Values = ArrayLike | Mapping[str, ArrayLike]

MAX_ARRAYS = 65_536
TERMS, BROADCAST = "terms", "broadcast"  # the parts of a sum's broadcast
# The segments that follow the arrays' own, which are named by their numbers.
WEIGHT, CLIPPED, WITHHELD = "weight", "clipped", "withheld"
_UNNAMED = "the array"
_Bound = Annotated[float, Meta(ge=1e-100, le=1e100)]


@dataclass(frozen=True)
class Weighted:
    """A client's values with a weight. Only the total of the weights is revealed.

    Attributes:
        values: An array, or named arrays.
        weight: How many times the values count, such as a number of rows, up to `max_weight`.
    """

    values: Values
    weight: float


@dataclass(frozen=True)
class Call:
    """The sum that a client is asked to upload to.

    Attributes:
        number: The sum's number in the run.
        broadcast: What the server gave to `Server.start`. All clients in a sum saw the same.
        shapes: Each array's shape, by its name. A lone array is named "the array".
        bounds: The largest magnitude that each array's values may have, by its name.
        max_weight: The largest weight, or None if the sum has no weights.
    """

    number: int
    broadcast: bytes
    shapes: Mapping[str, tuple[int, ...]]
    bounds: Mapping[str, float]
    max_weight: float | None


class _Array(Record, frozen=True, array_like=True):
    name: str
    shape: Annotated[tuple[Count, ...], Meta(max_length=32)]
    bound: _Bound
    bits: Literal[16, 32]


class SumTerms(Record, frozen=True, array_like=True):
    """The terms as they are broadcast. Unless `named` is set, there is exactly one array."""

    arrays: Annotated[tuple[_Array, ...], Meta(min_length=1, max_length=MAX_ARRAYS)]
    named: bool
    max_weight: _Bound | None

    @classmethod
    def of(
        cls,
        like: Values,
        bound: float | Mapping[str, float],
        bits: int | Mapping[str, int],
        max_weight: float | None,
    ) -> "SumTerms":
        """Build the terms from the arguments of `Server.start`, or raise `InputError`."""
        arrays = by_name(like)
        if not 0 < len(arrays) <= MAX_ARRAYS:
            raise InputError(f"there are {len(arrays)} arrays; give 1 to {MAX_ARRAYS}")
        if max_weight is not None:
            max_weight = _positive("max_weight", max_weight)
        described = []
        for name, array in arrays.items():
            if not isinstance(name, str):
                raise InputError(f"an array is named {name!r}; name each with a string")
            if (width := _own(bits, name)) not in (16, 32):
                raise InputError(f"the bits of {name} are {width!r}; give 16 or 32")
            limit = _positive(f"the bound of {name}", _own(bound, name))
            try:
                shape = tuple(np.shape(array))
            except ValueError:
                raise InputError(f"{name} is ragged; give rows of equal length") from None
            described.append(_Array(name, shape, limit, 16 if width == 16 else 32))
        return cls(tuple(described), isinstance(like, Mapping), max_weight)

    @classmethod
    def parse(cls, data: bytes) -> "SumTerms":
        """Decode the terms from a broadcast, or raise `ViolationError`."""
        try:
            terms = msgspec.msgpack.decode(data, type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise ViolationError(Code.BAD_BROADCAST, "the sum's terms cannot be read") from None
        if len({array.name for array in terms.arrays}) < len(terms.arrays):
            raise ViolationError(Code.BAD_BROADCAST, "the sum's terms name an array twice")
        return terms

    def layout(self, clients: int) -> Layout:
        """Lay out the arrays, then any weight, then the counts of clipping and withholding.

        A weight always has 32 bits, on a grid that carries whole numbers exactly if it can.
        """
        steps = steps_per_site(clients)
        segments = [Segment(str(n), a.shape, a.bound, a.bits) for n, a in enumerate(self.arrays)]
        if self.max_weight is not None:
            scale = math.ldexp(0.5, math.frexp(steps / self.max_weight)[1])
            segments.append(Segment(WEIGHT, (), max(steps / scale, self.max_weight)))
        segments += [Segment(CLIPPED, (), steps), Segment(WITHHELD, (len(self.arrays),), steps)]
        return Layout(segments, clients)

    def call(self, number: int, broadcast: bytes) -> Call:
        """Describe the sum to the function that makes a client's values."""
        shapes = {array.name: array.shape for array in self.arrays}
        bounds = {array.name: array.bound for array in self.arrays}
        return Call(number, broadcast, shapes, bounds, self.max_weight)

    @property
    def digest(self) -> bytes:
        """A digest of the terms that does not depend on the order of their arrays."""
        arrays = sorted(self.arrays, key=lambda array: array.name)
        return digest("terms", arrays, self.named, self.max_weight)

    def withheld(self, opened: Mapping[str, Floats]) -> dict[str, int]:
        """Count the clients that withheld each array, leaving out the arrays that none did."""
        counts = zip(self.arrays, opened[WITHHELD], strict=True)
        return {array.name: int(count) for array, count in counts if count}

    def totals(self, opened: Mapping[str, Floats]) -> dict[str, Floats]:
        """Return each array's weighted sum, or NaN if it was withheld. This changes `opened`."""
        totals = {array.name: np.asarray(opened[str(n)]) for n, array in enumerate(self.arrays)}
        if self.max_weight is not None:
            for total in totals.values():
                total *= self.max_weight
        for name in self.withheld(opened):
            totals[name].fill(np.nan)
        return totals


def by_name(values: Values) -> Mapping[str, ArrayLike]:
    """Return named arrays as they are, or a lone array under the name that messages give it."""
    return values if isinstance(values, Mapping) else {_UNNAMED: values}


def _own(setting: float | Mapping[str, float], name: str) -> float | None:
    return setting.get(name) if isinstance(setting, Mapping) else setting


def _positive(what: str, value: Any) -> float:
    if not (isinstance(value, Real) and 1e-100 <= float(value) <= 1e100):
        raise InputError(f"{what} is {value!r}; give a number from 1e-100 to 1e100")
    return float(value)
