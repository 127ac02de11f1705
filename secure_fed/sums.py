"""`secure_sum`: the protocol on its own, for plain arrays."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from secure_fed.errors import InputError, SecureFedError
from secure_fed.protocols.backend import default_threshold, least_threshold
from secure_fed.protocols.backends import NAMES
from secure_fed.protocols.errors import OutOfBoundsError, SumFailedError
from secure_fed.protocols.fixed_point import BITS, Contribution, Floats, Layout, Segment
from secure_fed.protocols.local import LocalSum
from secure_fed.protocols.messages import MAX_SITES, MIN_SITES, Phase


def secure_sum(
    vectors: Sequence[ArrayLike],
    backend: str = "masked",
    bound: float = 1.0,
    drop: Iterable[int] = (),
    *,
    threshold: int | None = None,
    bits: int = 32,
) -> NDArray[np.float64]:
    """Add one array from each site, by the whole real protocol, in memory.

    The arrays have one shape, and values within ±`bound`. The sites numbered in `drop`
    vanish after sharing keys and before uploading. With n sites, each value of the result
    is within about n²·bound/2³² of the true sum, and is the same for every back end.
    With `bits=16` an upload is half the size. Values are then rounded at random, without bias, to
    steps of about n·bound/2¹⁵, so give a bound that is close to their real size.
    Raises `SecureFedError` if fewer than `threshold` sites remain (default ⌊2n/3⌋+1).
    """
    sites, gone = len(vectors), set(drop)
    if not MIN_SITES <= sites <= MAX_SITES:
        raise InputError(f"there are {sites} vectors; give {MIN_SITES} to {MAX_SITES}")
    if backend not in NAMES:
        raise InputError(f"there is no back end {backend!r}; use one of {', '.join(NAMES)}")
    if not (bound > 0 and math.isfinite(bound) and math.isfinite(2**31 / bound)):
        raise InputError(f"the bound is {bound}; give a positive, finite number")
    if bits not in BITS:
        raise InputError(f"bits is {bits}; give 16 or 32")
    if not gone <= set(range(sites)):
        raise InputError(f"drop holds {sorted(gone)}; number the sites from 0 to {sites - 1}")
    threshold = default_threshold(sites) if threshold is None else threshold
    if not least_threshold(sites) <= threshold <= sites:
        raise InputError(f"the threshold is {threshold}; give {least_threshold(sites)} to {sites}")

    arrays = [_as_floats(vector, index) for index, vector in enumerate(vectors)]
    layout = Layout([Segment("vector", arrays[0].shape, float(bound), int(bits))], sites)
    contributions = {
        f"site {index}": _contribution(layout, array, index) for index, array in enumerate(arrays)
    }
    leaves = {f"site {index}": Phase.MASKED_INPUT for index in gone}
    try:
        total = LocalSum(contributions, backend, threshold, leaves).run()
    except SumFailedError as error:
        raise SecureFedError(f"the sum stays closed: {error}; drop fewer sites") from None
    return np.asarray(total.values["vector"], np.float64)


def _as_floats(vector: ArrayLike, index: int) -> Floats:
    array = np.asarray(vector)
    if array.dtype.kind not in "fiub":
        raise InputError(f"vector {index} has dtype {array.dtype}; give real numbers")
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def _contribution(layout: Layout, array: Floats, index: int) -> Contribution:
    shape = layout.segments[0].shape
    if array.shape != shape:
        raise InputError(f"vector {index} has shape {array.shape}; give it vector 0's, {shape}")
    try:
        return Contribution(layout, {"vector": array})
    except OutOfBoundsError as error:
        raise InputError(
            f"site {index}'s {error}; give finite values, and a bound that covers them"
        ) from None
