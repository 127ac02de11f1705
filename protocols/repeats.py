"""Repeat a sum that did not open, without releasing anything new.

At a threshold of all sites, a site masks the very same integers in every attempt at a sum, and
never computes them again. Every attempt that opens therefore gives the same total, and one that
does not open gives nothing. The attempt's number is part of the sum's id, so no mask is used twice.

Below that threshold a sum is never repeated, since two attempts with different survivors would
subtract to one site's vector.
"""

from collections.abc import Collection
from typing import Protocol

from msgspec import Struct

from secure_fed.protocols.blame import SILENT, Dropout
from secure_fed.protocols.errors import Code
from secure_fed.protocols.messages import Position

# What a site says, or does not say, when it or its link has been interrupted.
_INTERRUPTIONS = (
    SILENT,
    Code.MISSING_KEYS,
    Code.MISSING_SECRET,
    Code.MISSING_BROADCAST,
    Code.INEXACT,
    Code.OUT_OF_ORDER,
)


class KeptVector(Struct, frozen=True):
    """A site's rounded vector for one sum, with its noise but no mask. It is secret."""

    position: Position  # of the first attempt
    broadcast: bytes  # a digest of the broadcast, history and common secret behind it
    words: memoryview


class VectorStore(Protocol):
    """The storage in which a site keeps the vector of its latest sum."""

    def keep_vector(self, vector: KeptVector) -> None:
        """Replace the kept vector. It must be durable before the site's next answer leaves."""

    def kept_vector(self) -> KeptVector | None:
        """Return the vector that was last kept, if there is one."""


def was_interrupted(dropouts: Collection[Dropout], restarted: Collection[str]) -> bool:
    """Whether a sum failed only through interruptions, so that another attempt may succeed.

    A site that `restarted` during the attempt may have recorded an answer that never left. When
    the request reaches it again, it refuses it as a replay.
    """
    return bool(dropouts) and all(
        each.reason in _INTERRUPTIONS or (each.reason == Code.REPLAYED and each.site in restarted)
        for each in dropouts
    )
