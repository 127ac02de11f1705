"""Keep a frozen encoder's features in memory, so that a process encodes the same texts once.

Encoding takes nearly all of a run's time. A sweep's runs, and the model that a site trains alone
for its report, would otherwise each repeat it.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from secure_fed.data import spill
from secure_fed.data.rows import pieces_of
from secure_fed.meter import meter

MOST_BYTES = 256 * 2**20

_kept = OrderedDict[bytes, Tensor]()  # the latest to be used comes last
_lock = threading.Lock()


def encoded(x: Tensor, manner: object, pieces: Callable[[], Iterable[Tensor]]) -> Tensor:
    """Return the features of these rows of tokens, and show the progress of computing them.

    Args:
        x: The rows. Features are reused only for exactly the same rows, in the same order.
        manner: Anything whose `repr` covers all else that the features depend on.
        pieces: A function that yields the features, a piece at a time.
    """
    digest = hashlib.sha256(repr((manner, x.dtype, x.shape)).encode())
    for piece in pieces_of(x, max(1, len(x))):
        digest.update(piece.contiguous().numpy().tobytes())
    with _lock:
        found = _kept.pop(key := digest.digest(), None)
    if found is None:
        found = spill.concatenate(_shown(pieces(), len(x)))
    if found.nbytes > MOST_BYTES or not found.isfinite().all():  # a row may have lacked memory
        return found
    with _lock:
        _kept[key] = found
        while sum(each.nbytes for each in _kept.values()) > MOST_BYTES:
            _kept.popitem(last=False)
    return found.clone()


def _shown(pieces: Iterable[Tensor], rows: int) -> Iterator[Tensor]:
    with meter("Encoding", "texts", lambda: rows) as advance:
        for piece in pieces:
            advance(len(piece))
            yield piece
