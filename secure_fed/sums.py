"""`secure_sum`, which runs the protocol on plain arrays within one process."""

import math
from collections.abc import Iterable, Sequence, Set
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike, NDArray

from secure_fed.errors import InputError, SecureFedError
from secure_fed.protocols.arrays import real_array
from secure_fed.protocols.backend import least_threshold
from secure_fed.protocols.backends import NAMES
from secure_fed.protocols.errors import AttemptFailedError, OutOfBoundsError
from secure_fed.protocols.fixed_point import BITS, Contribution, Floats, Layout, Segment
from secure_fed.protocols.messages import MAX_SITES, MIN_SITES, Phase
from secure_fed.transport.local import LocalSum


def secure_sum(
    vectors: Sequence[ArrayLike],
    backend: str = "masked",
    bound: float = 1.0,
    drop: Iterable[int] = (),
    *,
    threshold: int | None = None,
    bits: int = 32,
) -> NDArray[np.float64]:
    """Add one array from each site, by running the real protocol in memory.

    Args:
        vectors: One array for each of 3 to 256 sites, all of one shape.
        backend: "masked", "ckks" or "plain". All give the same result at 32 bits.
        bound: The largest magnitude that a value may have.
        drop: The indices of the sites that vanish after sharing keys and before uploading.
        threshold: The fewest sites with which the sum opens. By default it is all the sites that
            are not in `drop`, but at least three and over half of all.
        bits: 32, or 16 for half the upload. With n sites, 16-bit values are rounded at random,
            without bias, to steps of about n·bound/2¹⁵, so give a bound near their real size.

    Returns:
        The sum in float64. At 32 bits each value is within about n²·bound/2³² of the true sum.

    Raises:
        InputError: An argument is wrong, or a value is past the bound.
        SecureFedError: Fewer sites than the threshold remain.

    Example:
        >>> secure_sum([[1, 2], [3, 4], [5, 6]], bound=10).round(3).tolist()
        [9.0, 12.0]
    """
    vectors = _listed(vectors)
    sites = len(vectors)
    if not MIN_SITES <= sites <= MAX_SITES:
        raise InputError(f"there are {sites} vectors; give {MIN_SITES} to {MAX_SITES}")
    if backend not in NAMES:
        raise InputError(f"there is no back end {backend!r}; use one of {', '.join(NAMES)}")
    if not (isinstance(bound, Real) and 0 < bound < math.inf and 2**31 / float(bound) < math.inf):
        raise InputError(f"the bound is {bound!r}; give a positive, finite number")
    if bits not in BITS:
        raise InputError(f"bits is {bits}; give 16 or 32")
    gone, least = _dropped(drop, sites), least_threshold(sites)
    threshold = max(least, sites - len(gone)) if threshold is None else threshold
    if threshold not in range(least, sites + 1):
        raise InputError(f"the threshold is {threshold!r}; give {least} to {sites}")

    arrays = [_as_floats(vector, index) for index, vector in enumerate(vectors)]
    layout = Layout([Segment("vector", arrays[0].shape, float(bound), int(bits))], sites)
    contributions = {
        f"site {index}": _contribution(layout, array, index) for index, array in enumerate(arrays)
    }
    leaves = {f"site {index}": Phase.MASKED_INPUT for index in gone}
    try:
        total = LocalSum(contributions, backend, int(threshold), leaves).run()
    except AttemptFailedError as error:
        raise SecureFedError(f"the sum stays closed: {error}; drop fewer sites") from None
    return np.asarray(total.values["vector"], np.float64)


def _listed(vectors: object) -> list[ArrayLike]:
    """List the vectors. Dictionaries, data frames and sets are refused, as they list wrongly."""
    if hasattr(vectors, "keys") or isinstance(vectors, Set | bytes) or not np.iterable(vectors):
        raise InputError(
            f"the vectors are a {type(vectors).__name__}; give a list with one array for each site"
        )
    return list(vectors)


def _dropped(drop: Iterable[int], sites: int) -> set[int]:
    if not np.iterable(drop):
        raise InputError(f"drop is {drop!r}; give a list of the sites' numbers")
    numbers = list(drop)
    for number in numbers:
        is_whole = isinstance(number, Integral) and not isinstance(number, bool)
        if not (is_whole and 0 <= number < sites):
            raise InputError(
                f"drop holds {number!r}; give the sites' numbers, as integers from 0 to {sites - 1}"
            )
    return set(map(int, numbers))


def _as_floats(vector: ArrayLike, index: int) -> Floats:
    try:
        return real_array(vector)
    except ValueError as error:
        raise InputError(f"vector {index} {error}") from None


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
