"""Keep large arrays in unnamed temporary files, so that memory does not grow with the data."""

import mmap
import tempfile
import threading
import weakref
from collections.abc import Iterable
from itertools import chain

import numpy as np

from secure_fed.arrays import Kind, as_array, like

IN_MEMORY = 8 * 2**20  # bytes, for one array

_MAPS: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()
_LOCK = threading.Lock()


def concatenate(pieces: Iterable[Kind]) -> Kind:
    """Concatenate along the first axis, into a memory-mapped file if the result is large."""
    rest, held, size = iter(pieces), [], 0
    for piece in rest:
        held.append(piece)
        size += piece.nbytes
        if size > IN_MEMORY:
            break
    else:
        return like(held[0], np.concatenate(list(map(as_array, held))))
    none = like(held[0], as_array(held[0])[:0].copy())
    with tempfile.TemporaryFile() as file:
        for piece in chain((held.pop(0) for _ in range(len(held))), rest):
            file.write(np.ascontiguousarray(as_array(piece)).data)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0)
    with _LOCK:
        _MAPS.add(mapped)
    return like(none, np.frombuffer(mapped, as_array(none).dtype).reshape(-1, *none.shape[1:]))


def let_go() -> None:
    """Release the mapped pages from memory. They are read from the file again when needed."""
    with _LOCK:
        maps = list(_MAPS)
    for mapped in maps:
        mapped.madvise(mmap.MADV_DONTNEED)
