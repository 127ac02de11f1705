"""Reuse a frozen encoder's features, since encoding takes nearly all of a run's time.

A node keeps each of its own rows' features in a `FeatureStore`, for later studies. Any other
process keeps those of whole sets of texts in memory, for a sweep's runs and for a site's report.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from secure_fed.data import spill
from secure_fed.data.rows import Rows, pieces_of
from secure_fed.extras import release
from secure_fed.learning.feature_store import FeatureStore
from secure_fed.meter import meter
from secure_fed.plan.terms import Recipe

Encode = Callable[[Tensor], Iterable[Tensor]]  # yields the rows' features, a piece at a time

MOST_BYTES = 256 * 2**20  # in memory

_ROWS_AT_A_TIME = 2048

_kept = OrderedDict[bytes, Tensor]()  # the latest to be used comes last
_lock = threading.Lock()


def encoding_of(recipe: Recipe, arithmetic: object) -> str:
    """Return a text that covers all that decides a row's features, other than the row itself.

    Args:
        recipe: A study with a frozen pretrained encoder.
        arithmetic: Anything whose `repr` covers the device, the form and the precision it runs in.
    """
    encoder = recipe.model.model_dump(include={"name", "sha256", "colour", "encoder"})
    # A row holds what most of these do. They are here so that no study learns, from how long it
    # takes, how many rows two ways of reading a file have in common.
    reading = recipe.data.model_dump(include={"max_tokens", "text", "image", "window"})
    machine = torch.backends.cpu.get_cpu_capability(), recipe.physical_batch_size
    return repr((encoder, reading, arithmetic, machine))


def through_memory(x: Tensor, encoding: object, encode: Encode) -> Tensor:
    """Return the features of these rows of tokens, and show the progress of computing them.

    Features are reused only for exactly the same rows in the same order, with the same `encoding`.
    """
    digest = hashlib.sha256(repr((encoding, x.dtype, x.shape)).encode())
    for piece in pieces_of(x, max(1, len(x))):
        digest.update(piece.contiguous().numpy().tobytes())
    with _lock:
        found = _kept.pop(key := digest.digest(), None)
    if found is None:
        found = spill.concatenate(_shown(encode(x), len(x)))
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


def through_store(
    x: Tensor, encoding: str, encode: Encode, store: FeatureStore, *, apart: bool
) -> Tensor:
    """Return the features of one or more rows, and encode only those that the store lacks.

    A row's key is a hash of its own content, so a changed row is never taken for the old one.
    `apart` says that `encode` keeps each row's rounding apart from the others, and that only
    features which were computed in that way will do.
    """
    software = release(), torch.__version__
    shared = hashlib.sha256(repr((store.scope, encoding, software, x.dtype, x.shape[1:])).encode())

    def features_of(part: Tensor, advance: Callable[[int], None]) -> Tensor:
        rows = (row for piece in pieces_of(part, len(part)) for row in piece.contiguous().numpy())
        keys = [hashlib.sha256(shared.digest() + row.tobytes()).digest() for row in rows]
        found = store.get(keys, only_apart=apart)
        places = {key: place for place, key in enumerate(keys) if key not in found}
        advance(len(keys) - len(places))
        if places:
            lacking = Rows(part, torch.zeros(len(part))).take(torch.tensor([*places.values()]))
            waiting = iter(places)
            for piece in encode(lacking.x):
                new = {next(waiting): row for row in piece.numpy()}
                # A row that is not finite may only have lacked memory, so it is not kept.
                whole = {key: row.tobytes() for key, row in new.items() if np.isfinite(row).all()}
                store.put(whole, is_apart=apart)
                found |= {key: row.tobytes() for key, row in new.items()}
                advance(len(piece))
        return torch.from_numpy(np.stack([np.frombuffer(found[key], np.float32) for key in keys]))

    with meter("Encoding", "rows", lambda: len(x)) as advance:
        parts = torch.split(x, _ROWS_AT_A_TIME)
        return spill.concatenate(features_of(part, advance) for part in parts)
