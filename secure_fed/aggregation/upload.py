"""Turn a client's arrays into its part of a sum: check them, clip them if it clips, weigh them."""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from secure_fed.aggregation.errors import BoundError, ShapeError
from secure_fed.aggregation.terms import (
    CLIPPED,
    WEIGHT,
    WITHHELD,
    SumTerms,
    Values,
    Weighted,
    by_name,
)
from secure_fed.protocols.arrays import real_array
from secure_fed.protocols.fixed_point import BLOCK, Contribution, Floats, Layout, peak

ROUNDING_NOISE = 0.7  # the standard deviation of a weighted value's noise, in steps of the grid

log = logging.getLogger("secure_fed.aggregation")


def contribution(
    terms: SumTerms, clients: int, client: str, given: Values | Weighted, *, clip: bool
) -> Contribution:
    """Build what `client` adds to a sum among `clients` clients.

    Raises `ShapeError` or `BoundError`, whose texts quote no value. With `clip`, an array past its
    bound is scaled down, and one that is not finite is withheld. The sum counts both.
    """
    weight = _weight(terms, client, given)
    arrays = _arrays(terms, client, given.values if isinstance(given, Weighted) else given)
    most, clipped = terms.max_weight or 1.0, []
    if not (0 <= weight <= most or (clip and weight > most)):
        raise BoundError(client, f"its weight is not from 0 to {most:g}, the sum's max_weight")
    if weight > most:
        weight, clipped = most, ["its weight"]

    layout = terms.layout(clients)
    segments, withheld = list(layout.segments), np.zeros(len(arrays))
    values: dict[str, Floats] = {}
    for index, (due, array) in enumerate(zip(terms.arrays, arrays, strict=True)):
        largest, scale = peak(array), layout.scales[index]
        if not (largest <= due.bound or clip):
            what = f"a value outside ±{due.bound:g}" if largest < math.inf else "NaN or infinity"
            fix = "give finite values within the bound"
            raise BoundError(client, f"{due.name} holds {what}; {fix}")
        if not math.isfinite(largest):
            log.warning("%s has no finite %s, and withholds it", client, due.name)
            array, withheld[index] = _random_steps(array.shape) / scale, 1
            segments[index] = replace(segments[index], modular=True)
        else:
            if largest > due.bound:
                clipped.append(due.name)
                array = _scaled_down(array, largest, due.bound)
            if terms.max_weight is not None:
                array = _weighted(array, weight / most, due.bound, 1 / scale)
        values[segments[index].name] = array
    if clipped:
        log.warning("%s clips what is past its bound: %s", client, ", ".join(clipped))
    if terms.max_weight is not None:
        values[WEIGHT] = np.array(weight)
    values |= {CLIPPED: np.array(float(bool(clipped))), WITHHELD: withheld}
    return Contribution(Layout(segments, clients), values, is_void=bool(withheld.any()))


def _weight(terms: SumTerms, client: str, given: Values | Weighted) -> float:
    if not isinstance(given, Weighted):
        if terms.max_weight is not None:
            raise ShapeError(client, "this sum has weights; give Weighted(values, weight)")
        return 1.0
    if terms.max_weight is None:
        raise ShapeError(client, "this sum has no weights; give the values alone")
    try:
        return float(real_array(given.weight).item())
    except ValueError:
        raise ShapeError(client, "its weight is not one real number") from None


def _arrays(terms: SumTerms, client: str, values: Values) -> list[Floats]:
    """Check the client's arrays, and return them as floats in the order of the sum."""
    given = by_name(values)
    if isinstance(values, Mapping) != terms.named:
        raise ShapeError(client, f"this sum is of {'named arrays' if terms.named else 'one array'}")
    if odd := given.keys() ^ {array.name for array in terms.arrays}:
        name = min(odd, key=str)
        raise ShapeError(client, f"{'the sum' if name in given else 'it'} has no array {name!r}")
    arrays = []
    for due in terms.arrays:
        try:
            array = real_array(given[due.name])
        except ValueError as error:
            raise ShapeError(client, f"{due.name} {error}") from None
        if array.shape != due.shape:
            raise ShapeError(client, f"{due.name} has shape {array.shape}; give it {due.shape}")
        arrays.append(array)
    return arrays


def _scaled_down(array: Floats, largest: float, bound: float) -> Floats:
    """Shrink the whole array until it fits.

    If each value were cut off alone, a tight bound would leave only ±bound. Each total would then
    be one of a few sums of ±weight, which shows every client's weight and the signs of its values.
    """
    scaled: Floats = np.asarray(np.divide(array, largest, dtype=np.float64) * bound)
    return scaled


def _weighted(array: Floats, share: float, bound: float, step: float) -> Floats:
    """Multiply by `share`, and add secret noise of under one `step` to all that is not zero.

    Without the noise, the rounding errors of values that the server knows, such as a counter that
    is the same at every client, would spell out each client's weight. Rounding up or down at
    random is not enough, since its variance depends on the weight too.
    """
    random = np.random.default_rng(int.from_bytes(os.urandom(32)))
    flat = np.multiply(array.reshape(-1), share, dtype=np.float64)
    for start in range(0, len(flat), BLOCK):
        block = flat[start : start + BLOCK]
        block += random.normal(0, ROUNDING_NOISE * step, len(block)) * (block != 0)
        np.clip(block, -bound, bound, out=block)
    return flat.reshape(array.shape)


def _random_steps(shape: tuple[int, ...]) -> Floats:
    """Draw uniform integers in place of a withheld array, so that its total is uniform too.

    Zeros in their place would open the sum of the other clients, which may be a single one.
    """
    integers = np.frombuffer(os.urandom(4 * math.prod(shape)), np.int32)
    return integers.astype(np.float64).reshape(shape)
